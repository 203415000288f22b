"""Finding the run that a call belongs to, since LangGraph gives a saver no handle for it.

The read that starts a run or an update receives LangGraph's own copy of the config, and the
configs of the writes are derived from that copy. So the handle is put there. The few writes and
subgraphs that do not inherit it find it by the other routes below.
tests/concurrency/test_version_check.py pins all of this.
"""

import contextvars
import weakref
from collections.abc import Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig

from redis_saver._ops.state import Run, Turn
from redis_saver._ops.store import Store
from redis_saver._storage.keys import Thread
from redis_saver._storage.memory import Memory
from redis_saver.errors import RedisSaverError

# LangGraph keeps keys with this prefix out of metadata and streams.
RUN = "__pregel_redis_saver_run"
TURN = "__pregel_redis_saver_turn"
AS_OF = "__pregel_redis_saver_as_of"
RUNTIME = "__pregel_runtime"
TASK_ID = "__pregel_task_id"
CHECKPOINTER = "__pregel_checkpointer"
PER_CALL_OPTIONS = ("on_busy", "expected_version", "idempotency_key")

# A run shares its RunControl with its subgraphs, also with those that miss the config key.
_by_control: "weakref.WeakValueDictionary[tuple[int, int, str], Run]"
_by_control = weakref.WeakValueDictionary()
# An update writes `__copy__` with a bare config. The handle dies when the update's step returns.
_current_update: contextvars.ContextVar["weakref.ref[Run] | None"] = contextvars.ContextVar(
    "redis_saver_update", default=None
)


class _ContinuedId(str):
    """A thread id that takes an update's writer to its next step.

    LangGraph starts that step from the config that `put` returned, but applies `str` to the id
    that a caller passes, so a new update is never taken for the next step of an old one.
    """

    continues: tuple[str, dict[str, Any], int, "weakref.ref[Turn] | None"]

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def configurable(config: RunnableConfig | None) -> dict[str, Any]:
    if config is not None and not isinstance(config, Mapping):
        raise TypeError(f"config must be a dict, not {type(config).__name__}")
    return (config or {}).get("configurable") or {}


def live_turn(settings: Mapping[str, Any], store: Store, thread: Thread) -> Turn | None:
    turn: Turn | None = settings.get(TURN)
    return turn if turn and not turn.ended and turn.lease.covers(store, thread) else None


def _is_langgraphs_copy(config: RunnableConfig) -> bool:
    return all(key in config for key in ("recursion_limit", "metadata", "tags", "callbacks"))


def _control_key(settings: Mapping[str, Any], store: Store, thread: Thread) -> tuple[int, int, str]:
    return id(getattr(settings[RUNTIME], "control", None)), id(store), thread.id


def existing_run(settings: Mapping[str, Any], store: Store, thread: Thread) -> Run | None:
    run: Run | None = settings.get(RUN)
    if run and run.store is store and run.thread.id == thread.id:
        return run
    if RUNTIME in settings:
        return _by_control.get(_control_key(settings, store, thread))
    update = _current_update.get()
    run = update() if update else None
    is_this_update = run and run.store is store and run.thread.id == thread.id
    return run if run and is_this_update and not run.failure else None


def run_of_read(config: RunnableConfig, store: Store, thread: Thread, memory: Memory) -> Run | None:
    """The run that this read starts or continues. `None` for a read that is only a read."""
    if not _is_langgraphs_copy(config):
        return None
    settings = config["configurable"]
    runtime, is_nested = settings.get(RUNTIME), TASK_ID in settings
    run = existing_run(settings, store, thread) if runtime else None
    if run and is_nested:
        return run
    if run is None or run.runtime is not runtime:
        if runtime and not is_nested:
            refuse_per_call_options(settings)
        run = Run(store, thread, memory)
        run.runtime = runtime
        _join_turn(run, live_turn(settings, store, thread))
        if runtime:
            _by_control[_control_key(settings, store, thread)] = run
        else:
            _begin_update(run, settings["thread_id"])
    settings[RUN] = run
    return run


def _join_turn(run: Run, turn: Turn | None) -> None:
    if turn:
        run.turn, run.lease = turn, turn.lease


def _begin_update(run: Run, thread_id: object) -> None:
    _current_update.set(weakref.ref(run))
    if isinstance(thread_id, _ContinuedId):
        run.writer, run.base, run.highest_revision, turn = thread_id.continues
        _join_turn(run, turn() if turn else None)


def refuse_per_call_options(settings: Mapping[str, Any]) -> None:
    for option in PER_CALL_OPTIONS:
        if settings.get(option) is not None:
            raise ValueError(
                f"{option} has no effect unless the root graph is exclusive. "
                "Use graph = exclusive(builder.compile(checkpointer=saver))."
            )


def run_of_write(config: RunnableConfig, store: Store, thread: Thread, reader: object) -> Run:
    settings = configurable(config)
    run = existing_run(settings, store, thread)
    if run is not None:
        if run.runtime is None:
            refuse_per_call_options(settings)
        return run
    if RUNTIME in settings:
        raise RedisSaverError(
            "a graph run wrote without the handle that its first read was given, so its writes "
            "cannot be checked for conflicts. A wrapper around the saver must hand get_tuple the "
            "config object that it received, not a copy. Otherwise, upgrade redis-saver.",
            thread.id,
        )
    run = Run(store, thread, store.cache.get(thread.id, reader))
    _join_turn(run, live_turn(settings, store, thread))
    return run


def returned_thread_id(run: Run) -> str:
    if run.runtime or not run.base:
        return run.thread.id
    thread_id = _ContinuedId(run.thread.id)
    turn = weakref.ref(run.turn) if run.turn else None
    thread_id.continues = (run.writer, run.base, run.highest_revision, turn)
    return thread_id
