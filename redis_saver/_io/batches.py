"""Sending the async calls of one lane of one node together, which saves a crowd much CPU."""

import asyncio
import contextlib
import contextvars
import math
import time
from collections import deque
from collections.abc import Awaitable, Coroutine
from typing import Any, NamedTuple

from redis import exceptions

from redis_saver._io import private, wire
from redis_saver._io.effects import Lane, RedisCommand, adrive
from redis_saver._io.faults import FAULTS
from redis_saver._io.nodes import Node

_MOST_CALLS, _CALLS_NOT_SHARED = 128, 16
_MOST_BYTES = 256 * 1024
# Larger, since each batch of durable writes waits once for the replicas or the disk.
_MOST_DURABLE_BYTES = 4 * 1024 * 1024
_CHECKS_PER_TIMEOUT = 4


class _Call(NamedTuple):
    requests: list[RedisCommand]
    lane: Lane
    queued_at: float
    answer: asyncio.Future[list[Any]]


class Batches:
    """Sends all calls that gather in one pass of the loop, or while the connections are busy."""

    def __init__(self, node: Node, connections: int) -> None:
        self.node = node
        self.senders: set[object] = set()
        """One task or marker for each exchange in progress."""
        self._is_quiet = False
        """The last call came while no other was in progress."""
        self._connections = connections
        self._waiting: deque[_Call] = deque()
        self._starting: asyncio.Task[None] | None = None

    def send(self, requests: list[RedisCommand], lane: Lane) -> Awaitable[list[Any]]:
        """Like `submit`, but a lone call runs in the caller's task, two loop passes sooner."""
        if self._is_quiet and not self.senders:
            return self._send_alone(requests, lane)
        return self.submit(requests, lane)

    async def _send_alone(self, requests: list[RedisCommand], lane: Lane) -> list[Any]:
        is_durable = lane is Lane.DURABLE
        steps = self.node.exchange(requests, queued_at=time.monotonic(), is_durable=is_durable)
        self.senders.add(steps)
        try:
            return (await adrive(steps, wire.as_it_is)).of(lane)
        finally:
            self.senders.discard(steps)
            self._add_sender()

    def submit(self, requests: list[RedisCommand], lane: Lane) -> asyncio.Future[list[Any]]:
        self._is_quiet = not self.senders
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append(_Call(requests, lane, time.monotonic(), answer))
        self._add_sender()
        return answer

    def _add_sender(self) -> None:
        if self._waiting and not self._starting and len(self.senders) < self._connections:
            self._starting = _start(self._send_all())
            self._starting.add_done_callback(self._sender_ended)
            self.senders.add(self._starting)

    def _sender_ended(self, task: asyncio.Task[None]) -> None:
        # A callback, since an ending loop can cancel a sender unstarted, with locks to release.
        self.senders.discard(task)
        if task is self._starting:
            self._starting = None
        self._add_sender()

    async def _send_all(self) -> None:
        self._starting = None
        while batch := self._next_batch():
            self._add_sender()
            try:
                await self._send(batch)
            except asyncio.CancelledError:
                _fail(batch, exceptions.ConnectionError("the call was cut off as its loop ended"))
                raise
            except Exception as error:
                for call in batch:
                    if not call.answer.done():
                        call.answer.set_exception(error)
        # The callback comes too late for a caller that was just answered to see that it is alone.
        self.senders.discard(asyncio.current_task())

    def _next_batch(self) -> list[_Call]:
        """Take what may travel together. A download goes alone, since its size is unknown."""
        batch: list[_Call] = []
        size, idle = 0, self._connections - len(self.senders)
        # Idle connections share a crowd, so Redis runs one part while another's callers go on.
        share = max(_CALLS_NOT_SHARED, math.ceil(len(self._waiting) / (idle + 1)))
        while self._waiting and len(batch) < min(share, _MOST_CALLS):
            call = self._waiting[0]
            size += sum([len(request.data) for request in call.requests])
            most = _MOST_DURABLE_BYTES if call.lane is Lane.DURABLE else _MOST_BYTES
            if batch and (size > most or Lane.DOWNLOAD in (call.lane, batch[0].lane)):
                break
            if not self._waiting.popleft().answer.done():
                batch.append(call)
        return batch

    async def _send(self, batch: list[_Call]) -> None:
        requests = [request for call in batch for request in call.requests]
        is_durable = Lane.DURABLE in [call.lane for call in batch]
        steps = self.node.exchange(requests, queued_at=batch[-1].queued_at, is_durable=is_durable)
        outcome, start = await adrive(steps, wire.as_it_is), 0
        for call in batch:
            if not call.answer.done():
                call.answer.set_result(outcome.of(call.lane, start, start + len(call.requests)))
            start += len(call.requests)

    def fail_waiting(self, error: Exception) -> None:
        _fail([self._waiting.popleft() for _ in range(len(self._waiting))], error)


def _fail(calls: list[_Call], error: Exception) -> None:
    for call in calls:
        if not call.answer.done():
            call.answer.set_result([error] * len(call.requests))


def _start(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    # An eager task factory would send at once, and the caller's context would keep a run alive.
    return asyncio.Task(work, context=contextvars.Context())


class _Talk:
    """Follows the progress of one request. Time in which the loop was blocked does not count."""

    sent, has_cut, _silence = 0, False, 0.0

    def __init__(self, connection: Any, data: bytes, replies: list[Any]) -> None:
        self._connection, self._replies, self._grace = connection, replies, wire.grace_for(data)
        self.timeout, self._checked_at = wire.timeout_of(connection), time.monotonic()
        self._progress = 0, len(replies), 0

    def check(self) -> float:
        """Cut the connection if nothing has moved for too long. Return when to check again."""
        now, pause = time.monotonic(), self.timeout / _CHECKS_PER_TIMEOUT
        progress = self.sent, len(self._replies), private.bytes_unparsed(self._connection)
        passed = min(now - self._checked_at, pause)
        self._silence = self._silence + passed if progress == self._progress else 0.0
        self._progress, self._checked_at = progress, now
        self.timeout = self._connection.socket_timeout or self.timeout
        if (left := self.timeout + self._grace - self._silence) > 0:
            return min(left, pause)
        self.has_cut = True
        private.abort(self._connection)
        return pause


class AsyncStyle:
    """Uses async connections. Their timeout would limit a transfer's length, and not silence."""

    def __init__(self) -> None:
        self._talks: set[_Talk] = set()
        self._has_timer = False
        """One timer serves all talks, since one for each would cost more than its checks."""

    def _check_after(self, pause: float) -> None:
        self._has_timer = True
        asyncio.get_running_loop().call_later(pause, self._check, context=contextvars.Context())

    def _check(self) -> None:
        self._has_timer = False
        if pauses := [talk.check() for talk in self._talks]:
            self._check_after(min(pauses))

    async def borrow(self, pool: Any) -> Any:
        if pool.connection_kwargs.get("socket_timeout"):
            return await pool.get_connection()
        try:
            async with asyncio.timeout(wire.REPLY_TIMEOUT) as deadline:
                return await pool.get_connection()
        except TimeoutError:
            if deadline.expired():
                raise exceptions.TimeoutError("Timeout connecting to Redis") from None
            raise

    async def talk(self, connection: Any, data: bytes, count: int, replies: list[Any]) -> None:
        talk, sending = _Talk(connection, data, replies), None
        self._talks.add(talk)
        if not self._has_timer:
            self._check_after(talk.timeout / _CHECKS_PER_TIMEOUT)
        try:
            if len(data) <= wire.SLICE:
                await _send(connection, data)
            else:
                # Read while sending: a server that refuses the size says so, and hangs up.
                sending = _start(_send_in_slices(connection, data, talk))
            for _ in range(count):
                try:
                    reply = await connection.read_response(
                        True, math.inf, disconnect_on_error=False
                    )
                except wire.ERROR_REPLIES as error:
                    reply = error
                replies.append(reply)
        except exceptions.ConnectionError:
            if talk.has_cut:
                raise exceptions.TimeoutError("Timeout waiting for Redis to reply") from None
            raise
        finally:
            self._talks.discard(talk)
            if sending and sending.cancel():
                await asyncio.wait([sending])

    async def has_unread(self, connection: Any) -> bool:
        check = getattr(connection, "can_read", None) or connection.can_read_destructive
        try:
            return bool(await check())
        except FAULTS:
            return True

    async def drop(self, connection: Any) -> None:
        private.abort(connection)
        await connection.disconnect(nowait=True)


async def _send(connection: Any, data: bytes) -> None:
    if not connection.is_connected:  # redis-py would connect again, in mid-request.
        raise exceptions.ConnectionError("the connection was closed while in use")
    timeout, connection.socket_timeout = connection.socket_timeout, None
    try:
        await connection.send_packed_command(data, check_health=False)
    finally:
        connection.socket_timeout = connection.socket_timeout or timeout


async def _send_in_slices(connection: Any, data: bytes, talk: _Talk) -> None:
    with contextlib.suppress(exceptions.RedisError):  # The read fails too, and reports it.
        for talk.sent, part in enumerate(wire.slices_of(data)):
            await _send(connection, part)
            # The loop needs two rounds to read a refusal, which a failed send would discard.
            await asyncio.sleep(0)
            await asyncio.sleep(0)
