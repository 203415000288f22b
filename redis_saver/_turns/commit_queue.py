"""Storing a blocking run's steps from one thread.

LangGraph gives each checkpoint and each task's writes a thread, most of which only wait for one
another. Starting and waking those takes a quarter of a short turn.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, NamedTuple

from redis_saver._io.call_styles import is_twin
from redis_saver._io.effects import Emit
from redis_saver._threads import holding
from redis_saver._threads.holding import Route

InContext = Callable[..., Any]
"""Calls a function in the context of the code that asked for it."""


class _Job(NamedTuple):
    go_on: Callable[[], Any]
    future: Future[Any]

    def advance(self) -> Route | None:
        """Run it to its end, or until it emits where it wants to go on."""
        try:
            result = self.go_on()
        except BaseException as error:
            self.future.set_exception(error)
            return None
        if type(result) is Emit:
            return Route(*result.items)
        self.future.set_result(result)
        return None

    def finish(self) -> None:
        while self.advance():
            pass


class CommitQueue:
    """Begins a loop's commits in order, in a thread that it borrows from the loop's pool.

    A future ends only when its call has, as in the pool, so none ends before Redis has the commit.
    """

    def __init__(self, pool: Executor) -> None:
        self._pool = pool
        self._jobs: deque[_Job] = deque()
        self._draining = threading.Lock()
        self._last_drain: Future[Any] | None = None
        # Locked while there is no news. Not an Event, which Ctrl-C can leave unusable.
        self._no_news = threading.Lock()

    def put(self, in_context: InContext, store: Callable[..., Any], *args: Any) -> Future[Any]:
        return self._add(_Job(partial(in_context, store, *args), Future()))

    def put_writes(self, in_context: InContext, method: Any, *args: Any) -> Future[None]:
        """Serialise a task's writes now, and store them in their turn."""
        # Only the saver's own method can be stopped halfway, and a serializer may call a service.
        if not is_twin(method) or method.__self__._serializer.may_wait:
            return self._pool.submit(in_context, method, *args)
        saver, future = method.__self__, Future[None]()
        try:
            op = in_context(saver._contract.put_writes, *args, for_queue=True)
            emit = in_context(next, op, None)
        except Exception as error:
            future.set_exception(error)
            return future
        job = _Job(partial(in_context, saver._driver.run, op), future)
        if emit and Route.QUEUE in emit.items:
            return self._add(job)
        self._in_pool(job.finish)
        return future

    def _add(self, job: _Job) -> Future[Any]:
        self._jobs.append(job)
        # No flag is set here, since Ctrl-C could come between it and the drain that clears it.
        last = self._last_drain
        is_about_to_begin = last and not (last.running() or last.done())
        if is_about_to_begin or self._draining.locked():
            with contextlib.suppress(RuntimeError):  # It has news already.
                self._no_news.release()
        else:
            self._last_drain = self._in_pool(self._drain)
        return job.future

    def _in_pool(self, function: Callable[[], Any]) -> Future[Any] | None:
        try:
            return self._pool.submit(function)
        except RuntimeError:
            # A task has ended as its loop did. The pool takes no more, but waits for this thread.
            function()
            return None

    def _drain(self) -> None:
        # A job may come just before the release.
        while self._jobs and self._draining.acquire(blocking=False):
            try:
                while self._jobs:
                    self._store_step()
            finally:
                self._draining.release()

    def _store_step(self) -> None:
        """Hold writes until a commit has been made, or until none has come for a moment."""
        held, deadline = [], time.monotonic() + holding.quiet_seconds()
        while (job := self._next_job(deadline)) and (route := job.advance()):
            if route is Route.HOLD:
                held.append(job)
            elif self._jobs:
                self._in_pool(job.finish)
            else:
                job.finish()
                break
        for job in held:
            job.finish()

    def _next_job(self, deadline: float) -> _Job | None:
        while not self._jobs and (left := deadline - time.monotonic()) > 0:
            self._no_news.acquire(timeout=left)
        return self._jobs.popleft() if self._jobs else None
