"""Finding the writer of a call that comes from a graph without `exclusive`.

LangGraph gives a saver no handle for a run or an update, so this leans on its habits.
tests/concurrency/test_version_check.py pins each of them:

- The first read gets LangGraph's own copy of the config, and the writes' configs derive from it.
- A wrapper that copies configs still passes on the run's `stream_writer`, which is made for that
  run and dies with it, and its `control`, which its subgraphs share.
- An update's read and its write come from one context. Each later step of a bulk update names
  the very id that the last `put` returned.
"""

import contextvars
import time
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig

from redis_saver._format.cache import ThreadCache
from redis_saver._format.keys import Thread
from redis_saver._io.effects import Op, Pause
from redis_saver._langgraph import configs
from redis_saver._langgraph.private import RUNTIME, TASK_ID
from redis_saver._options import refuse_per_call_options
from redis_saver._scripts.session import Session
from redis_saver._threads.writer import Writer
from redis_saver._turns import rivals
from redis_saver.errors import RedisSaverError

WRITER, _STEP = configs.HIDDEN + "writer", configs.HIDDEN + "step"
# An event loop gets to a write within a few passes. A thread may take a while to be scheduled.
_QUIET_LOOKS, _QUIET_LOOKS_AT_THREADS, _LONGEST_SETTLING = 12, 250, 2.0

_Place = tuple[int, str]
"""A session's identity and a thread's id."""


@dataclass
class _Run:
    writer: Writer
    runtime_id: int
    is_blocking: bool


class _Step:
    """Marks one step of an update. It is kept in LangGraph's config, and dies with that."""

    update: "_Update"

    def __del__(self) -> None:
        update = self.update
        if update.stored_id and not update.has_returned and (writer := update.writer()):
            writer.let_go()


@dataclass(eq=False)
class _Update:
    writer: "weakref.ref[Writer]"
    """Its session keeps the writer, so that a caller's context does not keep the saver."""
    step: "weakref.ref[_Step]"
    stored_id: str | None = None
    has_returned: bool = False


_by_control: "weakref.WeakValueDictionary[tuple[int, _Place], _Run]" = weakref.WeakValueDictionary()
_latest: "weakref.WeakValueDictionary[_Place, _Run]" = weakref.WeakValueDictionary()
_update: contextvars.ContextVar[_Update | None] = contextvars.ContextVar(
    "redis_saver_update", default=None
)


def _runs_of(runtime: Any) -> dict[_Place, _Run]:
    # Not in a weak dictionary, whose key a failed writer's traceback would keep alive for good.
    attributes: dict[str, dict[_Place, _Run]] = getattr(runtime.stream_writer, "__dict__", {})
    return attributes.setdefault(WRITER, {})


def _is_for(writer: Writer | None, session: Session, thread: Thread) -> bool:
    return writer is not None and writer.session is session and writer.thread.id == thread.id


def known_writer(settings: Mapping[str, Any], session: Session, thread: Thread) -> Writer | None:
    """Find the writer of the run or update that a config belongs to."""
    writer: Writer | None = settings.get(WRITER)
    if _is_for(writer, session, thread):
        return writer
    run = _run_of(settings, (id(session), thread.id))
    return run.writer if run else None


def _run_of(settings: Mapping[str, Any], place: _Place) -> _Run | None:
    runtime = settings.get(RUNTIME)
    return _runs_of(runtime).get(place) if runtime else None


def _parent_run(settings: Mapping[str, Any], place: _Place) -> _Run | None:
    """Find the run of a subgraph. Its control comes last, since several runs may share that."""
    run = _run_of(configs.calling_node(), place)
    return run or _by_control.get((id(settings[RUNTIME].control), place))


def join_run(settings: dict[str, Any], session: Session, thread: Thread) -> Writer | None:
    """Give a subgraph the writer of the run that it is part of, if there is one."""
    place, writer = (id(session), thread.id), known_writer(settings, session, thread)
    if writer is None and TASK_ID in settings and (run := _parent_run(settings, place)):
        _runs_of(settings[RUNTIME])[place] = run
        writer = settings[WRITER] = run.writer
    return writer


def writer_of_read(
    config: RunnableConfig, session: Session, thread: Thread, cached: ThreadCache, *, blocking: bool
) -> Op[Writer | None]:
    """Return the writer that a read starts or continues, or `None` if it is only a read."""
    settings = config["configurable"]
    runtime, place = settings.get(RUNTIME), (id(session), thread.id)
    if runtime is None and configs.is_langgraphs_copy(config):
        if _update_continued_by(settings, session, thread) is None:
            yield from _let_settle(_latest.get(place), blocking=blocking)
        return _begin_step(settings, session, thread, cached)
    note_other_call()
    if runtime is None:
        return None
    if TASK_ID in settings:
        if writer := join_run(settings, session, thread):
            return writer
        run = None
    else:
        refuse_per_call_options(settings)
        # A run that names a checkpoint reads twice.
        run = _run_of(settings, place)
        run = run if run and run.runtime_id == id(runtime) else None
    if run is None:
        yield from _let_settle(_latest.get(place), blocking=blocking)
        run = _Run(_new_writer(session, thread, cached, is_run=True), id(runtime), blocking)
        _latest[place] = _by_control[id(runtime.control), place] = run
    _runs_of(runtime)[place] = run
    settings[WRITER] = run.writer
    return run.writer


def _new_writer(session: Session, thread: Thread, cached: ThreadCache, *, is_run: bool) -> Writer:
    writer = Writer(session, thread, cached, is_run=is_run)
    turn = rivals.enclosing_turn(session, thread)
    calling = rivals.calling_turn()
    writer.outer = calling.writer if calling else configs.calling_node().get(WRITER)
    if outer := turn.writer if turn else known_writer(configs.calling_node(), session, thread):
        outer.causes = writer.causes = {"busy": "inside", "conflict": "own_node"}
    return writer


def _let_settle(earlier: _Run | None, *, blocking: bool) -> Op[None]:
    """Give this process's last run on a thread a moment to store what it has shown.

    LangGraph streams a question before it stores it, and a stream that is left writes on its way
    out. Neither tells the saver that more is to come.
    """
    if earlier is None or earlier.is_blocking != blocking or configs.calling_node():
        return
    writer, quiet, deadline = earlier.writer, 0, time.monotonic() + _LONGEST_SETTLING
    looks = _QUIET_LOOKS_AT_THREADS if blocking else _QUIET_LOOKS
    while quiet < looks and time.monotonic() < deadline:
        if writer.is_at_end or writer.failure or writer.has_exited:
            return
        quiet = 0 if writer.in_flight else quiet + 1
        if quiet and writer.asked:
            looks = _QUIET_LOOKS
        yield Pause(0.001 if blocking or not (quiet and writer.asked) else 0)


def _update_continued_by(
    settings: Mapping[str, Any], session: Session, thread: Thread
) -> _Update | None:
    last = _update.get()
    if (
        last
        and last.stored_id
        and not last.has_returned
        and _is_for(last.writer(), session, thread)
    ):
        return last if settings.get("checkpoint_id") is last.stored_id else None
    return None


def _begin_step(
    settings: dict[str, Any], session: Session, thread: Thread, cached: ThreadCache
) -> Writer:
    last = _update_continued_by(settings, session, thread)
    note_other_call()
    writer = (last and last.writer()) or _new_writer(session, thread, cached, is_run=False)
    if last:
        last.has_returned, writer.cached = True, cached
    settings[WRITER], settings[_STEP] = writer, (step := _Step())
    step.update = _Update(weakref.ref(writer), weakref.ref(step))
    session.updates[step.update] = writer
    _update.set(step.update)
    return writer


def updating_writer(session: Session, thread: Thread) -> Writer | None:
    """Find the writer of the update that the caller is in, whose later reads have a bare config."""
    last = _update.get()
    writer = last.writer() if last and last.step() and not last.has_returned else None
    return writer if _is_for(writer, session, thread) else None


def note_other_call() -> None:
    """Take note that the caller's last update has returned: it is doing something else."""
    if (last := _update.get()) and last.step() is None:
        last.has_returned = True


def writer_of_write(
    config: RunnableConfig,
    session: Session,
    thread: Thread,
    reader: object,
    checkpoint_id: str | None = None,
) -> Writer:
    """Return the writer of a write. `checkpoint_id` is that of a checkpoint to be stored."""
    settings = configs.configurable(config)
    writer = known_writer(settings, session, thread)
    if configs.is_of_a_run(settings):
        if writer is None:
            raise RedisSaverError(
                "a graph run wrote without the handle that its first read was given, so its "
                "writes cannot be checked for conflicts. A wrapper around the saver must pass on "
                "all of `configurable`, also to get_tuple. Otherwise, upgrade redis-saver.",
                thread.id,
            )
        return writer
    last = _update.get()
    if last and not last.has_returned and _is_for(last.writer(), session, thread):
        # Some of an update's writes come with a bare config.
        is_of_step = last.stored_id is None or last.step() is not None
        if writer is last.writer() or (writer is None and is_of_step):
            writer, last.stored_id = last.writer(), checkpoint_id or last.stored_id
    if writer is None:
        return Writer(session, thread, session.cache.get(thread.id, reader))
    refuse_per_call_options(settings)
    return writer
