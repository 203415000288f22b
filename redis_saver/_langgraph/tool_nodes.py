"""Keeping what each call of a `ToolNode` came to, since the node stores only all of them together.

A built `ToolNode` takes no further wrapper, and a callback sees a result before the user's own
wrapper has had its say. So a loop gets copies of its `ToolNode`s, with two private methods wrapped.
"""

import copy
import threading
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.channels import UntrackedValue
from langgraph.checkpoint.base import CheckpointTuple, PendingWrite
from langgraph.checkpoint.serde.types import TASKS
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Send

from redis_saver._langgraph import tool_calls
from redis_saver._langgraph.private import TASK_ID, PregelLoop

_NOTE, _RETURNED, _GOTO = "__tool_call__", "", "branch:to:"
# Without these, a result is kept only once its node has ended.
_CAN_WRAP = {"_func", "_afunc", "_run_one", "_arun_one", "_parse_input"} <= vars(ToolNode).keys()

Finished = tuple[Any, Sequence[Sequence[Any]]]
"""A call, and the channel and value of each of its writes."""


def writes_of(saved: CheckpointTuple) -> list[PendingWrite]:
    """List a checkpoint's pending writes, after those of single calls as if each were a task."""
    writes = saved.pending_writes or []
    notes = [(task, value[1]) for task, name, value in writes if name == _NOTE]
    return [(task, name, value) for task, noted in notes for name, value in noted] + list(writes)


def finished_calls(saved: CheckpointTuple, *, with_noted: bool) -> Iterator[Finished]:
    """Find the finished calls of a step: those with a `Send` of their own, and the noted ones."""
    writes = saved.pending_writes or []
    notes = {task: value for task, name, value in writes if name == _NOTE}
    results = tool_calls.results_in(writes)
    for send in saved.checkpoint["channel_values"].get(TASKS) or ():
        sent = send.arg.get("tool_call") if isinstance(send.arg, dict) else send.arg
        call, *others = tool_calls.listed(sent) or [None]
        if not others and isinstance(call, dict) and (found := results.get(str(call.get("id")))):
            of_task = [write[1:] for write in writes if write[0] == found[0]]
            yield notes.pop(_note_id(found[0], call), (call, of_task))
    yield from notes.values() if with_noted else ()


def _note_id(task_id: str, call: Any) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{task_id} {call['id']}"))


class ToolNodes:
    """Notes each call of a loop that finishes before its siblings, and runs none of `finished`."""

    def __init__(self, loop: PregelLoop) -> None:
        self.finished: list[Finished] = []
        self._loop: PregelLoop | None = None
        self._done: dict[tuple[str, int], set[str]] = {}
        self._lock = threading.Lock()
        if copies := {
            name: node.copy({"bound": self._wrapped(node.bound)})
            for name, node in loop.nodes.items()
            if type(node.bound) is ToolNode and _CAN_WRAP
            if not _is_untracked(node.bound._messages_key, loop)
        }:
            self._loop, loop.nodes = loop, {**loop.nodes, **copies}
            # An async call can outlive the loop, if its sibling raises.
            loop.stack.callback(setattr, self, "_loop", None)  # type: ignore[attr-defined]

    @property
    def are_wrapped(self) -> bool:
        return self._loop is not None

    def _wrapped(self, tools: Any) -> Any:
        def run(call: Any, form: str, runtime: Any) -> Any:
            output = self._earlier_output(call) or tools._run_one(call, form, runtime)
            return self._noted(tools, call, runtime, output)

        async def arun(call: Any, form: str, runtime: Any) -> Any:
            output = self._earlier_output(call) or await tools._arun_one(call, form, runtime)
            return self._noted(tools, call, runtime, output)

        inner, outer = copy.copy(tools), copy.copy(tools)
        inner._run_one, inner._arun_one = run, arun
        outer.func, outer.afunc = inner._func, inner._afunc
        return outer

    def _earlier_output(self, call: Any) -> Any:
        for position, (earlier, writes) in enumerate(self.finished):
            if all(earlier.get(key) == call[key] for key in ("id", "name", "args")):
                self.finished[position] = {}, ()  # Some models use an id again.
                return _output_of(writes)
        return None

    def _noted(self, tools: Any, call: Any, runtime: Any, output: Any) -> Any:
        loop, task_id = self._loop, runtime.config["configurable"][TASK_ID]
        if loop and (task := loop.tasks.get(task_id)):
            with self._lock:
                attempt = runtime.execution_info.node_attempt
                done = self._done.setdefault((task_id, attempt), set())
                done.add(call["id"])
                # The node stores the last one's result, but mixes its Sends with those of edges.
                is_last = len(done) == len(tools._parse_input(task.input)[0])
                writes = _writes_in(output, loop)
                if writes and (not is_last or any(name == _GOTO for name, _ in writes)):
                    # A tuple is stored whole, and a list item by item, which no note gains from.
                    loop.put_writes(_note_id(task_id, call), [(_NOTE, (call, writes))])
        return output


def _is_untracked(name: str, loop: PregelLoop) -> bool:
    return isinstance(loop.specs.get(name), UntrackedValue)


def _writes_in(output: Any, loop: PregelLoop) -> list[list[Any]]:
    writes: list[list[Any]] = []
    for part in tool_calls.listed(output):
        if isinstance(part, ToolMessage):
            # The step gives the message an id while the note may be on its way.
            writes.append([_RETURNED, part.model_copy()])
        elif isinstance(part, Command) and not part.graph:
            writes += [
                [_GOTO, _tracked_part(to, loop)] if isinstance(to, Send) else [_GOTO + to, None]
                for to in tool_calls.listed(part.goto or ())
            ]
            writes += [
                [name, value]
                for name, value in part._update_as_tuples()
                if name in loop.specs and not _is_untracked(name, loop)
            ]
        else:
            return []
    return writes


def _tracked_part(send: Send, loop: PregelLoop) -> Send:
    if isinstance(send.arg, dict):
        send = copy.copy(send)
        send.arg = {k: v for k, v in send.arg.items() if not _is_untracked(k, loop)}
    return send


def _output_of(writes: Sequence[Sequence[Any]]) -> Any:
    parts = [value for name, value in writes if name == _RETURNED]
    if update := [(name, value) for name, value in writes if name != _RETURNED]:
        goto = [send or to.removeprefix(_GOTO) for to, send in update if to.startswith(_GOTO)]
        parts.append(Command(update=update, goto=goto))
    return parts if len(parts) > 1 else parts[0]
