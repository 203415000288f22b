"""Lets an operation do work that is not Redis's: files, and calls to another saver."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, ParamSpec

from redis_saver._io.requests import Emit, Op, T
from redis_saver.saver import Saver

P = ParamSpec("P")


class _Job:
    """Keeps whatever goes wrong, cancellation too, so that the operation can clean up."""

    def __init__(
        self, blocking: Callable[[], Any], awaiting: Callable[[], Awaitable[Any]] | None
    ) -> None:
        self._blocking, self._awaiting = blocking, awaiting
        self.result: Any = None
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            self.result = self._blocking()
        except BaseException as error:
            self.error = error

    async def arun(self) -> None:
        try:
            if self._awaiting:
                # A saver without async methods is called in a thread instead.
                with contextlib.suppress(NotImplementedError):
                    self.result = await self._awaiting()
                    return
            await self._run_in_thread()
        except (Exception, asyncio.CancelledError) as error:
            self.error = error

    async def _run_in_thread(self) -> None:
        done = asyncio.ensure_future(asyncio.to_thread(self.run))
        try:
            await asyncio.shield(done)
        except asyncio.CancelledError:
            # A thread cannot be stopped, and the clean-up must not close a file under it.
            while not done.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([done])
            raise


def either(blocking: Callable[[], T], awaiting: Callable[[], Awaitable[T]] | None) -> Op[T]:
    """Calls whichever suits the caller's style."""
    job = _Job(blocking, awaiting)
    yield Emit([job])
    if job.error:
        raise job.error
    return job.result  # type: ignore[no-any-return]


def off_loop(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Op[T]:
    """Calls a blocking function, in a thread if the caller is async."""
    return either(partial(function, *args, **kwargs), None)


def _keeping_result(op: Op[T], results: list[T]) -> Op[None]:
    results.append((yield from op))


def _checked(saver: object) -> Saver:
    if not isinstance(saver, Saver):
        raise TypeError(f"expected a RedisSaver or AsyncRedisSaver, not {type(saver).__name__}")
    return saver


def run(saver: Saver, op: Op[T]) -> T:
    results: list[T] = []
    for job in _checked(saver)._driver.iterate(_keeping_result(op, results)):
        job.run()
    return results[0]


async def arun(saver: Saver, op: Op[T]) -> T:
    results: list[T] = []
    async for job in _checked(saver)._driver.aiterate(_keeping_result(op, results)):
        await job.arun()
    return results[0]
