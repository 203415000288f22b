"""Sending commands through a blocking redis-py client."""

import contextlib
import threading
from collections import defaultdict
from typing import Any

from redis import exceptions

from redis_saver._io import wire
from redis_saver._io.faults import FAULTS, is_server_fault
from redis_saver._io.requests import Command, Lane, Send

_MOST_CONNECTIONS = 48


class BlockingTransport:
    """Uses the pool directly: the client's own retries would outlast the saver's deadline."""

    def __init__(self, client: Any, durability: wire.Durability) -> None:
        self.client = client
        self._durability = durability
        self._is_cluster = hasattr(client, "nodes_manager")
        self.lane_sizes = wire.lane_sizes(client, durability, _MOST_CONNECTIONS)
        self._slots = {lane: threading.Semaphore(n) for lane, n in self.lane_sizes.items()}

    def send(self, request: Send) -> list[Any]:
        slot = self._slots[request.lane]
        if not slot.acquire(timeout=wire.REPLY_TIMEOUT):
            return [exceptions.TimeoutError("no connection came free")] * len(request.commands)
        try:
            if self._is_cluster:
                return self._send_to_cluster(request)
            replies = self._exchange(self.client.connection_pool, request.commands, request.lane)
            return [wire.explain_redirect(reply) for reply in replies]
        finally:
            slot.release()

    def pubsub(self) -> Any:
        # A plain PUBLISH reaches every node of a cluster.
        client = self.client
        if self._is_cluster:
            client = client.get_redis_connection(client.get_random_node())
        return client.pubsub()

    def _send_to_cluster(self, request: Send) -> list[Any]:
        commands = request.commands
        replies: list[Any] = [None] * len(commands)
        by_pool: dict[Any, list[int]] = defaultdict(list)
        for position, command in enumerate(commands):
            try:
                node = self.client.get_node_from_key(command.key)
                by_pool[self.client.get_redis_connection(node).connection_pool].append(position)
            except FAULTS as error:
                replies[position] = error
        for pool, positions in by_pool.items():
            answers = self._exchange(pool, [commands[p] for p in positions], request.lane)
            for position, answer in zip(positions, answers, strict=True):
                replies[position] = answer
        if rerouted := wire.first_rerouted(commands, replies):
            # The command's own error is what the caller gets.
            with contextlib.suppress(*FAULTS):
                self.client.execute_command(*wire.PROBE, rerouted.key)
        return replies

    def _exchange(self, pool: Any, commands: list[Command], lane: Lane) -> list[Any]:
        try:
            connection = pool.get_connection()
        except FAULTS as error:
            return [error] * len(commands)
        reusable = False
        try:
            packets: list[tuple[Any, ...]] = [command.args for command in commands]
            if lane is Lane.DURABLE:
                packets += self._durability.commands(connection.socket_timeout)
            connection.send_packed_command(wire.pack(packets))
            replies = [_read_reply(connection) for _ in packets]
            replies = self._durability.confirm(replies, len(commands))
            # A new connection finds the new primary after a failover.
            reusable = not any(isinstance(r, Exception) and is_server_fault(r) for r in replies)
            return replies
        except FAULTS as error:
            return [error] * len(commands)
        except (AttributeError, ValueError) as error:
            # What redis-py raises when another thread closes the socket in a topology refresh.
            closed = exceptions.ConnectionError("the connection was closed while in use")
            closed.__cause__ = error
            return [closed] * len(commands)
        finally:
            if not reusable:
                connection.disconnect()
            pool.release(connection)


def _read_reply(connection: Any) -> Any:
    if connection.socket_timeout is None and not connection.can_read(wire.REPLY_TIMEOUT):
        raise exceptions.TimeoutError("Redis did not reply")
    try:
        return connection.read_response(disable_decoding=True)
    except exceptions.ResponseError as error:
        return error
