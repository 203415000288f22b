"""Holding a turn open around a stream, in each call style."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from redis_saver._graph.calls import Call
from redis_saver._ops import turns


@contextlib.contextmanager
def holding(call: Call) -> Generator[None, None, None]:
    try:
        yield
    except BaseException as error:
        call.driver.run(turns.abort(call.turn))
        if (cause := call.explain(error)) is not error:
            raise cause from None
        raise
    else:
        call.driver.run(turns.finish(call.turn))
    finally:
        turns.forget_consumer()


@contextlib.asynccontextmanager
async def aholding(call: Call) -> AsyncGenerator[None, None]:
    try:
        yield
    except BaseException as error:
        await call.driver.arun(turns.abort(call.turn))
        if (cause := call.explain(error)) is not error:
            raise cause from None
        raise
    else:
        await call.driver.arun(turns.finish(call.turn))
    finally:
        turns.forget_consumer()


def guarded(call: Call, start: Callable[[], Any]) -> Generator[Any, None, None]:
    with holding(call), contextlib.closing(start()) as chunks:
        for chunk in chunks:
            turns.note_consumer(call.turn)
            yield chunk
            if call.is_in_doubt():
                call.driver.run(call.confirm())
            if call.lease.loss:
                raise call.lease.loss


class _Stopper:
    """Cancels an async run's nodes when its lease is lost, whether or not it is being read."""

    def __init__(self, call: Call, chunks: AsyncGenerator[Any, None]) -> None:
        self._lease, self._chunks = call.lease, chunks
        self._loop = asyncio.get_running_loop()
        self._reading: asyncio.Timeout | None = None
        self._closing: asyncio.Future[None] | None = None
        self._lease.on_loss = self._stop_from_any_thread

    async def next(self) -> Any:
        if self._lease.loss:
            raise self._lease.loss
        reading = asyncio.timeout(None)
        try:
            async with reading as self._reading:
                return await anext(self._chunks)
        except TimeoutError:
            if reading.expired() and self._lease.loss:
                raise self._lease.loss from None
            raise
        finally:
            self._reading = None

    async def aclose(self) -> None:
        self._lease.on_loss = None
        if self._closing is None:
            self._closing = self._loop.create_future()
            await self._chunks.aclose()
        else:
            await self._closing

    def _stop_from_any_thread(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._stop)

    def _stop(self) -> None:
        if self._reading is not None:
            self._reading.reschedule(0)
        elif self._closing is None:
            self._closing = self._loop.create_task(self._chunks.aclose())


async def aguarded(call: Call, start: Callable[[], Any]) -> AsyncGenerator[Any, None]:
    async with aholding(call), contextlib.aclosing(_Stopper(call, start())) as chunks:
        while True:
            try:
                chunk = await chunks.next()
            except StopAsyncIteration:
                return
            turns.note_consumer(call.turn)
            yield chunk
            if call.is_in_doubt():
                await call.driver.arun(call.confirm())
