"""Reaching the loop that runs a graph, for what LangGraph tells a saver too late or never.

Only this file looks at the call stack. Only it, settling.py and tool_nodes.py change a loop.
"""

import sys
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from functools import partial
from types import FrameType, MethodType, SimpleNamespace
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.channels import NamedBarrierValue, NamedBarrierValueAfterFinish, Topic
from langgraph.checkpoint.serde.types import RESUME
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.pregel import Pregel
from langgraph.types import Command

from redis_saver._langgraph.private import RESUMING, PregelLoop, SyncPregelLoop

_JOINS = (NamedBarrierValue, NamedBarrierValueAfterFinish)
_READING_METHODS = frozenset({"__enter__", "__aenter__", "bulk_update_state", "abulk_update_state"})
# LangGraph takes this for `True`, and puts a plain `True` in its place when it retries a task.
_AS_REPEAT = "repeat"
_OWN_METHOD = "_checkpointer_put_after_previous"


def calling_reader() -> PregelLoop | Pregel[Any, Any, Any, Any] | None:
    """Find the loop of a run, or the graph of an update, that is reading through the caller."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_name in _READING_METHODS:
            reader = frame.f_locals.get("self")
            if isinstance(reader, PregelLoop | Pregel):
                return reader
        frame = frame.f_back
    return None


def specs_of(reader: PregelLoop | Pregel[Any, Any, Any, Any]) -> Mapping[str, Any]:
    return reader.specs if isinstance(reader, PregelLoop) else reader.channels


def has_input(loop: PregelLoop) -> bool:
    return loop.input is not None and not isinstance(loop.input, Command)


def wrap(loop: PregelLoop, method: str, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper` called in a method's place, with that method as its first argument."""
    inner = vars(loop).get(method) or partial(getattr(type(loop), method), weakref.proxy(loop))
    setattr(loop, method, partial(wrapper, inner))


def watch_steps(loop: PregelLoop, ns: str, pausing: set[tuple[str, int]]) -> None:
    """Note where a loop pauses, and keep it from changing what it has handed to the saver.

    `pausing` gets the namespace and number of a step that `interrupt_after` ends on, of which
    LangGraph's own callback tells too late. Topics and joins are copied, since later writes change
    the very values that a checkpoint may still be waiting to store.
    """
    nodes, weak = loop.interrupt_after or (), weakref.proxy(loop)
    changing = [name for name, spec in loop.specs.items() if _changes_in_place(spec)]

    def end_step(after_tick: Callable[[], None]) -> None:
        if nodes == "*" or any(task.name in nodes for task in weak.tasks.values()):
            pausing.add((ns, weak.step))
        after_tick()

    def put_and_copy(put: Callable[[Any], None], metadata: Any) -> None:
        put(metadata)
        weak.channels.update({name: weak.channels[name].copy() for name in changing})

    if nodes:
        wrap(loop, "after_tick", end_step)
    if changing:
        wrap(loop, "_put_checkpoint", put_and_copy)


def _changes_in_place(spec: Any) -> bool:
    return type(spec) in _JOINS or (type(spec) is Topic and spec.accumulate)


def raise_at_exit(loop: PregelLoop, failure: Callable[[], Exception | None]) -> None:
    """Keep a loop from ending well after a failure. This looks once all its tasks have ended."""

    def check(raised: type[BaseException] | None, *_: Any) -> None:
        if (not raised or issubclass(raised, GraphInterrupt)) and (error := failure()):
            raise error

    loop.stack.push(check)  # type: ignore[attr-defined]


def collect_answers(loop: PregelLoop, found: dict[str, tuple[RunnableConfig, Any]]) -> None:
    """As a loop ends, add the place and the answers of each task that has written only those."""

    def collect(_: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, ParentCommand):
            return  # The node has not paused, but has left its graph for good.
        for task_id, task in getattr(loop, "tasks", {}).items():
            if task.writes and all(channel == RESUME for channel, _ in task.writes):
                found[task_id] = loop.checkpoint_config, task.writes[-1][1]

    loop.stack.push(collect)  # type: ignore[attr-defined]


def at_exit(loop: PregelLoop, function: Callable[[], object]) -> None:
    """Call a function once a loop that is making its first read has ended, with all its tasks."""
    loop.stack.callback(function)  # type: ignore[attr-defined]


def route_commits(loop: PregelLoop, make_queue: Callable[[Executor], Any]) -> None:
    """Hand a blocking loop's checkpoints and writes to a queue, which is given the loop's pool."""
    # Under that limit, the queue could take the only thread and wait for a write that needs one.
    if not isinstance(loop, SyncPregelLoop) or loop.config.get("max_concurrency"):
        return
    weak = weakref.proxy(loop)

    def begin(first: Callable[..., Any], **kwargs: Any) -> Any:
        background = weak.submit.__self__
        pool = background.executor
        queue = make_queue(pool)

        def submit(run: Any, function: Any, *args: Any, **options: Any) -> Any:
            if function == weak.checkpointer_put_writes:
                return queue.put_writes(run, function, *args)
            if function == getattr(weak, _OWN_METHOD):
                return queue.put(run, function, *args)
            return pool.submit(run, function, *args, **options)

        if isinstance(pool, Executor):  # A wrapper that reads twice brings a loop here twice.
            background.executor = SimpleNamespace(submit=submit)
        return first(**kwargs)

    wrap(loop, "_first", begin)


def free_at_exit(loop: PregelLoop) -> None:
    """Have a loop and its state freed as soon as its call is over.

    A loop holds one of its own methods, and its last write's future holds another. These cycles
    leave all that a turn has read to the garbage collector, at up to a fifth of the turn's time.
    """

    def loosen() -> None:
        vars(loop).pop("_put_checkpoint_fut", None)
        method = vars(loop).get(_OWN_METHOD)
        if isinstance(method, MethodType) and method.__self__ is loop:
            setattr(loop, _OWN_METHOD, partial(method.__func__, weakref.proxy(loop)))

    at_exit(loop, loosen)


def pause_at_once(loop: PregelLoop) -> None:
    """Make a loop stop at a breakpoint before it runs any node."""
    if loop.is_nested:
        raise GraphInterrupt
    loop.interrupt_before = list(loop.nodes)


def skip_first_values(loop: PregelLoop) -> None:
    """Keep a loop that resumes from streaming the state that it starts from."""
    weak = weakref.proxy(loop)
    loop._emit = lambda *_: delattr(weak, "_emit")  # type: ignore[method-assign, assignment]


def mark_as_repeated(loop: PregelLoop) -> None:
    """Tell a loop's subgraphs that it resumes only because an earlier attempt was cut short."""
    weak = weakref.proxy(loop)

    def begin(first: Callable[..., Any], **kwargs: Any) -> Any:
        updated_channels = first(**kwargs)
        if weak.config["configurable"].get(RESUMING):
            weak.config["configurable"][RESUMING] = _AS_REPEAT
        return updated_channels

    wrap(loop, "_first", begin)


def take_input_if_repeated(loop: PregelLoop) -> None:
    """Make a subgraph begin with its input, unless the first attempt would have resumed it too."""
    if loop.config["configurable"].get(RESUMING) == _AS_REPEAT:
        loop.config["configurable"][RESUMING] = False
