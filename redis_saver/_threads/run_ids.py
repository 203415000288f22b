"""Deleting the checkpoints of LangGraph's runs, by their `run_id`."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from itertools import dropwhile, groupby

from redis_saver._format.keys import BUCKETS, Thread, run_tag, unescape
from redis_saver._format.serializer import Serializer
from redis_saver._io.effects import Op
from redis_saver._langgraph.steps import is_shared_namespace
from redis_saver._locks.blocks import held_token
from redis_saver._scripts import archive, index, writing
from redis_saver._scripts.refusals import refusal
from redis_saver._scripts.session import Session
from redis_saver._telemetry import Audit
from redis_saver._threads import listing, retention
from redis_saver.errors import CorruptThreadError

_KEYS_PER_CALL = 256


def delete_for_runs(
    session: Session, serializer: Serializer, run_ids: Iterable[object]
) -> Op[None]:
    """Delete the checkpoints of some runs, in the threads that the index names for them."""
    tags = {run_tag(str(run_id)): run_id for run_id in retention.id_list("run_ids", run_ids)}
    found = yield from index.of_runs(
        session, range(BUCKETS if tags else 0), run_tags=" ".join(tags)
    )
    unlisted = {name for bucket in found for name in bucket.unlisted}
    damage: CorruptThreadError | None = None
    named = {name for bucket in found for name in bucket.names}
    for name in unlisted | named:
        try:
            thread = session.thread(unescape(name))
            if name not in named and (yield from archive.stub(session, thread)).has_listed_runs:
                continue
            with ExitStack() as audits:
                deleting = _delete_runs(
                    session, serializer, thread, tags, audits, is_listed=name not in unlisted
                )
                yield from session.visiting(thread, deleting)
        except CorruptThreadError as error:
            damage = damage or error
    if damage:
        raise damage
    new = [number for number, bucket in enumerate(found) if bucket.is_new]
    yield from index.of_runs(session, new, run_tags="", all_listed=True)


def list_runs(session: Session, serializer: Serializer, thread: Thread) -> Op[bool]:
    """Index the runs of an imported or an earlier release's thread, if they can be read."""
    tag_at = {}
    for found, record in (yield from listing.all_found(session, thread)):
        try:
            metadata = serializer.load(record.metadata)
        except Exception:
            # A sweeper needs neither the key nor the application's serde.
            return False
        tag_at[found["rev"]] = _tag_in(metadata)
    yield from writing.list_run_ids(session, thread, _floors(tag_at))
    return True


def _floors(tag_at: Mapping[int, str | None]) -> list[tuple[str | None, int]]:
    """Find where each run begins, and where a call without a run id ends one."""
    revisions = dropwhile(lambda rev: tag_at[rev] is None, sorted(tag_at))
    return [(tag, min(revs) - 1) for tag, revs in groupby(revisions, tag_at.get)]


def _tag_in(metadata: Mapping[str, object]) -> str | None:
    return None if (run_id := metadata.get("run_id")) is None else run_tag(str(run_id))


def _delete_runs(
    session: Session,
    serializer: Serializer,
    thread: Thread,
    tags: Mapping[str, object],
    audits: ExitStack,
    *,
    is_listed: bool,
) -> Op[None]:
    doomed, tag_at, heads = [], {}, {}
    oldest_after_gap = None
    for found, record in (yield from listing.all_found(session, thread)):
        metadata = serializer.load(record.metadata)
        tag = tag_at[found["rev"]] = _tag_in(metadata)
        if tag in tags:
            doomed.append(found["key"])
        elif record.ns not in heads:
            heads[record.ns] = found["key"], record.id, metadata.get("parents", {}).get("")
        if not record.ns:
            oldest_after_gap = found["key"] if record.parent_id else None
    found_tags = set(tag_at.values())
    # A listed run that left no checkpoint may have left an answer.
    for run_id in [tags[tag] for tag in tags if tag in found_tags] or [None] * is_listed:
        audits.enter_context(Audit("rollback", thread.id, run_id))
    if not is_listed:
        yield from writing.list_run_ids(session, thread, _floors(tag_at))
    root_id = heads[""][1] if "" in heads else None
    live = [
        key
        for ns, (key, _, root) in heads.items()
        if not ns or root == root_id or is_shared_namespace(ns)
    ]
    # The newest go first, so that a crash leaves a history without a gap.
    for start in range(0, max(len(doomed), 1), _KEYS_PER_CALL):
        keys, rest = doomed[start : start + _KEYS_PER_CALL], doomed[start + _KEYS_PER_CALL :]
        reply = yield from writing.delete_runs(
            session,
            thread,
            run_tags=" ".join(tags),
            keys=keys,
            heads=None if rest else live,
            after_gap=None if "" in heads else oldest_after_gap,
            token=held_token(session, thread),
        )
        if reply.status != "ok":
            raise refusal(reply.status, thread.id)
    if reply.more:
        yield from retention.tidy(session, thread, ())
