"""Which client serves a call: by call style, by event loop and by process."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import redis
import redis.asyncio

from redis_saver._io import wire
from redis_saver._io.blocking import BlockingTransport
from redis_saver._io.faults import FAULTS
from redis_saver._io.pipelined import PipelinedTransport
from redis_saver._io.requests import Lane, Send
from redis_saver._io.urls import Target, address_of
from redis_saver._io.wakeups import Wakeups
from redis_saver.errors import RedisSaverError

_USE_A_URL = "Build the saver with from_conn_string(url), which serves every call style."
# What a child inherits is kept alive: collecting it would close the parent's sockets.
_inherited: list[object] = []


class WrongContextError(RedisSaverError, RuntimeError):
    """The user's own async client cannot serve the call from where it was made."""


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class _Process:
    """Everything that must not cross a fork."""

    def __init__(self, channel: str) -> None:
        self.pid = os.getpid()
        self.wakeups = Wakeups(channel)
        self.connecting = threading.Lock()
        self.blocking: BlockingTransport | None = None
        self.by_loop: dict[asyncio.AbstractEventLoop, PipelinedTransport] = {}
        self.closers: dict[asyncio.AbstractEventLoop, AsyncGenerator[None, None]] = {}
        self.executors: dict[Lane, ThreadPoolExecutor] = {}


class Connections:
    def __init__(self, source: Any, durability: wire.Durability, channel: str) -> None:
        self._target: Target | None = None
        self._blocking_client: Any = None
        self._async_client: Any = None
        if isinstance(source, redis.Redis | redis.RedisCluster):
            self._blocking_client = source
        elif isinstance(source, redis.asyncio.Redis | redis.asyncio.RedisCluster):
            self._async_client = source
        elif isinstance(source, str):
            self._target = Target.parse(source)
        else:
            raise TypeError(f"Expected a redis-py client or a URL, not {type(source).__name__}.")
        self.address = self._target.address if self._target else address_of(source)
        self.durability = durability
        self._current = _Process(channel)
        self._async_client_pid: int | None = None

    @property
    def _process(self) -> _Process:
        if self._current.pid != os.getpid():
            _inherited.append(self._current)
            self._current = _Process(self._current.wakeups.channel)
        return self._current

    @property
    def wakeups(self) -> Wakeups:
        return self._process.wakeups

    def send(self, request: Send) -> list[Any]:
        if self._async_client is not None:
            transport = self._transport_of_other_thread()
            sent = asyncio.run_coroutine_threadsafe(transport.send(request), transport.loop)
            while True:
                try:
                    return sent.result(timeout=0.5)
                except TimeoutError:
                    self._transport_of_other_thread()
        try:
            blocking = self._blocking()
        except FAULTS as error:
            return [error] * len(request.commands)
        return blocking.send(request)

    async def asend(self, request: Send) -> list[Any]:
        loop = asyncio.get_running_loop()
        if self._blocking_client is not None:
            return await loop.run_in_executor(self._executor(request.lane), self.send, request)
        transport = self._process.by_loop.get(loop) or await self._open(loop)
        return await transport.send(request)

    def listen(self) -> None:
        if self._async_client is None:
            client = self._blocking_client
            if client is None or wire.can_spare_listener(client):
                self.wakeups.listen_in_thread(lambda: self._blocking().pubsub())
        elif wire.can_spare_listener(self._async_client):
            for loop in self._process.by_loop:
                loop.call_soon_threadsafe(self.wakeups.listen_in_task, self._async_client.pubsub)

    def close(self) -> None:
        """Closes the clients that the saver made. A later call makes new ones."""
        process = self._process
        process.wakeups.stop()
        while process.executors:
            process.executors.popitem()[1].shutdown(wait=False)
        if self._target and process.blocking:
            client, process.blocking = process.blocking.client, None
            sentinel = getattr(getattr(client, "connection_pool", None), "sentinel_manager", None)
            for owned in (client, *(sentinel.sentinels if sentinel else ())):
                owned.close()
        # Dropping a closer makes its own loop finalise it.
        process.closers.clear()

    async def aclose(self) -> None:
        await self.wakeups.astop()
        if closer := self._process.closers.pop(asyncio.get_running_loop(), None):
            await closer.aclose()
        self.close()

    def _blocking(self) -> BlockingTransport:
        process = self._process
        if transport := process.blocking:
            return transport
        with process.connecting:
            if process.blocking is None:
                target = self._target
                client = target.client(is_async=False) if target else self._blocking_client
                process.blocking = BlockingTransport(client, self.durability)
            return process.blocking

    def _executor(self, lane: Lane) -> ThreadPoolExecutor:
        # Not the loop's own executor: blocking nodes can fill that one and starve a lease.
        executors = self._process.executors
        if lane not in executors:
            executors[lane] = ThreadPoolExecutor(self._blocking().lane_sizes[lane], "redis-saver")
        return executors[lane]

    async def _open(self, loop: asyncio.AbstractEventLoop) -> PipelinedTransport:
        process = self._process
        if self._target is None:
            if self._async_client_pid is not None:
                raise WrongContextError(
                    "An async redis-py client belongs to the event loop and process that first "
                    f"used it, and this call comes from another. {_USE_A_URL}"
                )
            self._async_client_pid = process.pid
            transport = PipelinedTransport(self._async_client, self.durability)
            process.by_loop[loop] = transport
            return transport
        for ended in [old for old in list(process.by_loop) if old.is_closed()]:
            process.by_loop.pop(ended, None)
            process.closers.pop(ended, None)
        transport = PipelinedTransport(self._target.client(is_async=True), self.durability)
        process.by_loop[loop] = transport
        closer = process.closers[loop] = _close_with_loop(process.by_loop, transport)
        await anext(closer)
        return transport

    def _transport_of_other_thread(self) -> PipelinedTransport:
        for loop, transport in self._process.by_loop.items():
            if loop.is_running() and loop is not running_loop():
                return transport
        raise WrongContextError(
            "This saver has an async redis-py client, which cannot serve a blocking call here. "
            f"Use the async method (ainvoke, aget_state, ...). Or: {_USE_A_URL}"
        )


async def _close_with_loop(
    by_loop: dict[asyncio.AbstractEventLoop, PipelinedTransport], transport: PipelinedTransport
) -> AsyncGenerator[None, None]:
    """A loop finalises its async generators as it ends, which is the only notice it gives."""
    try:
        yield
    finally:
        by_loop.pop(transport.loop, None)
        await transport.close_client()
