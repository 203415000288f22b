"""Sending commands through a blocking redis-py client."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from redis import exceptions

from redis_saver._io import background, cluster, faults, kinds, lanes, private, replicas, wire
from redis_saver._io.effects import Exchange, Lane, RedisCommand, drive
from redis_saver._io.nodes import Node
from redis_saver._io.sentinels import Sentinels
from redis_saver._telemetry import logger

_MOST_CONNECTIONS = 48
_MOST_THREADS = 64


class BlockingTransport:
    """Sends the commands of any number of threads."""

    def __init__(
        self, make_client: Callable[[], Any], known: replicas.ByNode, *, is_own: bool
    ) -> None:
        self.client: Any = None
        self._make_client, self._replicas, self._is_own = make_client, known, is_own
        self._nodes: dict[str, Node] = {}
        self._sentinels: Sentinels | None = None
        self._connecting = threading.Lock()
        self._executors: dict[Lane, ThreadPoolExecutor] = {}
        # By node, so that a silent shard holds up only its own threads.
        self._gates: dict[tuple[str, Lane], queue.SimpleQueue[None]] = {}
        self._in_use: set[object] = set()
        self._closed = False
        self._loading_map = threading.Lock()
        self._map_loaded_at = 0.0

    def send(self, effect: Exchange) -> list[Any]:
        try:
            if self.client is None and (error := self._connect()):
                return [error] * len(effect.commands)
            if self._is_cluster:
                return self._send_to_cluster(effect)
            return [*map(wire.explain_redirect, self._exchange("", effect.commands, effect))]
        finally:
            if self._closed and not self._in_use:
                self._close_client()  # This call was on its way when the saver was closed.

    def submit(self, effect: Exchange) -> Future[list[Any]]:
        # Not the loop's own executor: blocking nodes can fill that one.
        lane = lanes.lane_of(effect)
        executor = self._executors.get(lane) or self._executors.setdefault(
            lane, ThreadPoolExecutor(_MOST_THREADS, "redis-saver")
        )
        return executor.submit(self.send, effect)

    def close(self) -> None:
        while self._executors:
            self._executors.popitem()[1].shutdown(wait=False)
        self._closed = self._is_own
        # A renewal that was cut off would try again, and so connect again.
        deadline = time.monotonic() + wire.CLOSE_TIMEOUT
        while self._is_own and self._in_use and time.monotonic() < deadline:
            time.sleep(0.005)
        self._close_client()

    def _close_client(self) -> None:
        for client in self._sentinels.clients.values() if self._sentinels else ():
            client.close()
        if not self._is_own or self.client is None:
            return
        if self._is_cluster:
            self.client.disconnect_connection_pools()
        for client in kinds.with_sentinels(self.client):
            client.close()

    def _connect(self) -> Exception | None:
        """Make the client, which for a cluster connects at once. Return the fault, if any."""
        if not self._connecting.acquire(timeout=wire.REPLY_TIMEOUT):
            return exceptions.TimeoutError("another call is still connecting")
        try:
            if self.client is None:
                client = self._make_client()
                self._is_cluster = kinds.is_cluster(client)
                self._shares = lanes.share_out(
                    client,
                    _MOST_CONNECTIONS,
                    is_own=self._is_own,
                    is_durable=bool(self._replicas.durability),
                )
                if kinds.follows_sentinel(client):
                    self._sentinels = Sentinels(client.connection_pool)
                self.client = client
        except Exception as error:
            return faults.not_connected(error)
        finally:
            self._connecting.release()
        return None

    def _send_to_cluster(self, effect: Exchange) -> list[Any]:
        routes = cluster.Routes(self.client, effect.commands)
        routes.merge([self._exchange(name, part, effect) for name, part in routes.by_node.items()])
        if routes.is_map_stale:
            self._load_map()
        return routes.replies

    def _load_map(self) -> None:
        if self._closed or time.monotonic() < self._map_loaded_at + cluster.MAP_INTERVAL:
            return
        if self._loading_map.acquire(blocking=False):
            try:
                self.client.nodes_manager.initialize()
            except Exception as error:
                # The command's own error is what the caller gets.
                logger.info("Could not load the cluster's slot map: %s", error)
            finally:
                self._map_loaded_at = time.monotonic()
                self._loading_map.release()

    def _node(self, name: str) -> Node:
        def pool() -> Any:
            if not name:
                return self.client.connection_pool
            return self.client.get_redis_connection(cluster.node(self.client, name)).connection_pool

        node = Node(_Style(), pool, self._replicas[name], self._sentinels, is_own=self._is_own)
        return self._nodes.setdefault(name, node)

    def _exchange(self, name: str, commands: list[RedisCommand], effect: Exchange) -> list[Any]:
        if not commands:
            return []
        node = self._nodes.get(name) or self._node(name)
        is_durable = effect.lane is Lane.DURABLE
        if is_durable and node.replicas.take_probe():
            probe = Exchange([RedisCommand(replicas.PROBE, commands[0].key)], Lane.UPLOAD)
            background.start(lambda: node.replicas.note_probe(self.send(probe)))
        lane, size = self._shares[lanes.lane_of(effect)]
        gate = self._gates.get((name, lane)) or self._gates.setdefault((name, lane), _gate(size))
        steps = node.exchange(commands, queued_at=time.monotonic(), is_durable=is_durable)
        gate.get()
        try:
            self._in_use.add(steps)
            return drive(steps, wire.as_it_is).of(effect.lane)
        finally:
            self._in_use.discard(steps)
            gate.put(None)


def _gate(size: int) -> "queue.SimpleQueue[None]":
    """Make a queue of so many permits. A `Semaphore` would add 5% to a small call."""
    gate: queue.SimpleQueue[None] = queue.SimpleQueue()
    for _ in range(size):
        gate.put(None)
    return gate


class _Style:
    """Uses blocking connections."""

    def borrow(self, pool: Any) -> Any:
        return pool.get_connection()

    def talk(self, connection: Any, data: bytes, count: int, replies: list[Any]) -> None:
        sock, grace = private.socket_of(connection), wire.grace_for(data)
        if sock is None:  # redis-py would connect again, in mid-conversation.
            raise exceptions.ConnectionError("the connection was closed while in use")
        if needs_timeout := grace or connection.socket_timeout is None:
            sock.settimeout(wire.timeout_of(connection) + grace)
        if grace:
            # A server that refuses the size says so, and hangs up. redis-py would lose its words.
            with contextlib.suppress(ConnectionError):
                for part in wire.slices_of(data):
                    sock.sendall(part)
        else:
            connection.send_packed_command([data], check_health=False)
        for _ in range(count):
            try:
                replies.append(connection.read_response(True, disconnect_on_error=False))
            except wire.ERROR_REPLIES as error:
                replies.append(error)
        if needs_timeout:
            sock.settimeout(connection.socket_timeout)

    def has_unread(self, connection: Any) -> bool:
        try:
            return bool(connection.can_read())
        except faults.FAULTS:
            return True

    def drop(self, connection: Any) -> None:
        connection.disconnect()
