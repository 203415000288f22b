"""What the blocking and the async transport share: lane sizes, packing and confirming writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import hiredis
from redis.exceptions import AskError, ResponseError

from redis_saver._io.faults import NotDurableError, is_server_fault
from redis_saver._io.requests import Command, Lane

# Sent through the client's own routing, this makes it learn where a slot has gone.
PROBE = ("EVAL", "return 1", 1)
# For a client that has no socket timeout of its own.
REPLY_TIMEOUT = 10.0


@dataclass(frozen=True, slots=True)
class Durability:
    replicas: int
    aof: bool

    def __bool__(self) -> bool:
        return self.aof or self.replicas > 0

    def commands(self, socket_timeout: float | None) -> list[tuple[str | int, ...]]:
        """These cover only what their own connection wrote, so they follow it directly."""
        wait_ms = max(1, int(min(1.0, (socket_timeout or 2.0) / 2) * 1000))
        commands: list[tuple[str | int, ...]] = []
        if self.replicas:
            commands.append(("WAIT", self.replicas, wait_ms))
        if self.aof:
            commands.append(("WAITAOF", 1, 0, wait_ms))
        return commands

    def confirm(self, replies: list[Any], count: int) -> list[Any]:
        """The first `count` replies, each replaced by an error if the waits fell short."""
        problem: Exception | None = None
        for answer in replies[count:]:
            if isinstance(answer, Exception):
                problem = answer
            elif isinstance(answer, int) and answer < self.replicas:
                problem = NotDurableError(f"{answer} of {self.replicas} replicas have the write")
            elif isinstance(answer, list) and answer[0] < 1:
                problem = NotDurableError("the write has not reached the append-only file")
        if problem is None:
            return replies[:count]
        return [reply if isinstance(reply, Exception) else problem for reply in replies[:count]]


def pool_limit(client: Any) -> int:
    pool = getattr(client, "connection_pool", None)
    if pool is not None:
        return int(pool.max_connections)
    return int(client.nodes_manager.connection_kwargs.get("max_connections") or 100)


def can_spare_listener(client: Any) -> bool:
    return pool_limit(client) >= 4 and hasattr(client, "pubsub")


def lane_sizes(client: Any, durability: Durability, most: int) -> dict[Lane, int]:
    """Shares out the pool, so that a burst waits for a connection and leases always get one."""
    room = min(pool_limit(client) - can_spare_listener(client), most)
    urgent = 2 if room >= 8 else 1
    durable = max(1, (room - urgent) // 2) if durability else 0
    return {Lane.URGENT: urgent, Lane.DURABLE: durable, Lane.PLAIN: max(1, room - urgent - durable)}


def pack(commands: Sequence[tuple[Any, ...]]) -> list[bytes]:
    return [b"".join(map(hiredis.pack_command, commands))]


def first_rerouted(commands: Sequence[Command], replies: Sequence[Any]) -> Command | None:
    """A command whose failure suggests that its slot is served elsewhere now."""
    for command, reply in zip(commands, replies, strict=True):
        if isinstance(reply, Exception) and is_server_fault(reply):
            return command
    return None


def explain_redirect(reply: Any) -> Any:
    """A redirect that reaches a standalone client will never pass."""
    if isinstance(reply, AskError):
        return ResponseError("the server is a cluster node: use a redis+cluster:// URL")
    return reply
