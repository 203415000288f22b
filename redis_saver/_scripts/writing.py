"""Calling the scripts in lua/thread that write. Durations are milliseconds."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Required, TypedDict, Unpack

from redis_saver._format.keys import Thread, archive_keys, random_id
from redis_saver._io.effects import Op
from redis_saver._langgraph.resuming import ProgressArgs
from redis_saver._scripts.calls import Reply, ScriptCall
from redis_saver._scripts.lock import GRACE_MS, Deletes, Keyed
from redis_saver._scripts.session import Session

# ElastiCache Serverless refuses a command with more than 3,999 arguments.
MOST_PAYLOADS = 1024

Pieces = Mapping[str, bytes]
"""The payloads of the pieces that Redis may lack, by id."""


class Checks(TypedDict, total=False):
    """Says who writes, for the lock check and the version check."""

    writer: Required[str]
    acked: Required[int]
    """The highest revision that the writer was told of."""
    base: str
    """The version that the writer read. Absent for an unconditional write."""
    read_at: int
    """When that was, and the deletes before it. Needed only until a write is acknowledged."""
    deletes: Deletes | None
    is_update: bool
    run_tag: str
    token: str
    turn: str
    keyed: Keyed | None


class TaskWrites(TypedDict):
    """Describes one batch of a task's writes."""

    key: str
    task: str
    op: str
    """The id of its call, by which a replay is known."""
    slots: list[int]
    """The writes' indexes. From 0 the first value counts, and below 0 the last."""
    refs: str
    finishes: bool
    superseded: bool
    """The writer has sent a child of this checkpoint."""


class Write(NamedTuple):
    """Holds what `put` and `put_writes` both take."""

    session: Session
    thread: Thread
    bodies: list[bytes]
    """That of the call's own record, and then one for each of `carried`."""
    about: Mapping[str, Any]
    carried: list[TaskWrites]
    """Other calls' writes that share the commit."""


class Written(Reply):
    """Answers a commit: ok, stale (a transcript moved), missing, shorter_ttl or a refusal."""

    rev: int = 0
    replayed: bool = False
    untidy: bool = False
    wakes: Literal["now", "later"] | None = None
    """When to look at parked background runs, which a write without the lock may have freed."""
    affects_runs: bool = False
    """Until `set_ttl` is called, ended runs may outlast the thread, and parked ones stay so."""
    kept_ttl: int | None = None
    """The thread's TTL, if this saver has none."""
    reason: str = ""
    ids: Sequence[str] = ()


class TranscriptAppend(TypedDict):
    name: str
    was: str | None
    tip: str | None
    last: int
    fork_id: str | None
    fork_seq: int | None


class PutArgs(TypedDict, total=False):
    key: Required[str]
    ns: Required[str]
    parent: Required[str | None]
    refs: Required[str]
    owner: str | None
    """The checkpoint whose task ran this subgraph."""
    updates: str
    """For the copy of an update: the nearest ancestor that its source has kept."""
    resumes: str
    """For an update: where the nodes that are due would keep a subgraph's state."""
    unfinished: bool
    pauses: bool
    restarts: bool
    """It brings new input, or forks, rather than going on with what its parent left."""
    begins_turn: bool
    links: str | None
    """The delta chains that it keeps, and in `needs` the channels rebuilt from its parent."""
    needs: list[str] | None
    shares_chain: bool
    transcripts: list[TranscriptAppend] | None
    tips: str | None
    progress: ProgressArgs | None


def put(args: PutArgs, write: Write, checks: Checks, pieces: Pieces) -> Op[Written]:
    return _write("put", args, write, checks, pieces)


class PutWritesArgs(TaskWrites):
    ns: str
    asks: list[str] | None
    """The ids of the questions that the task asks, and in `answers` those that the turn answers."""
    answers: list[str] | None
    asked_at: dict[str, int] | None
    """The revisions at which a subgraph has stored those questions before."""
    under: str | None
    """For the questions of a turn's subgraph: the root checkpoint whose step runs it."""
    progress: ProgressArgs | None


def put_writes(args: PutWritesArgs, write: Write, checks: Checks, pieces: Pieces) -> Op[Written]:
    return _write("put_writes", args, write, checks, pieces)


def _write(
    script: str, own: Mapping[str, Any], write: Write, checks: Checks, pieces: Pieces
) -> Op[Written]:
    session, thread, bodies, about, carried = write
    joined, sizes = _within_cap(list(pieces.values()))
    args = {
        **own,
        **checks,
        **session.retention_args(),
        "pieces": list(pieces),
        "sizes": sizes,
        "carried": carried or None,
    }
    payloads = bodies + joined
    call = ScriptCall(script, thread.keys, args, payloads, thread, session.write_lane, True, about)
    return session.call(call, Written)


def discard(session: Session, thread: Thread, token: str, keys: list[str]) -> Op[Reply]:
    return session.change("discard", thread, {"token": token, "keys": keys}, Reply)


def withdraw(session: Session, thread: Thread, *, writer: str, key: str, tag: str) -> Op[Reply]:
    return session.change("withdraw", thread, {"writer": writer, "key": key, "tag": tag}, Reply)


def _within_cap(pieces: list[bytes]) -> tuple[list[bytes], list[int] | None]:
    """Join neighbours if there are too many, and then return the sizes that part them again."""
    if len(pieces) <= MOST_PAYLOADS:
        return pieces, None
    step = -(-len(pieces) // MOST_PAYLOADS)
    joined = [b"".join(pieces[start : start + step]) for start in range(0, len(pieces), step)]
    return joined, [len(piece) for piece in pieces]


class PruneArgs(TypedDict, total=False):
    """Says what to prune. Without any, the script only frees what earlier ones left."""

    keep: int | None
    """Keep so many in `ns`, or in each namespace from `start` on."""
    ns: str | None
    start: str | None
    state_before: str
    """With `start`, also keep this root checkpoint and all since. If it is gone, keep all."""
    turns: int
    """How many turns that is, which says how many other branches stay."""
    search: object
    """How far the last script got in its search for the branches that do not."""
    subgraphs: bool
    """Also remove the subgraph checkpoints of removed checkpoints."""


class Pruned(Reply):
    """Answers `prune` and `delete_runs`: ok, busy or no_earlier_turn."""

    more: bool = False
    start: str | None = None
    search: object = None


def prune(session: Session, thread: Thread, **args: Unpack[PruneArgs]) -> Op[Pruned]:
    return session.change("prune", thread, dict(args), Pruned)


def delete_runs(
    session: Session,
    thread: Thread,
    *,
    run_tags: str,
    keys: list[str],
    heads: list[str] | None,
    after_gap: str | None,
    token: str | None,
) -> Op[Pruned]:
    args = {"run_tags": run_tags, "keys": keys, "heads": heads, "after_gap": after_gap}
    args |= {"token": token, "op": random_id()}
    return session.change("delete_runs", thread, args, Pruned, with_runs=True, with_archive=True)


def list_run_ids(
    session: Session, thread: Thread, runs: Sequence[tuple[str | None, int]]
) -> Op[Reply]:
    """List a thread under the tags of its runs, each with the revision before it."""
    return session.change("list_run_ids", thread, {"runs": runs}, Reply)


class Deleted(Reply):
    existed: bool = False
    copies: Sequence[str] = ()
    """The scratch keys that the caller must still discard."""


def delete(
    session: Session, thread: Thread, *, token: str | None, has_archive: bool
) -> Op[Deleted]:
    args = {"op": random_id(), "token": token, "has_archive": has_archive, "grace": GRACE_MS}
    return session.change("delete", thread, args, Deleted, with_runs=True, with_archive=True)


class Cancelled(Reply):
    stopped: bool


def cancel(session: Session, thread: Thread, *, rollback: bool) -> Op[Cancelled]:
    # `op` keeps a replay from stopping the next turn.
    args = {
        "op": random_id(),
        "rollback": bool(rollback),
        "grace": GRACE_MS,
    }
    return session.change("cancel", thread, args, Cancelled, with_runs=True)


def set_ttl(
    session: Session,
    thread: Thread,
    *,
    own_ttl: int | None = None,
    pin: Literal["on", "off"] | None = None,
    takes_ttl: bool = False,
) -> Op[Reply]:
    """Set a thread's own ttl, which 0 takes away, its pin, or the saver's ttl. Its runs follow."""
    args = {"own_ttl": own_ttl, "pin": pin, "takes_ttl": takes_ttl}
    return session.change("set_ttl", thread, args, Reply, with_runs=True, with_archive=True)


class RestoreArgs(TypedDict, total=False):
    """Names a step of a restore: one of `begin`, `page`, `commit` and `discard`."""

    begin: bool
    page: int
    """The number of this page, from 1. Its `members` and fields are kept for `keep_for`."""
    members: Sequence[str]
    keep_for: int
    commit: int
    """Make these many pages the thread, at the version of `op`."""
    op: str
    token: str | None
    overwrite: bool
    skips_existing: bool
    version: str | None
    """Replace only a thread that is at this version."""
    as_new: bool
    """Leave the source's age, retention and keyed calls behind."""
    is_copy: bool
    """The source is another thread, whose TTL counts if the saver has none."""
    object: str | None
    """Bring the thread back, if its stub still names this object."""
    discard: bool


def restore(
    session: Session,
    thread: Thread,
    scratch: str,
    fields: Sequence[bytes] = (),
    patience: float | None = None,
    **args: Unpack[RestoreArgs],
) -> Op[Written]:
    """Take one step of a restore: ok, more (commit again), incomplete, invalid or a refusal."""
    of_archive = archive_keys(session.options.prefix, thread.bucket)
    keys = (*thread.keys, *thread.scratch_keys(scratch), *of_archive)
    all_args = {**args, **session.retention_args(), "scratch": scratch}
    call = ScriptCall("restore", keys, all_args, fields, thread, session.write_lane, writes=True)
    return session.call(call._replace(patience=patience), Written)


def set_metadata(
    session: Session,
    thread: Thread,
    stored: tuple[str, bytes],
    *,
    op: str,
    replaces: str,
    created: float,
) -> Op[Reply]:
    """Store metadata: ok, unknown, or moved if the last write was not `replaces`."""
    args = {"op": op, "replaces": replaces, "created": created, "tag": stored[0]}
    lane = session.write_lane
    call = ScriptCall("set_metadata", thread.keys, args, stored[1:], thread, lane, writes=True)
    return session.call(call, Reply)
