"""A writer: the one identity under which a run, an update or a direct call is checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from redis_saver._format.cache import ThreadCache
from redis_saver._format.keys import Thread, channel_tag, random_id, run_tag
from redis_saver._format.pieces import Piece, walk
from redis_saver._format.records import Manifest
from redis_saver._io.effects import Op, T
from redis_saver._langgraph.private import TranscriptConflictError
from redis_saver._langgraph.resuming import Progress
from redis_saver._langgraph.stopping import bubbling
from redis_saver._locks import blocks
from redis_saver._locks.lease import Lease
from redis_saver._scripts.lock import Deletes, Keyed
from redis_saver._scripts.reading import Read
from redis_saver._scripts.refusals import refusal
from redis_saver._scripts.session import Session
from redis_saver._scripts.writing import Checks, Pieces, Write, Written, set_ttl, withdraw
from redis_saver._telemetry import Audit, logger
from redis_saver._threads import health
from redis_saver._threads.delta_sizes import DeltaSize
from redis_saver._threads.holding import Hold
from redis_saver.errors import (
    ConflictError,
    LimitExceededError,
    RedisSaverError,
    StorageUnavailableError,
)

_MOST_MANIFESTS = 4096
_ATTEMPTS = 4

Script = Callable[[Write, Checks, Pieces], Op[Written]]
FirstRead = tuple[Read, Mapping[str, Piece] | None]
"""The latest checkpoint as it came with the lock, and the pieces that it leaves out."""


class KnownTranscript(NamedTuple):
    last: int
    tip: Piece | None
    fork: tuple[str, int] | None

    @property
    def size(self) -> int:
        return self.tip.size if self.tip else 0


class _Base(NamedTuple):
    """Records how a writer found the thread at its first read."""

    version: str
    read_at: int
    deletes: Deletes | None


@dataclass(slots=True)
class TurnFacts:
    """Holds what each write of an exclusive call tells Redis about the call."""

    id: str
    lease: Lease
    answers: list[str] | None = None
    keyed: Keyed | None = None
    progress: Progress | None = None
    deletes: Deletes | None = None
    pausing: set[tuple[str, int]] = field(default_factory=set)
    """The namespace and number of each step that ends on an `interrupt_after`."""


@cache
def _say_ttl_is_kept(prefix: str) -> None:
    logger.warning(
        "A saver with no ttl wrote to a thread under %r that has one, and renewed it by that. "
        "Pass the ttl, or ttl=None to end the expiry.",
        prefix,
    )


class Writer:
    """Commits the writes of a root run with its subgraphs, of one update, or of a direct call."""

    def __init__(
        self,
        session: Session,
        thread: Thread,
        cached: ThreadCache,
        *,
        is_run: bool = False,
        turn: TurnFacts | None = None,
    ) -> None:
        self.session, self.thread, self.cached = session, thread, cached
        self.is_run, self.turn = is_run, turn
        self.lease = turn.lease if turn else blocks.held_lease(session, thread)
        self.highest_revision = 0
        self.continued: set[str] = set()
        """Checkpoints for which it has sent a child."""
        self.manifests: dict[str, Manifest] = {}
        self.transcripts: dict[str, KnownTranscript] = {}
        self.specs: dict[str, Mapping[str, Any]] = {}
        """The channels of the graph in each namespace."""
        self.delta_sizes: dict[tuple[str, str], DeltaSize] = {}
        """By namespace and channel."""
        self.hold = Hold()
        self.in_flight = 0
        self.refused: dict[str, str] = {}
        """By checkpoint, the channel whose writes there made the next one too large."""
        self.has_exited = False
        """Its run's loop has ended, and so have all its writes."""
        self.asked: dict[str, int] = {}
        """The questions that it has stored, each with its revision. 0 while it is being sent."""
        self.is_at_end: bool | None = None
        """No step follows the last root checkpoint that it stored. `None` before the first."""
        self.causes: dict[str, str] = {}
        """A more exact reason for a refusal, where this process knows one."""
        self.first_read: FirstRead | None = None
        self.may_create = not self.lease
        """A delete by prefix must find it, and would not by its lock."""
        self.outer: Writer | None = None
        """The writer of the run from whose node this one was called."""
        self.audit: Audit | None = None
        """The record of a call without `exclusive`, which its first write or error ends."""
        self.id = random_id()
        self._run_tag: str | None = None
        self.base: _Base | None = None
        self._acknowledged: set[int] = set()
        self._failures: dict[str, Exception] = {}
        self._gaps: dict[str, list[tuple[str, Exception]]] = {}
        """By namespace, the checkpoints of its failures, while all are of serialising writes."""

    @property
    def has_read(self) -> bool:
        """Tell whether it has a version to check. Before a read, writes are unconditional."""
        return self.base is not None

    @property
    def progress(self) -> Progress | None:
        return self.turn.progress if self.turn else None

    @property
    def failure(self) -> Exception | None:
        """The error after which it can store nothing more."""
        return self._failures.get("")

    def note_read(self, reply: Read, ns: str) -> None:
        self.first_read = None
        self.base = self.base or _Base(reply.version, reply.now, reply.deletes)
        if ns:
            # A subgraph that is started again builds on what is stored.
            self._failures.pop(ns, None)
            self._gaps.pop(ns, None)

    def note_run_id(self, *sources: Mapping[str, Any]) -> None:
        """Take the `run_id` of the first source that has one, by which `delete_for_runs` goes."""
        for source in sources:
            if (run_id := source.get("run_id")) is not None:
                self._run_tag = run_tag(str(run_id))
                return

    def note_manifest(
        self, key: str, manifest: Manifest, ns: str, values: Mapping[str, Any]
    ) -> None:
        self.manifests[key] = manifest
        for channel in manifest.chains.keys() & values.keys() & manifest.values.keys():
            self.delta_sizes[ns, channel] = DeltaSize(
                values[channel], (), manifest.values[channel].size
            )
        if len(self.manifests) > _MOST_MANIFESTS:
            for old in list(self.manifests)[: _MOST_MANIFESTS // 2]:
                self.manifests.pop(old, None)

    def let_go(self) -> None:
        """Drop the state that it has seen. A caller's context keeps its last update's writer."""
        self.cached, self.manifests, self.transcripts = ThreadCache(), {}, {}
        self.delta_sizes = {}

    def audited(self, error: Exception) -> Exception:
        if self.audit:
            self.audit.end(error)
        return error

    def reading(self, ns: str, read: Op[T]) -> Op[T]:
        """Run one of its reads, and carry a stop past a subgraph's node."""
        try:
            return (yield from self._naming_a_stop(read))
        except RedisSaverError as error:
            self.audited(error)
            is_stop = isinstance(error, ConflictError) or (self.lease and error is self.lease.loss)
            if is_stop and ns and self.is_run:
                # LangGraph drops the error of a `@task` whose sibling asks.
                self._failures.setdefault("", error)
                raise bubbling(error) from error.__cause__
            raise

    def _naming_a_stop(self, read: Op[T]) -> Op[T]:
        """A holder's read is overtaken once it has been stopped, which it may not have heard."""
        try:
            return (yield from read)
        except ConflictError:
            if self.lease and self.lease.holder and not self.lease.loss:
                yield from self.lease.confirm()
            if self.lease and self.lease.loss:
                raise self.lease.loss from None
            raise

    def note_gap(self, ns: str, key: str, error: Exception) -> None:
        """Note writes that cannot be serialised. A run can be ahead of the steps before them."""
        if ns in self._gaps or ns not in self._failures:
            self._gaps.setdefault(ns, []).append((key, error))

    def _precedes_gap(self, ns: str, stands_on: str | None, is_child: bool) -> bool:
        if ns and self.failure:
            return False
        gaps = [key for key, _ in self._gaps.get(ns, ())]
        if stands_on in gaps:
            return not is_child
        return bool(gaps) and (stands_on is None or stands_on in self.manifests)

    def failure_in(self, ns: str) -> Exception | None:
        return self._failures.get(ns)

    def writing(
        self, ns: str, reader: object, write: Op[None], stands_on: str | None, *, is_child: bool
    ) -> Op[None]:
        """Run one of its writes, unless one has failed and this one would stand on a gap.

        `stands_on` is the key of the checkpoint of a task's writes, or of a checkpoint's parent.
        """
        failures = self._failures
        error = (self.failure or failures.get(ns)) if failures else None
        if error is None or self._precedes_gap(ns, stands_on, is_child):
            threads, cached, is_stored = self.session.cache, self.cached, False
            self.in_flight += 1
            try:
                yield from write
                is_stored = True
                if self.audit:
                    self.audit.end()
                return
            except TranscriptConflictError:
                # LangGraph answers this by putting the checkpoint again, on a fork.
                raise
            except Exception as failure:
                error = self._note_failure(ns, self.audited(failure))
            finally:
                self.in_flight -= 1
                if not is_stored:
                    threads.forget(self.thread.id)
                elif not self.in_flight:
                    threads.keep(self.thread.id, reader, cached)
        else:
            # Queued writes were serialised already, into a cache that has not been weighed since.
            self.session.cache.forget(self.thread.id)
        if ns and self.is_run and error is self.failure and isinstance(error, RedisSaverError):
            raise bubbling(error) from error.__cause__
        raise error

    def _note_failure(self, ns: str, error: Exception) -> Exception:
        # A value that cannot be stored fails only its own graph, and a node may handle that.
        is_of_value = isinstance(error, LimitExceededError) or not isinstance(
            error, RedisSaverError
        )
        scope = ns if is_of_value else ""
        if not any(error is noted for _, noted in self._gaps.get(ns, ())):
            self._gaps.pop(ns, None)
        is_stop = self.lease and error is self.lease.loss
        if self.is_run and not (scope or self.failure or is_stop):
            # LangGraph drops the error if the run's stream is closed early.
            shown = str(error) if isinstance(error, RedisSaverError) else type(error).__name__
            logger.warning("A write of a run on thread %r failed: %s", self.thread.id, shown)
        return self._failures.setdefault(scope, error)

    def send(
        self,
        script: Script,
        body: bytes,
        roots: Sequence[Piece],
        about: Mapping[str, Any],
        *,
        carrying: str | None,
    ) -> Op[Written]:
        """Commit a record, and with it the writes that are held at the checkpoint `carrying`."""
        batches = self.hold.take(carrying)
        outcome: bool | StorageUnavailableError = False
        try:
            tasks, bodies, roots = [], [body], list(roots)
            for batch in batches:
                batch.task["superseded"] = carrying in self.continued
                tasks.append(batch.task)
                bodies.append(batch.body)
                roots += batch.pieces
            write = Write(self.session, self.thread, bodies, about, tasks)
            reply = yield from self._commit(script, write, roots)
            # A record that was there already may have come without them.
            outcome = reply.status == "ok" and not reply.replayed
            return reply
        except StorageUnavailableError as error:
            outcome = error
            raise
        finally:
            self.hold.settle(batches, outcome)

    def _commit(self, script: Script, write: Write, roots: Sequence[Piece]) -> Op[Written]:
        """Send a write with the checks, and with the pieces under `roots` that Redis lacks."""
        if self.session.options.retention.ttl_ms and not self.session.index_ends:
            yield from health.learn_policy(self.session, self.thread)
        for attempt in range(1, _ATTEMPTS + 1):
            if attempt < _ATTEMPTS:
                # A piece goes with every write that needs it until one of them is acknowledged.
                pieces = list(walk(roots, unstored_only=True))
            else:
                # Under `keep_last`, parallel tasks can free another piece before each attempt.
                pieces = [piece for piece in walk(roots) if piece.payload]
            payloads = {piece.id: piece.payload for piece in pieces}
            reply = yield from script(write, self._checks(), payloads)
            while reply.status == "shorter_ttl":
                yield from set_ttl(self.session, self.thread, takes_ttl=True)
                reply = yield from script(write, self._checks(), payloads)
            if reply.status == "ok":
                self._acknowledge(reply, pieces)
                if reply.kept_ttl:
                    _say_ttl_is_kept(self.session.options.prefix)
            if reply.status != "missing":
                return reply
            freed = [piece for piece in walk(roots) if piece.id in reply.ids]
            if not freed or not all(piece.payload for piece in freed):
                break
            for piece in walk(freed):
                piece.stored = not piece.payload
        raise refusal("pruned", self.thread.id)

    def withdraw_refused(self, key: str | None) -> Op[None]:
        """Take back the writes that made a value too large, or `get_state` would show them.

        The refused checkpoint does this, and so do the writes that are stored after it.
        """
        if key and (channel := self.refused.get(key)):
            tag = channel_tag(channel)
            yield from withdraw(self.session, self.thread, writer=self.id, key=key, tag=tag)

    def refusal(self, reply: Written) -> RedisSaverError:
        if reply.status == "stopped" and self.lease:
            return self.lease.lose(reply.reason)
        return refusal(self.causes.get(reply.status, reply.status), self.thread.id)

    def _checks(self) -> Checks:
        checks: Checks = {"writer": self.id, "acked": self.highest_revision}
        if base := self.base:
            checks["base"], checks["is_update"] = base.version, not self.is_run
        if self._run_tag:
            checks["run_tag"] = self._run_tag
        if self.lease:
            checks["token"] = self.lease.token
        if turn := self.turn:
            checks.update({"turn": turn.id, "keyed": turn.keyed})
        if base and not checks["acked"]:
            checks["read_at"] = base.read_at
            checks["deletes"] = (turn and turn.deletes) or base.deletes
        return checks

    def _acknowledge(self, reply: Written, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            piece.stored = True
        # Two writes with one revision were stored by two servers, and the first is gone.
        if reply.rev in self._acknowledged and not reply.replayed:
            raise refusal("vanished", self.thread.id)
        self._acknowledged.add(reply.rev)
        self.highest_revision = max(self.highest_revision, reply.rev)
