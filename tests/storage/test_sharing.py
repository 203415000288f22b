"""Each message is stored once, and a cache is only ever a shortcut."""

import operator
import random
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from tests.support.audit import audit
from tests.support.graphs import CHANNEL_KINDS, chain, config, reply, say, schema, texts

SIZE = 20_000


def noise(seed):
    """Far larger than all bookkeeping, and no smaller when compressed twice over."""
    return random.Random(seed).randbytes(SIZE).hex()


def big(turn):
    return {"messages": [HumanMessage(noise(turn), id=f"m{turn}")]}


def copies(saver, messages):
    """How many times over the thread holds its incompressible bytes."""
    return saver.thread_info("t").bytes / (messages * SIZE)


def sends_state(saver):
    builder = StateGraph(schema()).add_node("work", lambda _: {})
    builder.add_conditional_edges(START, lambda state: [Send("work", {"state": state})] * 2)
    return builder.compile(checkpointer=saver)


def windowed(saver):
    def forget(state):
        return {"messages": [RemoveMessage(id=m.id) for m in state["messages"][:-5]]}

    return chain(saver, forget)


SHAPES = {
    **{
        kind: lambda saver, kind=kind: chain(saver, lambda _: {}, kind=kind)
        for kind in CHANNEL_KINDS
    },
    "subgraph": lambda saver: chain(saver, chain(None, lambda _: {})),
    "sends": sends_state,
    "window": windowed,
}


@pytest.mark.parametrize("cache_size", [0, 1 << 26])
@pytest.mark.parametrize("shape", SHAPES)
async def test_a_message_is_stored_once(make_saver, style, client, shape, cache_size):
    saver = make_saver(cache_size=cache_size)
    graph = SHAPES[shape](saver)
    for turn in range(20):
        await style(graph).invoke(big(turn), config())
    assert 1 < copies(saver, 20) < 1.6
    audit(client, saver, "t")


async def test_a_list_of_small_items_stores_what_it_gained(make_saver, style):
    class State(TypedDict):
        numbers: Annotated[list, operator.add]
        document: str

    builder = StateGraph(State).add_node("add", lambda _: {"numbers": [1, 2]})
    builder.add_edge(START, "add")
    numbers = list(random.Random(0).randbytes(SIZE))
    saver = make_saver()
    builder.compile(saver).invoke({"numbers": numbers, "document": noise(0)}, config())
    at_first = saver.thread_info("t").bytes
    for _ in range(3):
        result = await style(builder.compile(make_saver())).invoke({"numbers": [3]}, config())
    assert result["numbers"] == [*numbers, 1, 2, *[3, 1, 2] * 3]
    assert saver.thread_info("t").bytes - at_first < SIZE / 2


async def test_a_removed_message_is_freed_with_its_last_checkpoint(saver, style, client):
    graph = windowed(saver)
    for turn in range(30):
        await style(graph).invoke(big(turn), config())
    await style(saver).prune(["t"])
    assert audit(client, saver, "t")["v"] == 5


async def test_a_warm_turn_moves_only_what_is_new(make_saver, proxy, style):
    graph = chain(make_saver(proxy.url), lambda _: {})
    for turn in range(5):
        await style(graph).invoke(big(turn), config())
    proxy.reset_counts()
    assert len((await style(graph).invoke(say("small"), config()))["messages"]) == 6
    assert proxy.bytes_sent + proxy.bytes_received < SIZE


async def test_a_cached_node_that_was_freed_is_sent_again(make_saver, style, client):
    cached, other = make_saver(), make_saver()

    def drop_and_prune(state):
        other.prune(["t"])
        return reply(state)

    graph = chain(cached, drop_and_prune)
    for _ in range(2):
        await style(graph).invoke(say("same"), config())
        other.delete_thread("t")
    await style(graph).invoke(say("same"), config())
    assert texts(chain(other).get_state(config())) == ["same", "re:same"]
    audit(client, other, "t")


async def test_the_cache_keeps_to_its_size(make_saver, proxy, style):
    graph = chain(make_saver(proxy.url, cache_size=15 * SIZE), lambda _: {})
    for thread in range(10):
        await style(graph).invoke(big(thread), config(thread))
    received = []
    for thread in (9, 0):
        proxy.reset_counts()
        await style(graph).get_state(config(thread))
        received.append(proxy.bytes_received)
    assert received[0] < SIZE < received[1]
