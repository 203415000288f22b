"""Sending commands through an asyncio redis-py client, all that are ready in one pipeline."""

import asyncio
import contextlib
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from redis import exceptions
from redis.asyncio.cluster import PipelineCommand

from redis_saver._io import wire
from redis_saver._io.faults import FAULTS, is_server_fault
from redis_saver._io.requests import Command, Lane, Send

_MOST_CONNECTIONS = 10
_LONGEST_PIPELINE = 128

_Waiting = tuple[list[Command], "asyncio.Future[list[Any]]"]


@dataclass(slots=True)
class _Line:
    """The requests that wait for one lane of one node."""

    node: Any
    lane: Lane
    free: int
    waiting: deque[_Waiting] = field(default_factory=deque)
    has_taker: bool = False
    """A pump is about to take what waits, so no further one is needed."""


class PipelinedTransport:
    """Belongs to one event loop. A caller that is cancelled leaves the others undisturbed."""

    def __init__(self, client: Any, durability: wire.Durability) -> None:
        self.client = client
        self.loop = asyncio.get_running_loop()
        self._durability = durability
        self._is_cluster = hasattr(client, "nodes_manager")
        self._lane_sizes = wire.lane_sizes(client, durability, _MOST_CONNECTIONS)
        self._lines: dict[tuple[str, Lane], _Line] = {}
        self._pumps: set[asyncio.Task[None]] = set()

    async def send(self, request: Send) -> list[Any]:
        if not self._is_cluster:
            return await self._enqueue(None, request.commands, request.lane)
        commands = request.commands
        try:
            if not self.client.nodes_manager.slots_cache:
                await self.client.initialize()
            nodes = [self.client.get_node_from_key(command.key) for command in commands]
        except FAULTS as error:
            replies: list[Any] = [error] * len(commands)
        else:
            sent = [
                self._enqueue(n, [c], request.lane) for n, c in zip(nodes, commands, strict=True)
            ]
            replies = [answers[0] for answers in await asyncio.gather(*sent)]
        if rerouted := wire.first_rerouted(commands, replies):
            # The command's own error is what the caller gets.
            with contextlib.suppress(*FAULTS):
                async with asyncio.timeout(wire.REPLY_TIMEOUT):
                    await self.client.execute_command(*wire.PROBE, rerouted.key)
        return replies

    async def close_client(self) -> None:
        sentinel = getattr(getattr(self.client, "connection_pool", None), "sentinel_manager", None)
        for client in (self.client, *(sentinel.sentinels if sentinel else ())):
            await client.aclose()

    def _enqueue(self, node: Any, commands: list[Command], lane: Lane) -> asyncio.Future[list[Any]]:
        name = (node.name if node else "", lane)
        line = self._lines.get(name)
        if line is None:
            line = self._lines[name] = _Line(node, lane, self._lane_sizes[lane])
        line.node = node
        answer = self.loop.create_future()
        line.waiting.append((commands, answer))
        self._start_pump(line)
        return answer

    def _start_pump(self, line: _Line) -> None:
        if line.waiting and line.free and not line.has_taker:
            line.free -= 1
            line.has_taker = True
            pump = self.loop.create_task(self._pump(line))
            self._pumps.add(pump)
            pump.add_done_callback(self._pumps.discard)

    async def _pump(self, line: _Line) -> None:
        line.has_taker = False
        batch: list[_Waiting] = []
        while line.waiting and len(batch) < _LONGEST_PIPELINE:
            waiting = line.waiting.popleft()
            if not waiting[1].done():
                batch.append(waiting)
        self._start_pump(line)
        commands = [command for commands, _ in batch for command in commands]
        replies: list[Any] = [exceptions.ConnectionError("the call was aborted")] * len(commands)
        try:
            if commands:
                replies = await self._exchange(line, commands)
        except Exception as error:
            replies = [error] * len(commands)
        finally:
            line.free += 1
            start = 0
            for own, answer in batch:
                if not answer.done():
                    answer.set_result(replies[start : start + len(own)])
                start += len(own)
        self._start_pump(line)

    async def _exchange(self, line: _Line, commands: list[Command]) -> list[Any]:
        source = line.node or self.client.connection_pool
        socket_timeout = source.connection_kwargs.get("socket_timeout")
        packets: list[tuple[Any, ...]] = [command.args for command in commands]
        if line.lane is Lane.DURABLE:
            packets += self._durability.commands(socket_timeout)
        async with asyncio.timeout(None if socket_timeout else wire.REPLY_TIMEOUT):
            if line.node is None:
                return await self._exchange_with_pool(source, packets, len(commands))
            queued = [
                PipelineCommand(n, *args, NEVER_DECODE=True) for n, args in enumerate(packets)
            ]
            await line.node.execute_pipeline(queued)
            return self._durability.confirm([command.result for command in queued], len(commands))

    async def _exchange_with_pool(
        self, pool: Any, packets: list[tuple[Any, ...]], count: int
    ) -> list[Any]:
        connection = await pool.get_connection()
        reusable = False
        try:
            await connection.send_packed_command(wire.pack(packets))
            replies = []
            for _ in packets:
                try:
                    replies.append(await connection.read_response(disable_decoding=True))
                except exceptions.ResponseError as error:
                    replies.append(wire.explain_redirect(error))
            replies = self._durability.confirm(replies, count)
            # A new connection finds the new primary after a failover.
            reusable = not any(isinstance(r, Exception) and is_server_fault(r) for r in replies)
            return replies
        finally:
            if not reusable:
                await connection.disconnect(nowait=True)
            await pool.release(connection)
