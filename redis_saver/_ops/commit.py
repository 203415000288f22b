"""Sending a run's write with what the lock check and the version check need."""

from collections.abc import Mapping, Sequence
from typing import Any

from redis_saver._graph.beta import TranscriptConflictError
from redis_saver._io.requests import Op, T
from redis_saver._ops import retention
from redis_saver._ops.leases import mark_lost
from redis_saver._ops.refusals import refusal
from redis_saver._ops.state import Run
from redis_saver._ops.store import Reply
from redis_saver._storage.nodes import Node, walk
from redis_saver._telemetry import logger
from redis_saver.errors import LimitExceededError, RedisSaverError

_REFUSED = frozenset({"stopped", "busy", "conflict", "gone"})
_RESENDS = 4


def guarded(run: Run, write: Op[T]) -> Op[T]:
    """Once one write of a run has failed, a later one would be stored on top of a gap."""
    if run.failure:
        raise run.failure
    try:
        return (yield from write)
    except TranscriptConflictError:
        # LangGraph answers this by putting the checkpoint again, on a fork.
        raise
    except Exception as error:
        if run.failure is None and run.runtime:
            # LangGraph drops the error if the run's stream is closed early.
            shown = error if isinstance(error, RedisSaverError) else type(error).__name__
            logger.warning("A write of a run on thread %r failed: %s", run.thread.id, shown)
        run.failure = run.failure or error
        raise


def name_channel(error: Exception, channel: str) -> None:
    where = f"while serialising channel {channel!r}"
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} ({where})",)
    else:
        error.add_note(where)


def check_size(run: Run, what: str, size: int) -> None:
    limit = run.store.options.max_value_size
    if size > limit:
        raise LimitExceededError(
            f"{what} takes {size} bytes, more than max_value_size ({limit}). Keep large data "
            "outside the state, or raise the limit.",
            run.thread.id,
        )


def send(
    run: Run,
    script: str,
    request: dict[str, Any],
    body: bytes,
    roots: Sequence[Node],
    about: Mapping[str, Any],
) -> Op[str]:
    """Returns "ok" or "stale". Raises if the write is refused."""
    store, options, turn = run.store, run.store.options, run.turn
    request.update(run.base, writer=run.writer, ttl=options.ttl_ms, keep_last=options.keep_last)
    if run.lease:
        request["token"] = run.lease.token
    if turn:
        request["turn"] = turn.id
        request["request"] = turn.request and turn.request._asdict()
    for _ in range(_RESENDS):
        # A node goes with every write that needs it until one of them is acknowledged.
        nodes = list(walk(roots, unstored_only=True))
        request.update(nodes=[node.id for node in nodes], acked=run.highest_revision)
        payloads = [body, *[node.payload for node in nodes]]
        reply = yield from store.call(
            script, run.thread, request, payloads, lane=store.write_lane, about=about
        )
        if reply.status != "missing":
            break
        freed = [node for node in walk(roots) if node.id in reply["ids"]]
        if not freed or not all(node.payload for node in freed):
            raise refusal("pruned", run.thread.id)
        for node in walk(freed):
            node.stored = not node.payload
    status = reply.status
    if status == "ok":
        _acknowledge(run, reply, nodes)
        if reply.get("untidy"):
            yield from retention.tidy(store, run.thread, [request["ns"]])
    elif status in _REFUSED and script == "put_writes" and request["key"] in run.continued:
        # The run's next checkpoint holds these writes' effect, and its own put decides the turn.
        return "ok"
    elif status == "stopped" and run.lease:
        raise mark_lost(run.lease, reply["reason"])
    elif status != "stale":
        raise refusal("pruned" if status == "missing" else status, run.thread.id)
    return status


def _acknowledge(run: Run, reply: Reply, nodes: Sequence[Node]) -> None:
    for node in nodes:
        node.stored = True
    revision = reply.get("rev", 0)
    # Two writes with one revision were stored by two servers, and the first is gone.
    if revision in run.acknowledged and not reply.get("replayed"):
        raise refusal("vanished", run.thread.id)
    run.acknowledged.add(revision)
    run.highest_revision = max(run.highest_revision, revision)
    if run.turn:
        run.turn.highest_revision = run.highest_revision
