"""Small graphs that tests share. Each node works in both call styles."""

import asyncio
import threading
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import RunnableLambda
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import START, StateGraph, add_messages
from langgraph.types import interrupt

from .waiting import await_for

try:
    from langgraph.channels.transcript import TranscriptChannel
except ImportError:
    TranscriptChannel = None

CHANNEL_KINDS = ["plain", "delta", *(["transcript"] if TranscriptChannel else [])]
DURABILITIES = ["sync", "async", "exit"]


def _add_all(messages, writes):
    for write in writes:
        messages = add_messages(messages, write)
    return messages


def schema(kind="plain", snapshot_frequency=7):
    channel = add_messages
    if kind == "delta":
        channel = DeltaChannel(_add_all, snapshot_frequency=snapshot_frequency)
    elif kind == "transcript":
        channel = TranscriptChannel(list)
    return TypedDict("State", {"messages": Annotated[list, channel], "note": object}, total=False)


def config(thread_id="t", **configurable):
    return {"configurable": {"thread_id": thread_id, **configurable}}


def say(text):
    return {"messages": [HumanMessage(text, id=f"human-{text}")]}


def answer(text):
    return {"messages": [AIMessage(text, id=f"ai-{text}")]}


def texts(state):
    values = state if isinstance(state, dict) else state.values
    return [message.content for message in values.get("messages", [])]


def reply(state):
    return answer(f"re:{state['messages'][-1].content}")


def ask(state):
    return answer(f"got:{interrupt('sure?')}")


def chain(checkpointer, *nodes, kind="plain"):
    """The nodes one after another, as `n0`, `n1`, ... By default one that replies."""
    builder = StateGraph(schema(kind))
    previous = START
    for position, node in enumerate(nodes or [reply]):
        builder.add_node(f"n{position}", node).add_edge(previous, f"n{position}")
        previous = f"n{position}"
    return builder.compile(checkpointer=checkpointer)


class Gate:
    """`node` holds up a run whose latest user message starts with "slow" until `open()`."""

    def __init__(self):
        self.arrivals = []
        self.cancellations = 0
        self._open = threading.Event()
        self.node = RunnableLambda(self._pass, afunc=self._apass)

    def open(self):
        self._open.set()

    async def reached(self, count=1):
        await await_for(lambda: len(self.arrivals) >= count)

    def _is_slow(self, state):
        text = next(m.content for m in reversed(state["messages"]) if m.type == "human")
        if text.startswith("slow"):
            self.arrivals.append(text)
        return text.startswith("slow")

    def _pass(self, state):
        if self._is_slow(state):
            assert self._open.wait(30), "the gate was never opened"
        return {}

    async def _apass(self, state):
        try:
            if self._is_slow(state):
                await await_for(self._open.is_set, 30, interval=0.002)
        except asyncio.CancelledError:
            self.cancellations += 1
            raise
        return {}
