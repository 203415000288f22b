"""Storing a blocking run's steps from one thread.

LangGraph gives each checkpoint and each task's writes a thread, most of which only wait for one
another. Starting and waking those takes over a quarter of a short turn.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

from redis_saver._io.call_styles import is_twin
from redis_saver._io.drivers import Driver
from redis_saver._io.effects import Emit, Op, off_loop
from redis_saver._threads import holding

InContext = Callable[..., Any]
"""Calls a function in the context of the code that asked for it."""


class _Job(NamedTuple):
    op: Op[Any]
    in_context: InContext
    future: Future[Any]


class CommitQueue:
    """Runs a loop's commits in order, in a thread that it borrows from the loop's pool.

    A future ends only when its operation has, as in the pool, so none ends before Redis has it.
    """

    def __init__(self, pool: Executor, driver: Driver) -> None:
        self._pool, self._driver = pool, driver
        self._jobs: deque[_Job] = deque()
        self._draining = threading.Lock()
        self._last_drain: Future[None] | None = None
        # Locked while there is no news. Not an Event, which Ctrl-C can leave unusable.
        self._no_news = threading.Lock()

    def put(self, in_context: InContext, store: Callable[..., Any], *args: Any) -> Future[Any]:
        return self._add(off_loop(store, *args), in_context)

    def put_writes(self, in_context: InContext, method: Any, *args: Any) -> Future[None]:
        """Serialise a task's writes now, and queue them if they can wait for their checkpoint."""
        # Only the saver's own method can be stopped halfway, and a serializer may call a service.
        if not is_twin(method) or method.__self__._serializer.may_wait:
            return self._pool.submit(in_context, method, *args)
        try:
            op = in_context(method.__self__._contract.put_writes, *args, for_queue=True)
            (is_queued,) = in_context(next, op).items
        except Exception as error:
            return self._pool.submit(_raise, error)
        if is_queued:
            return self._add(op, in_context)
        return self._pool.submit(in_context, self._driver.run, op)

    def _add(self, op: Op[Any], in_context: InContext) -> Future[Any]:
        job, last = _Job(op, in_context, Future()), self._last_drain
        self._jobs.append(job)
        # No flag is set here, since Ctrl-C could come between it and the drain that clears it.
        is_about_to_begin = last and not (last.running() or last.done())
        if is_about_to_begin or self._draining.locked():
            with contextlib.suppress(RuntimeError):  # It has news already.
                self._no_news.release()
        else:
            self._last_drain = self._pool.submit(self._drain)
        return job.future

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
        while job := self._next_job(deadline):
            if not self._advance(job):
                break
            held.append(job)
        for job in held:
            self._advance(job)

    def _next_job(self, deadline: float) -> _Job | None:
        while not self._jobs and (left := deadline - time.monotonic()) > 0:
            self._no_news.acquire(timeout=left)
        return self._jobs.popleft() if self._jobs else None

    def _advance(self, job: _Job) -> bool:
        """Run a job until it ends. Return True if it has stopped short of that, to be held."""
        try:
            result = job.in_context(self._driver.run, job.op)
        except BaseException as error:
            job.future.set_exception(error)
            return False
        if type(result) is not Emit:
            job.future.set_result(result)
        return type(result) is Emit


def _raise(error: Exception) -> None:
    raise error
