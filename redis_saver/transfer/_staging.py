"""Rebuilding another saver's thread out of sight, and checking it against the original."""

import dataclasses
import secrets
from collections import deque
from functools import partial
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple

from redis_saver._format.cache import Cache
from redis_saver._format.serializer import Serializer
from redis_saver._io.effects import Lane, Op
from redis_saver._langgraph import private
from redis_saver._langgraph.credentials import without_credentials
from redis_saver._options import Retention
from redis_saver._scripts import reading
from redis_saver._scripts.session import Session
from redis_saver._telemetry import logger
from redis_saver._threads import delta, finding, read, retention, task_writes, transcripts, write
from redis_saver._threads.snapshots import SCRATCH_MS
from redis_saver._threads.writer import Writer
from redis_saver.errors import ConflictError, StorageUnavailableError
from redis_saver.transfer._compare import same
from redis_saver.transfer._copying import Histories, Parents, ThreadCopy
from redis_saver.transfer._source import (
    Location,
    NotCopiedError,
    Source,
    config_at,
    location_of,
    parent_of,
)

_CACHE_BYTES = 256 << 20
_LOST = "its temporary copy expired or lost a write; run the migration again"


def variant(session: Session, **options: Any) -> Session:
    """Make a session with other options on the same connections. Its cache starts empty."""
    # Not `copy.copy`, which goes by how a session is pickled.
    other = object.__new__(Session)
    vars(other).update(vars(session))
    unrenewed = dataclasses.replace(session.options.retention, refresh_on_read=False)
    options = {"retention": unrenewed, "cache_size": _CACHE_BYTES, **options}
    other.options = dataclasses.replace(session.options, **options)
    other.cache, other.handed_out = Cache(other.options.cache_size), deque(maxlen=1)
    other.write_lane, other.server_checked = Lane.PLAIN, True
    return other


class Staging(ThreadCopy):
    """One thread under a prefix of its own. It expires if the process dies."""

    def __init__(
        self, source: Source, thread_id: Any, target: Session, serializer: Serializer
    ) -> None:
        super().__init__(source, thread_id, serializer)
        prefix = f"{target.options.prefix}:staging:{secrets.token_hex(8)}"
        self.session = variant(target, prefix=prefix, retention=Retention(SCRATCH_MS))
        # Not with the writer's cache, so that what is checked is what Redis holds.
        self._reader = variant(self.session)
        self.thread = self.session.thread(thread_id)
        self._transcripts: dict[tuple[str, str], tuple[Location, private.TranscriptRef]] = {}
        self._pending: dict[tuple[Location, str, Any], set[str]] = {}
        """The tasks with a write, by checkpoint, channel and the channel's version there."""
        self._revision = self._checkpoints = 0
        """What Redis has acknowledged. A restart or a failover can take some of it back."""

    def fill(self, parents: Parents, head: Location) -> Op[None]:
        try:
            yield from self._fill(parents, head)
        except (ValueError, ConflictError):
            yield from self._confirmed()  # A lost write is the cause to name, if there was one.
            raise

    def _fill(self, parents: Parents, head: Location) -> Op[None]:
        yield from super().fill(parents, head)
        # Stored first, they are the oldest, and trimming leaves of them what the source has.
        for ns in {location.ns for location in self._stand_ins}:
            count = sum(location.ns == ns for location in parents)
            yield from retention.trim_namespace(self.session, self.thread, ns, count)
        yield from self._check_transcripts()
        self._checkpoints = len(parents)
        yield from self._check_whole(head)

    def trim(self, kept: Retention) -> Op[None]:
        return retention.trim(self.session, self._serializer, self.thread, kept)

    def check_nothing_lost(self, *, has_metadata: bool) -> Op[None]:
        """Prove that a snapshot taken before this call has all that was stored and checked."""
        reply = yield from self._confirmed()
        has_stand_ins = reply.thread and reply.thread["checkpoints"] > self._checkpoints
        if has_stand_ins or (has_metadata and not reply.metadata):
            raise NotCopiedError(_LOST)

    def _confirmed(self) -> Op[reading.Info]:
        """Describe the copy, unless Redis has lost a write that it had acknowledged."""
        [reply] = yield from reading.info(self._reader, self.thread, with_metadata=True)
        if int(reply.version.rpartition(".")[2]) < self._revision:
            raise NotCopiedError(_LOST)
        return reply

    def discard(self) -> Op[None]:
        try:
            yield from retention.delete(variant(self.session, retry_timeout=0), self.thread)
        except StorageUnavailableError as error:
            logger.warning("Could not discard a temporary copy, which will expire: %s", error)

    def _writer(self) -> Writer:
        cached = self.session.cache.get(self.thread.id, self._serializer.reader)
        return Writer(self.session, self.thread, cached)

    def _note_revision(self, writer: Writer) -> None:
        """Two writes with one revision were stored by two servers, and the first is gone."""
        if 0 < writer.highest_revision <= self._revision:
            raise NotCopiedError(_LOST)
        self._revision = writer.highest_revision or self._revision

    def _put(self, saved: CheckpointTuple) -> Op[None]:
        location, checkpoint = location_of(saved), saved.checkpoint.copy()
        values = checkpoint["channel_values"] = dict(checkpoint["channel_values"])
        # Every channel counts as new: equal versions need not mean equal values in every saver.
        new_versions = dict(checkpoint["channel_versions"])
        for channel, ref in values.items():
            if type(ref) is private.TranscriptRef:
                if appended := (yield from self._new_entries(location, ref)):
                    values[channel] = appended
                else:
                    new_versions.pop(channel, None)
        config = config_at(self._id, Location(location.ns, parent_of(saved) or ""))
        # Other savers copy all of `configurable` into the metadata.
        metadata: Any = without_credentials(saved.metadata)
        writer, updates = self._writer(), (yield from self._source.updated_by(saved))
        discards = yield from self._discarded_by(saved)
        put = partial(write.put, updates=updates, discards=discards)
        yield from put(writer, self._serializer, config, checkpoint, metadata, new_versions)
        self._note_revision(writer)

    def _discarded_by(self, saved: CheckpointTuple) -> Op[list[str]]:
        """Name the delta channels that the source rebuilds without the parent's writes."""
        location, versions = location_of(saved), saved.checkpoint["channel_versions"]
        for task_id, name, _ in saved.pending_writes or ():
            self._pending.setdefault((location, name, versions.get(name)), set()).add(task_id)
        parent = Location(location.ns, parent_of(saved) or "")
        # A write that was applied has moved its channel's version.
        unapplied = {name: self._pending.get((parent, name, v)) for name, v in versions.items()}
        histories = (yield from self._original_history(saved)) if any(unapplied.values()) else {}
        return [
            name
            for name, history in histories.items()
            if (tasks := unapplied.get(name)) and tasks.isdisjoint(w[0] for w in history["writes"])
        ]

    def _new_entries(
        self, location: Location, ref: private.TranscriptRef
    ) -> Op[private.TranscriptWrite | None]:
        known = self._transcripts.get((location.ns, ref.transcript_id))
        base = known[1].head if known else 0
        if known and ref.head <= base:
            return None
        self._transcripts[location.ns, ref.transcript_id] = location, ref
        transcript = yield from self._source.transcript(self._id, location, ref)
        return private.TranscriptWrite(ref.transcript_id, base, ref.head, transcript.entries[base:])

    def _put_writes(
        self, config: Any, writes: list[tuple[str, Any]], task_id: str, path: str
    ) -> Op[None]:
        writer = self._writer()
        yield from task_writes.put_writes(writer, self._serializer, config, writes, task_id, path)
        self._note_revision(writer)

    def _read(self, location: Location | None) -> Op[CheckpointTuple | None]:
        return read.get_tuple(self._reader, self._serializer, config_at(self._id, location))

    def _read_history(self, location: Location, channels: list[str]) -> Op[Histories]:
        config = config_at(self._id, location)
        return delta.channel_history(self._reader, self._serializer, config, channels)

    def _check_transcripts(self) -> Op[None]:
        for location, ref in self._transcripts.values():
            original = yield from self._source.transcript(self._id, location, ref)
            stored = yield from transcripts.get_transcript(
                self._reader, self._serializer, config_at(self._id, location), ref
            )
            if not same(original.entries, stored.entries, self._serializer):
                raise NotCopiedError(f"transcript {ref.transcript_id} reads back differently")

    def _check_whole(self, head: Location) -> Op[None]:
        info = yield from finding.thread_info(self._reader, self.thread)
        if not info or info.checkpoints != self._checkpoints:
            raise NotCopiedError(_LOST)
        latest = yield from self._read(None)
        if not latest or location_of(latest) != head:
            raise NotCopiedError(
                "the source's latest checkpoint has a later one built on it; run the migration "
                "again, and if that does not help, run one more turn at the source"
            )
