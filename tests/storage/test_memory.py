"""`cache_size` bounds what the process retains, however a run ends."""

import asyncio
import contextlib
import contextvars
import gc
import random
import sys
import types
import weakref

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import StateGraph
from langgraph.types import interrupt

from redis_saver import ConflictError, LimitExceededError, RedisSaver, RunCancelledError, exclusive
from redis_saver._format.pieces import Piece
from tests.support import growing
from tests.support.graphs import CHANNEL_KINDS, chain, config, say, schema
from tests.support.growing import SERDE, SHAPES
from tests.support.waiting import await_for

SIZE, THREADS = 50_000, 6
BUDGET = 4 * SIZE


def noise():
    return random.randbytes(SIZE // 2).hex()


def size_of(*roots):
    """Adds up the objects that `roots` keep alive, without classes and modules."""
    seen, stack, size = set(), list(roots), 0
    while stack:
        each = stack.pop()
        if id(each) not in seen and not isinstance(each, type | types.ModuleType):
            seen.add(id(each))
            size += sys.getsizeof(each)
            stack += gc.get_referents(each)
    return size


@pytest.fixture
def retained():
    """Measures the pieces that were made since the test began and are still alive, by whomever."""

    def measure():
        gc.collect()
        return size_of(*(each for each in gc.get_objects() if type(each) is Piece))

    gc.collect()
    gc.freeze()
    return measure


def answers(_):
    return {"messages": [AIMessage(noise(), id=random.randbytes(8).hex())]}


def pauses(_):
    interrupt(noise())


def fails(_):
    raise ValueError(noise())


def is_too_large(_):
    return {"messages": [AIMessage(noise())], "note": noise() * 3}


def outcomes(saver, other):
    def is_overtaken(state, config):
        other.delete_thread(config["configurable"]["thread_id"])
        return answers(state)

    def is_cancelled(state, config):
        other.cancel(config["configurable"]["thread_id"])
        return answers(state)

    return {
        "pauses": chain(saver, pauses),
        "pauses in a subgraph": chain(saver, chain(None, pauses)),
        "fails": chain(saver, fails),
        "is too large": chain(saver, is_too_large),
        "is overtaken": chain(saver, is_overtaken),
        "is cancelled": chain(saver, is_cancelled),
        **{kind: chain(saver, answers, kind=kind) for kind in CHANNEL_KINDS},
    }


@pytest.mark.parametrize("wrap", [exclusive, lambda graph: graph], ids=["exclusive", "plain"])
async def test_ended_runs_leave_no_more_than_the_cache(make_saver, style, retained, wrap):
    saver = make_saver(cache_size=BUDGET, max_value_size=5 * SIZE // 2)
    for name, graph in outcomes(saver, make_saver()).items():
        for thread in range(THREADS):
            with contextlib.suppress(
                ValueError, ConflictError, LimitExceededError, RunCancelledError
            ):
                await style(wrap(graph)).invoke(say("hi"), config(f"{name}{thread}"))
            await style(graph).get_state(config(f"{name}{thread}"))
        await await_for(lambda: retained() <= BUDGET)


@pytest.mark.parametrize("wrap", [exclusive, lambda graph: graph], ids=["exclusive", "plain"])
async def test_abandoned_streams_leave_no_more_than_the_cache(make_saver, style, retained, wrap):
    graph = wrap(chain(make_saver(cache_size=BUDGET), answers, pauses))
    for thread in range(2 * THREADS):
        if style.is_async:
            await anext(graph.astream(say("hi"), config(thread)))
        else:
            await asyncio.to_thread(next, graph.stream(say("hi"), config(thread)))
    await await_for(lambda: retained() <= BUDGET)


@pytest.mark.parametrize("wrap", [exclusive, lambda graph: graph], ids=["exclusive", "plain"])
async def test_what_a_turn_has_read_is_freed_without_the_collector(saver, style, wrap):
    seen = []
    graph = wrap(chain(saver, lambda state: seen.append(weakref.ref(state["messages"][0]))))
    await style(graph).invoke(say("hi"), config())

    async def is_freed():
        await style(graph).invoke(say("again"), config())
        return any(message() is None for message in seen[1:])

    gc.disable()
    try:
        await await_for(is_freed)
    finally:
        gc.enable()


@pytest.mark.parametrize("wrap", [exclusive, lambda graph: graph], ids=["exclusive", "plain"])
async def test_a_turns_input_is_freed_without_the_collector(saver, style, wrap):
    graph, given = wrap(chain(saver)), []

    async def is_freed():
        input = say("hi")
        given.append(weakref.ref(input["messages"][0]))
        await style(graph).invoke(input, config(len(given)))
        return any(message() is None for message in given)

    gc.disable()
    try:
        await await_for(is_freed)
    finally:
        gc.enable()


async def test_a_read_that_fails_leaves_no_more_than_the_cache(make_saver, style, retained):
    class Picky(JsonPlusSerializer):
        def loads_typed(self, data):
            if b"unreadable" in data[1]:
                raise ValueError("unreadable")
            return super().loads_typed(data)

    reader = chain(make_saver(cache_size=BUDGET, serde=Picky()))
    graph = chain(make_saver(cache_size=0), lambda _: {})
    for thread in range(2 * THREADS):
        graph.invoke(say("hi"), config(thread))
        await style(reader).get_state(config(thread))
        graph.invoke({**answers(None), "note": "unreadable" * 10}, config(thread))
        with pytest.raises(ValueError, match="unreadable"):
            await style(reader).get_state(config(thread))
    assert retained() <= BUDGET


@pytest.mark.parametrize("is_shared", [True, False], ids=["one saver", "a saver each"])
async def test_callers_that_live_on_keep_no_state(server, prefix, retained, is_shared):
    def new_graph():
        return chain(RedisSaver(client, prefix=prefix, cache_size=BUDGET))

    def request(thread):
        graph = shared if is_shared else new_graph()
        graph.invoke(say("hi"), config(thread))
        graph.update_state(config(thread), answers(None))
        graph.get_state(config(thread))

    with server.client() as client:
        shared, contexts = new_graph(), [contextvars.Context() for _ in range(THREADS)]
        for thread, context in enumerate(contexts):
            context.run(request, thread)
        assert retained() <= (BUDGET if is_shared else 0)


async def test_a_closed_saver_keeps_nothing(saver, style, retained):
    await style(chain(saver, answers)).invoke(say("hi"), config())
    assert retained() > SIZE
    await style(saver).close()
    await await_for(lambda: retained() == 0)


@pytest.mark.parametrize("kind", CHANNEL_KINDS)
@pytest.mark.parametrize("messages", [1, 40])
def test_small_pieces_count_with_all_their_overhead(server, prefix, kind, messages):
    with RedisSaver.from_conn_string(server.url, prefix=prefix, cache_size=BUDGET) as saver:
        graph = chain(saver, kind=kind)
        for thread in range(40 // messages + 6):
            said = [HumanMessage(str(n), id=str(n)) for n in range(messages)]
            graph.invoke({"messages": said}, config(thread), durability="exit")
            graph.get_state(config(thread))
        assert BUDGET / 3 < size_of(saver._session.cache) <= BUDGET


@pytest.mark.parametrize("name", ["nested containers", "messages in a model, passed to a subgraph"])
def test_parts_count_with_all_their_overhead(client, prefix, name):
    saver = RedisSaver(client, prefix=prefix, serde=SERDE)
    SHAPES[name].play(lambda: saver, growing.noise(8))
    cached = saver._session.cache.get("t", saver._serializer.reader)
    assert cached.weigh() / 2 < size_of(cached) <= cached.weigh()


def test_a_delta_history_counts_with_all_its_overhead(blocking_saver):
    builder = StateGraph(schema("delta", snapshot_frequency=1000)).add_node("idle", lambda _: {})
    graph = builder.set_entry_point("idle").compile(blocking_saver)
    for _ in range(20):
        graph.invoke({"messages": []}, config())
    cached = blocking_saver._session.cache.get("t", blocking_saver._serializer.reader)
    assert cached.weigh() / 2 < size_of(cached) <= cached.weigh()
