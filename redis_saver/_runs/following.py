"""Reading a background run's events, and waiting for its end, from any process."""

import math
import random
import re
import reprlib
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import Any, Unpack

from redis_saver._format import packing
from redis_saver._format.keys import Thread
from redis_saver._format.serializer import Serializer
from redis_saver._io.effects import Either, Emit, Listen, Op, Pause, Signal
from redis_saver._langgraph import chunks
from redis_saver._runs import waking
from redis_saver._runs.bases import Base, read_base
from redis_saver._runs.records import info_of, run_name
from redis_saver._runs.serializing import deserialize
from redis_saver._runs.states import States, chain_of, unshared
from redis_saver._runs.tokens import TokenReader, is_token
from redis_saver._scripts import runs
from redis_saver._scripts.refusals import refusal
from redis_saver._scripts.session import Session
from redis_saver._turns import rivals
from redis_saver.info import RunEvent

StateAt = Callable[[str, str], Op[Any]]
"""Reads the state of a graph, given by name, at a checkpoint. `None` if that cannot be done.

Only events whose base is a bare checkpoint id, as earlier releases stored it, need this.
"""

# How often a reader looks by itself, with a subscription and without.
_SUBSCRIBED_POLL, _POLL = 3.0, 0.1
_RUN_MARK = 6
# A read that begins at the end of a timeout gets this long.
_SHORTEST_READ = 1.0
# Blocking readers would take a connection each. They take turns by server and by process.
_READERS = 3
_turns: "weakref.WeakKeyDictionary[object, threading.Semaphore]" = weakref.WeakKeyDictionary()


class Watcher:
    """Reads one run again and again, and waits in between to be told of a change."""

    def __init__(self, session: Session, thread: Thread, run_id: object, *, blocking: bool) -> None:
        self.session, self.thread, self.run_id = session, thread, run_name(run_id)
        self._is_blocking, self._signal = blocking, Signal()
        self._channel = waking.own_channel(session)
        self._turns = _turns.setdefault(session.connections.wakeups, threading.Semaphore(_READERS))
        self.listening = waking.woken_by(session, self.run_id, self._wake)
        self._made_at = time.monotonic()
        self.end: runs.Described | None = None
        """The run's end, if a worker of this process has stored it."""

    def _wake(
        self, thread: Thread | None = None, ended: runs.Ended | None = None, sent_at: float = 0.0
    ) -> None:
        # Under another prefix, a run can have the same id.
        is_ours = thread and thread.keys == self.thread.keys
        # A `retry` may lie between an earlier end and this reader.
        if ended and ended.run and is_ours and sent_at > self._made_at:
            self.end = runs.Described(status="ok", payloads=ended.payloads, run=ended.run)
        self._signal.set()

    def read(
        self, within: float = math.inf, **args: Unpack[runs.ReadArgs]
    ) -> Op[tuple[runs.Read, runs.RunFacts]]:
        """Read the run, or raise `TimeoutError` if Redis takes longer than `within`."""
        session, deadline, reply = self.session, time.monotonic() + within, None
        args["reader"] = self._channel
        # A read that was left behind soon gives up by itself.
        patience = within + _SHORTEST_READ if within < session.options.retry_timeout else None
        take_turn = partial(self._turns.acquire, timeout=min(within, threading.TIMEOUT_MAX))
        if not self._is_blocking or (yield Either(take_turn)):
            asking = self._ask(patience, args)
            reply = yield from waking.until(session, asking, deadline, blocking=self._is_blocking)
        if not reply:
            raise TimeoutError(f"Redis did not answer in time. Run {self.run_id} may go on.")
        if not reply.run:
            raise refusal("no_run", self.thread.id)
        return reply, reply.run

    def _ask(self, patience: float | None, args: runs.ReadArgs) -> Op[runs.Read]:
        try:
            session, named = self.session, [(self.thread, self.run_id)]
            (reply,) = yield from runs.read(session, named, patience, **args)
            if reply.run and "ended" in reply.run and session.connections.may_wait:
                # A failover could still take that end back, and the run would end again.
                (reply,) = yield from runs.read(session, named, patience, durably=True, **args)
            return reply
        finally:
            if self._is_blocking:
                self._turns.release()

    def wait(self, at_most: float = math.inf) -> Op[None]:
        return wait_to_be_told(self.session, self.thread, self._channel, self._signal, at_most)


def wait_to_be_told(
    session: Session, thread: Thread, channel: str, signal: Signal, at_most: float = math.inf
) -> Op[None]:
    if rivals.enclosing_turn(session, thread):
        raise refusal("own_run", thread.id)
    yield Listen(channel)
    wakeups = session.connections.wakeups
    poll = _SUBSCRIBED_POLL if wakeups.is_live and channel not in wakeups.denied else _POLL
    yield Pause(min(at_most, poll * random.uniform(0.5, 1)), signal)


def wait_for_end(watcher: Watcher, timeout: float) -> Op[runs.Described]:
    deadline = time.monotonic() + timeout
    with watcher.listening:
        while not watcher.end:
            reply, run = yield from watcher.read(max(deadline - time.monotonic(), _SHORTEST_READ))
            if "ended" in run:
                return reply
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Run {run['id']} is still {run['status']} after {timeout:g} s.")
            yield from watcher.wait(deadline - time.monotonic())
        return watcher.end


def event_id(prefix: str, run_id: str, batch: int, nth: int) -> str:
    return f"{prefix}{run_id[:_RUN_MARK]}-{batch}-{nth}"


def _position(run_id: str, after: object) -> tuple[int, int]:
    """Read an event's id: its run, the batch to go on with, and how much of that is read."""
    if after is None or after == "":
        return 1, 0
    pattern = "(?:[0-9]{1,17}-)?" + run_id[:_RUN_MARK] + "-([0-9]{1,12})-([0-9]{1,12})"
    found = re.fullmatch(pattern, after.strip()) if isinstance(after, str) else None
    if not found:
        raise ValueError(f"after must be the id of an event of this run, not {reprlib.repr(after)}")
    return max(1, int(found[1])), int(found[2])


class Follower:
    """Emits a run's events after a given one, and last of all its end."""

    def __init__(
        self,
        watcher: Watcher,
        serializer: Serializer,
        state_at: StateAt,
        after: object,
        id_prefix: str = "",
    ) -> None:
        self._watcher, self._serializer, self._state_at = watcher, serializer, state_at
        self._seen = _position(watcher.run_id, after)
        self._states: States | None = None
        self._id_prefix, self._tokens = id_prefix, TokenReader(serializer)

    def follow(self, *, stops_at_retry: bool = False) -> Op[None]:
        """With `stops_at_retry`, end where the run failed, even if it has been retried since."""
        watcher, number, rejoins = self._watcher, self._seen[0], True
        first, claim = number, None
        with watcher.listening:
            while True:
                reply, run = yield from watcher.read(start=number, rejoins=rejoins)
                earlier, claim = claim, reply.claim
                if earlier and claim and claim != earlier and claim[1] < number:
                    # A failover has lost events, and a new attempt has used their numbers again.
                    self._seen, number, rejoins = (0, 0), claim[1], True
                    yield Emit(self._gap(number))
                    continue
                if reply.next < number:
                    # A failover has lost events that the reader saw.
                    self._seen = 0, 0
                if reply.start > number or reply.next < number:
                    yield Emit(self._gap(reply.start))
                for number, batch in enumerate(reply.batches, reply.start):
                    if not batch:
                        yield Emit(self._gap(number + 1))
                    elif stored := reply.payloads[batch]:
                        yield from self._emit_batch(run["graph"], number, packing.unpack(stored))
                    elif stops_at_retry and number >= first:
                        failure = {"status": "failed", "error": "It has been retried since."}
                        yield Emit(self._if_unseen((number, 1), "end", failure))
                        return
                number, rejoins = reply.start + len(reply.batches), False
                if number < reply.next:
                    continue
                if "ended" in run:
                    info = info_of(self._serializer, watcher.thread, reply, needs_error=True)
                    data = {"status": info.status, "error": info.error}
                    yield Emit(self._if_unseen((number, 1), "end", data))
                    return
                yield from watcher.wait()

    def _gap(self, next_batch: int) -> Iterator[RunEvent]:
        self._states = None
        return self._if_unseen((next_batch, 0), "gap", None)

    def _if_unseen(
        self, position: tuple[int, int], kind: str, data: Any, ns: tuple[str, ...] = ()
    ) -> Iterator[RunEvent]:
        if position > self._seen:
            self._seen = position
            data = unshared(data) if kind in chunks.STATE_MODES else data
            run_id = self._watcher.run_id
            yield RunEvent(event_id(self._id_prefix, run_id, *position), kind, data, ns, run_id)

    def _emit_batch(self, graph: str, number: int, batch: list[Any]) -> Op[None]:
        positions = [*((number, nth) for nth in range(1, len(batch))), (number + 1, 0)]
        events = zip(positions, batch, strict=True)
        for are_tokens, alike in groupby(events, lambda event: is_token(event[1])):
            if are_tokens:
                yield Emit(self._tokens_in(alike))
                continue
            for position, serialized in alike:
                kind, ns, data, base, *has_difference = deserialize(self._serializer, serialized)
                ns = tuple(ns)
                if base is not None:
                    self._states = yield from self._states_from(graph, base)
                if has_difference or kind == "values":
                    kind, data = self._with_state(kind, ns, data)
                yield Emit(self._if_unseen(position, kind, data, ns))

    def _tokens_in(self, events: Iterable[tuple[tuple[int, int], Any]]) -> Iterator[RunEvent]:
        for position, event in events:
            yield from self._if_unseen(position, "messages", *self._tokens.read(event))

    def _states_from(self, graph: str, stored: Any) -> Op[States | None]:
        """Read what the next events build on. `None` if that is gone."""
        if not stored:
            return States(None)
        if isinstance(stored, str):
            start = yield from self._state_at(graph, stored)
            return None if start is None else States(start)
        base, watcher = Base(*stored), self._watcher
        found = yield from read_base(
            watcher.session, self._serializer, watcher.thread, base.deltas, base.checkpoint_id
        )
        return States(found[1]) if found and found[0] == base else None

    def _with_state(self, kind: str, ns: tuple[str, ...], data: Any) -> tuple[str, Any]:
        if not (states := self._states):
            return "gap", None
        return kind, chunks.with_state(
            kind, data, lambda change, is_input: states.apply(chain_of(ns, is_input), change)
        )
