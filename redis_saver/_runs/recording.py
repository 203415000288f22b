"""Storing the events of a background run. It stands in for the reader in the run's turn."""

import asyncio
import contextlib
import threading
from collections.abc import Collection
from typing import Any

from redis_saver._format import packing
from redis_saver._io.effects import Op, Pause
from redis_saver._langgraph import chunks
from redis_saver._locks.lease import Lease
from redis_saver._runs import waking
from redis_saver._runs.bases import Base
from redis_saver._runs.graphs import NamedGraph
from redis_saver._runs.marking import Marker
from redis_saver._runs.serializing import serialize
from redis_saver._runs.states import Differences, chain_of
from redis_saver._runs.tokens import TokenPacker, without_repeated_heads
from redis_saver._scripts import runs
from redis_saver._turns.stream_driver import StreamDriver
from redis_saver.errors import LimitExceededError, RedisSaverError

_TOKEN_MODES = ("messages", "custom")
# Tokens wait this long for more, unless there are this many bytes of them.
_BATCH_SECONDS, _BATCH_BYTES = 0.04, 256 * 1024


class Recorder(StreamDriver):
    """Stores a step's events before the next step begins, and tokens in batches beside the run."""

    def __init__(
        self,
        lease: Lease,
        graph: NamedGraph,
        run_id: str,
        modes: Collection[str],
        own_metadata: Collection[str],
        *,
        blocking: bool,
    ) -> None:
        super().__init__(lease.session.driver)
        self.is_blocking, self.runs_free = blocking, True
        self._lease, self._run_id, self._modes = lease, run_id, modes
        self._graph, self._own_metadata = graph, own_metadata
        self._marker = Marker(graph.saver._serializer, with_hidden=False)
        self._tokens = TokenPacker(self._marker, own_metadata)
        self._head = b""
        """That of the last token. A batch holds it once, however many tokens follow."""
        self._task = None if blocking else asyncio.current_task()
        self._sending, self._timing = threading.Lock(), threading.Lock()
        self._chaining = threading.Lock()
        self._batches_sent = self._bytes_waiting = 0
        self._failure: RedisSaverError | None = None
        self.build_on(None, None)
        self._states_since: int | None = None
        """The batch that began the chain of states. 0 until it is known, `None` before one."""

    def build_on(self, base: Base | None, state: Any) -> None:
        """Store the states in events as differences from this checkpoint's state."""
        self._differences = Differences(self._marker.fingerprint, state)
        self._base = list(base) if base else ""

    def give(self, chunk: Any, questions: Collection[str] = (), *, is_end: bool) -> Op[None]:
        *ns, mode, data = chunk
        if self._failure:
            raise self._failure
        if mode in self._modes:
            self._add_chunk(mode, data, tuple(*ns), questions)
        self._is_finishing |= is_end
        if mode not in _TOKEN_MODES or self._bytes_waiting > _BATCH_BYTES:
            yield from self.send()
        if self._unread and not self._is_finishing and self._timing.acquire(blocking=False):
            waking.spawn(self._driver, self._keep_sending(), blocking=self.is_blocking)

    def _add_chunk(
        self, mode: str, data: Any, ns: tuple[str, ...], questions: Collection[str]
    ) -> None:
        if mode == "messages" and (token := self._tokens.pack(data, ns)):
            earlier, self._head = self._head, token[3]
            size = len(token[1]) + (0 if self._head is earlier else len(self._head))
            self._keep_event(mode, token, size, questions)
        else:
            data = chunks.without_channels(mode, data, self._graph.untracked)
            self.add(
                mode, chunks.with_plain_settings(mode, data, self._own_metadata), ns, questions
            )

    def add(
        self, kind: str, data: Any, ns: tuple[str, ...] = (), questions: Collection[str] = ()
    ) -> None:
        event = [kind, list(ns), data, None]

        def as_difference(state: Any, is_input: bool) -> Any:
            # A fifth part tells the reader of the difference. The fourth begins a chain.
            event.append(True)
            with self._chaining:
                if self._states_since is None:
                    event[3], self._states_since = self._base, 0
                return self._differences.next(chain_of(ns, is_input), state)

        event[2] = chunks.with_state(kind, data, as_difference)
        serialized = serialize(self._marker, f"A {kind!r} event", event)
        self._keep_event(kind, serialized, len(serialized[1]), questions)

    def _keep_event(self, kind: str, event: object, size: int, questions: Collection[str]) -> None:
        most = self._lease.session.options.max_value_size
        if kind not in _TOKEN_MODES:
            # The limit is that of one channel, and such an event can hold them all.
            most *= len(self._graph.graph.channels)
        if size > most:
            raise LimitExceededError(
                f"a {kind!r} event takes {size} bytes, and max_value_size allows it {most}.",
                self._lease.thread.id,
            )
        self._bytes_waiting += size
        self._keep(event, questions)

    def send(self) -> Op[None]:
        """Store the events that may be shown: all but a question that is not stored yet."""
        while not self._sending.acquire(blocking=False):
            yield Pause(0.001)
        try:
            if batch := self._take_batch():
                yield from self._append(batch)
        finally:
            self._sending.release()

    def last_batch(self) -> Op[bytes]:
        """Return what is left, to be stored with the run's end."""
        while not self._sending.acquire(blocking=False):
            yield Pause(0.001)
        self.is_over = True
        batch = self._take_batch()
        self._sending.release()
        return batch

    def _take_batch(self) -> bytes:
        events = []
        with contextlib.suppress(IndexError):  # Another thread may withdraw them.
            while self._unread and self._is_ready():
                events.append(self._unread.popleft().chunk)
        self._bytes_waiting = 0
        return packing.pack([*without_repeated_heads(events)]) if events else b""

    def _append(self, batch: bytes) -> Op[None]:
        lease = self._lease
        self._batches_sent += 1
        reply = yield from runs.append(
            lease.session,
            lease.thread,
            batch,
            run=self._run_id,
            token=lease.token,
            number=self._batches_sent,
        )
        if reply.status != "ok":
            raise lease.lose(reply.reason)
        if self._states_since == 0:
            self._states_since = reply.next - 1
        elif self._states_since and self._states_since < reply.first:
            with self._chaining:
                self._states_since = None
                self.build_on(None, None)

    def _keep_sending(self) -> Op[None]:
        try:
            while True:
                yield from self.send()
                yield Pause(_BATCH_SECONDS)
                if self._unread and not self._is_finishing:
                    continue
                self._timing.release()
                # An event may have come just before that.
                if self._is_finishing or not (
                    self._unread and self._timing.acquire(blocking=False)
                ):
                    return
        except RedisSaverError as error:
            self._failure = error

    def interrupt(self) -> None:
        if task := self._task:
            with contextlib.suppress(RuntimeError):  # Its loop has closed.
                task.get_loop().call_soon_threadsafe(self._cancel_once, task)
