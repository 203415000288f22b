"""Reads one checkpoint, and turns a script's reply into LangGraph's tuples."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar, Unpack

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from redis_saver._format import keys
from redis_saver._format.keys import Thread
from redis_saver._format.packing import DamageError
from redis_saver._format.pieces import Piece, assemble, likely_to_stay, upper_pieces
from redis_saver._format.records import CheckpointRecord, Manifest, Write, merge_writes
from redis_saver._format.serializer import Serializer
from redis_saver._format.values import Value, Values
from redis_saver._io.effects import Op
from redis_saver._io.faults import damaged
from redis_saver._langgraph.configs import config_of, configurable, namespace_of
from redis_saver._langgraph.linked_ids import is_linked, linked
from redis_saver._scripts import reading
from redis_saver._scripts.reading import Fetched, Found
from redis_saver._scripts.refusals import refusal
from redis_saver._scripts.session import Session
from redis_saver._threads import health
from redis_saver._threads.pacing import one_thread_at_a_time
from redis_saver._threads.writer import Writer
from redis_saver.errors import ConflictError

_ATTEMPTS = 5
_IDS_PER_CALL, _MANY_PIECES = 512, 256

F = TypeVar("F", bound=Fetched)


@contextlib.contextmanager
def reporting_damage(thread: Thread) -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        raise damaged(thread.id, str(error)) from error


class Page:
    """Holds the checkpoints of one read, with the pieces that came and those that were cached."""

    def __init__(self, thread: Thread, reply: Fetched, had: Mapping[str, Piece] | None) -> None:
        self.thread = thread
        self.found = reply.found
        self._all_payloads = reply.payloads
        self._known = dict(had or {})
        self._have = " ".join(self._known)
        self._payloads: dict[str, bytes] = {}
        self._rest: list[str] = []
        self._take(reply)

    @property
    def is_large(self) -> bool:
        return len(self._payloads) > _MANY_PIECES

    def _take(self, reply: Fetched) -> None:
        at = map(reply.payloads.__getitem__, reply.piece_at)
        self._payloads.update(zip(reply.piece_ids, at, strict=True))
        if reply.rest or self._rest:
            rest = dict.fromkeys([*reply.rest, *self._rest])
            self._rest = [piece_id for piece_id in rest if piece_id not in self._payloads]

    def fetch_rest(self, session: Session) -> Op[bool]:
        """Fetches the pieces that did not fit into the reply. Returns False if one is gone."""
        while self._rest:
            refs, self._rest = " ".join(self._rest[:_IDS_PER_CALL]), self._rest[_IDS_PER_CALL:]
            reply = yield from reading.values(session, self.thread, have=self._have, refs=refs)
            if reply.status == "freed":
                return False
            self._take(reply)
        return True

    def piece(self, piece_id: str) -> Piece:
        return self._known.get(piece_id) or assemble(piece_id, self._payloads, self._known)

    def record(self, found: Found) -> CheckpointRecord:
        with reporting_damage(self.thread):
            return CheckpointRecord.unpack(self._all_payloads[found["body"]])

    def writes(self, found: Found) -> list[Write]:
        with reporting_damage(self.thread):
            return merge_writes(self._all_payloads[position] for position in found["writes"])

    def stored(self, found: Found) -> bytes:
        """Joins a checkpoint's body and its writes as they came."""
        return b"".join([self._all_payloads[at] for at in (found["body"], *found["writes"])])

    def manifest(self, record: CheckpointRecord) -> Manifest:
        with reporting_damage(self.thread):
            return Manifest.of(record, self.piece)

    def load(self, values: Values, value: list[Any]) -> Any:
        with reporting_damage(self.thread):
            return values.load(Value.from_record(value, self.piece))

    def metadata(self, record: CheckpointRecord, values: Values) -> Any:
        metadata = values.serializer.load(record.metadata)
        for value in record.text_values():
            metadata.update(self.load(values, value))
        return metadata

    def learn(self, values: Values, value: Value) -> None:
        """Loads a value only so that its pieces are recognised when it is stored again."""
        with reporting_damage(self.thread):
            values.load(value, note=True)

    def to_tuple(
        self,
        found: Found,
        record: CheckpointRecord,
        manifest: Manifest,
        values: Values,
        *,
        note: bool = False,
    ) -> CheckpointTuple:
        serializer, thread_id = values.serializer, self.thread.id
        checkpoint: Any = {"id": record.id, **record.bookkeeping}
        if record.other_fields:
            checkpoint.update(serializer.load(record.other_fields))
        with reporting_damage(self.thread):
            checkpoint["channel_values"] = {
                name: values.load(value, note=note) for name, value in manifest.values.items()
            }
        return CheckpointTuple(
            config_of(thread_id, record.ns, record.id),
            checkpoint,
            self.metadata(record, values),
            config_of(thread_id, record.ns, record.parent_id) if record.parent_id else None,
            [(w.task_id, w.channel, self.load(values, w.value)) for w in self.writes(found)],
        )


def _fetch_whole(
    session: Session, thread: Thread, had: Mapping[str, Piece] | None, begin: Callable[[], Op[F]]
) -> Op[tuple[Page, F]]:
    """Runs a read and fetches all its pieces. Starts again if some are freed in between."""
    for _ in range(_ATTEMPTS):
        reply = yield from begin()
        if reply.status == "freed":
            break
        page = Page(thread, reply, had)
        if not reply.rest or (yield from page.fetch_rest(session)):
            return page, reply
    raise refusal("overtaken", thread.id)


def read_values(
    session: Session,
    thread: Thread,
    had: Mapping[str, Piece],
    *,
    refs: str = "",
    transcript: str | None = None,
) -> Op[tuple[Page, reading.FetchedValues]]:
    """Reads the pieces under `refs`, or a transcript, apart from those in `had`."""
    have = " ".join(had)
    begin = partial(reading.values, session, thread, have=have, refs=refs, transcript=transcript)
    return _fetch_whole(session, thread, had, begin)


def read_page(
    session: Session,
    thread: Thread,
    had: Mapping[str, Piece] | None = None,
    about: Mapping[str, Any] | None = None,
    **args: Unpack[reading.ReadArgs],
) -> Op[tuple[Page, reading.Read]]:
    """Reads checkpoints. `had` are pieces that need not be sent; without it, no values are."""
    args["have"] = None if had is None else " ".join(had)
    return _fetch_whole(session, thread, had, lambda: reading.read(session, thread, about, **args))


class AsOf(NamedTuple):
    """Names a checkpoint as a call left it, whose writes have the revisions `since` to `rev`."""

    key: str
    rev: int
    since: int = 0


def get_tuple(
    session: Session,
    serializer: Serializer,
    config: RunnableConfig,
    writer: Writer | None = None,
    as_of: AsOf | None = None,
) -> Op[CheckpointTuple | None]:
    return (yield from find_tuple(session, serializer, config, writer, as_of))[0]


def find_tuple(
    session: Session,
    serializer: Serializer,
    config: RunnableConfig,
    writer: Writer | None = None,
    as_of: AsOf | None = None,
) -> Op[tuple[CheckpointTuple, Found] | tuple[None, None]]:
    """Reads the checkpoint that `config` or `as_of` names, and says where it stands."""
    settings = configurable(config)
    thread = session.thread(settings.get("thread_id"))
    ns, checkpoint_id = namespace_of(settings), settings.get("checkpoint_id")
    if writer and writer.lease and writer.lease.loss:
        raise writer.lease.loss
    cached = writer.cached if writer else session.cache.get(thread.id, serializer.reader)
    args: reading.ReadArgs = {"ns": keys.namespace_key(ns), "limit": 1}
    if as_of:
        args = {"keys": [as_of.key], "as_of": as_of.rev, "since": as_of.since}
    elif checkpoint_id:
        args = {"keys": [keys.checkpoint_key(ns, str(checkpoint_id))]}
    args["refresh"] = session.options.retention.refresh_on_read
    args["will_write"] = bool(
        writer and writer.may_create and not (writer.has_read or checkpoint_id)
    )
    about = {"namespace": ns, "checkpoint_id": checkpoint_id}
    if writer and writer.first_read and not (ns or checkpoint_id):
        page, reply = Page(thread, *writer.first_read), writer.first_read[0]
    else:
        had = cached.held()
        if checkpoint_id:
            had |= upper_pieces(list(cached.latest.values()))
        page, reply = yield from read_page(session, thread, had, about, **args)
    if writer:
        writer.note_read(reply, ns)
    if not session.server_checked:
        yield from health.warn_once(session, thread.keys.data)
    if not page.found:
        if not (ns or checkpoint_id or as_of):
            cached.spares = {}  # The thread is gone.
        if writer and checkpoint_id:
            # LangGraph would start from empty state, and that would become the latest.
            raise refusal("pruned", thread.id)
        return None, None
    found = page.found[0]

    def load() -> CheckpointTuple:
        key, manifest = found["key"], page.manifest(record)
        values = Values(serializer, cached)
        saved = page.to_tuple(found, record, manifest, values, note=bool(writer))
        if writer:
            writer.note_manifest(key, manifest, record.ns, saved.checkpoint["channel_values"])
            if writer.progress:
                writer.progress.note_questions(saved, key)
            if not record.ns:
                cached.pending.clear()
        note_handed_out(session, key, record)
        cached.note_checkpoint(manifest.pieces(), is_root=not record.ns)
        return linked(saved, record.chains, is_walked=is_linked(checkpoint_id))

    with session.cache.filling(thread.id, serializer.reader, cached):
        record = page.record(found)
        is_long = page.is_large and not serializer.may_wait  # Waiting would hold up others.
        saved = (yield from one_thread_at_a_time(load)) if is_long else load()
        if writer and not ns:
            yield from _fetch_spares(writer, serializer, record.spares)
    return saved, found


def _fetch_spares(writer: Writer, serializer: Serializer, wanted: Sequence[str]) -> Op[None]:
    """Fetches the earlier inputs that a checkpoint names, so that this run's can share them."""
    cached = writer.cached
    if cached.spares.keys() == set(wanted):
        return
    had = cached.held() | likely_to_stay(list(cached.spares.values()))
    cached.spares = {}
    if wanted:
        try:
            page, _ = yield from read_values(
                writer.session, writer.thread, had, refs=" ".join(wanted)
            )
        except ConflictError:
            return  # Pruning has freed one.
        parts = Values(serializer, cached).parts
        with reporting_damage(writer.thread):
            # One under an earlier key cannot be shared, and that key may be gone.
            roots = list(filter(parts.is_current, map(page.piece, wanted)))
            for root in roots:
                parts.learn(root)
        cached.spares = {root.id: root for root in roots}


def note_handed_out(session: Session, key: str, record: CheckpointRecord) -> None:
    """Remembers a checkpoint whose reader must not get an empty delta history if it is pruned."""
    if any(record.chains.values()):
        session.handed_out.append(key)
