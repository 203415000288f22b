"""A blocking run stores its steps from one thread."""

import asyncio
import operator
import threading
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from redis_saver import ConflictError, LimitExceededError, RedisSaver
from redis_saver._format.cache import ThreadCache
from redis_saver._threads import holding
from redis_saver._threads.writer import Writer
from redis_saver._turns import plain
from redis_saver._turns.commit_queue import CommitQueue
from tests.support.audit import audit
from tests.support.graphs import (
    TranscriptChannel,
    answer,
    ask,
    chain,
    config,
    reply,
    say,
    schema,
    texts,
)
from tests.support.styles import in_thread
from tests.support.waiting import await_for, wait_for

from .helpers import runs_script


def aside(graph, *args, **kwargs):
    """Start a run, which fails rather than hang."""
    run = in_thread(graph.invoke, *args, **kwargs)
    return asyncio.ensure_future(asyncio.wait_for(run, 15))


@pytest.fixture
def slow_saver(proxy, make_saver):
    """A saver whose scripts are loaded, so that the proxy can hold up a given one."""
    saver = make_saver(proxy.url)
    chain(saver, reply, ask).invoke(say("loads the scripts"), config("other"))
    return saver


def pool_threads():
    return {each for each in threading.enumerate() if each.name.startswith("ThreadPoolExecutor")}


async def test_a_run_that_is_ahead_of_redis_needs_one_thread_and_waits_at_its_end(
    slow_saver, proxy, client
):
    before, first, seen = pool_threads(), proxy.hold_request(runs_script("put")), []

    def begin(state):
        wait_for(first.triggered.is_set)

    def count(state):
        seen.append(pool_threads() - before)

    run = aside(chain(slow_saver, begin, *[reply] * 5, count), say("hi"), config())
    await await_for(lambda: seen)
    # LangGraph's second checkpoint can come just as the first thread begins.
    assert len(seen[0]) <= 2
    assert not run.done()
    first.release()
    assert len(texts(await run)) == 6
    assert slow_saver.thread_info("t").version.endswith(".9")
    audit(client, slow_saver, "t")


def test_a_result_is_stored_as_its_node_returned_it(blocking_saver):
    def redact(state):
        state["messages"][-1].content = "redacted"

    graph = chain(blocking_saver, reply, redact)
    graph.invoke(say("hi"), config())
    (step,) = [each for each in graph.get_state_history(config()) if each.next == ("n0",)]
    assert texts(step.tasks[0].result) == ["re:hi"]


@pytest.mark.parametrize("kind", ["plain", "delta"])
@pytest.mark.parametrize("channel", ["note", "messages"])
async def test_a_result_that_cannot_be_stored_costs_no_earlier_step(
    slow_saver, proxy, style, channel, kind
):
    first, has_gone_on = proxy.hold_request(runs_script("put")), threading.Event()
    unstorable = [AIMessage("", additional_kwargs={"lock": threading.Lock()})]
    nodes = reply, lambda _: {channel: unstorable}, lambda _: has_gone_on.set()
    graph = chain(slow_saver, *nodes, kind=kind)
    run = style(graph).invoke(say("hi"), config())
    await await_for(has_gone_on.is_set)
    first.release()
    with pytest.raises(TypeError, match=f"'{channel}'"):
        await run
    state = graph.get_state(config())
    assert (texts(state), state.next) == (["hi", "re:hi"], ("n1",))


async def test_an_error_handler_starts_once_the_steps_before_it_are_stored(
    slow_saver, blocking_saver, proxy
):
    first, seen = proxy.hold_request(runs_script("put")), []

    def fail(state):
        wait_for(first.triggered.is_set)
        first.release()
        raise ZeroDivisionError

    def handle(state):
        seen.append(blocking_saver.get_tuple(config()).metadata["step"])

    builder = StateGraph(schema()).add_sequence([(f"n{n}", reply) for n in range(20)])
    builder.add_node(fail, error_handler=handle).add_edge("n19", "fail").add_edge(START, "n0")
    await aside(builder.compile(slow_saver), say("hi"), config())
    assert seen == [20]


def test_a_node_that_ends_as_its_sibling_fails_the_run_keeps_its_result(
    blocking_saver, monkeypatch
):
    put_writes, has_returned = CommitQueue.put_writes, threading.Event()
    has_begun = threading.Event()

    def after_the_loop(queue, *args):
        if "re:hi" in repr(args):
            has_returned.set()
            wait_for(lambda: queue._pool._shutdown)
        return put_writes(queue, *args)

    def fail(state):
        has_begun.set()
        assert has_returned.wait(15)
        raise ZeroDivisionError

    def slow(state):
        # LangGraph asks to be called with a result before it starts the next node.
        assert has_begun.wait(15)
        return reply(state)

    monkeypatch.setattr(CommitQueue, "put_writes", after_the_loop)
    builder = StateGraph(schema()).add_node("a", slow).add_node("b", fail)
    graph = builder.add_edge(START, "a").add_edge(START, "b").compile(blocking_saver)
    with pytest.raises(ZeroDivisionError):
        graph.invoke(say("hi"), config())
    assert graph.get_state(config()).next == ("b",)


def test_an_error_in_the_queue_fails_the_run(blocking_saver, monkeypatch):
    monkeypatch.setattr(blocking_saver, "put", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        chain(blocking_saver).invoke(say("hi"), config())


@pytest.mark.parametrize("limit", [None, 1])
async def test_a_checkpoint_can_wait_for_the_first_writes_to_a_delta_channel(
    slow_saver, proxy, limit
):
    if limit and not TranscriptChannel:
        pytest.skip("langgraph 1.2 then waits for ever, on any saver")
    first, has_gone_on = proxy.hold_request(runs_script("put")), threading.Event()
    graph = chain(slow_saver, reply, lambda _: has_gone_on.set(), kind="delta")
    run = aside(graph, say("hi"), {**config(), "max_concurrency": limit})
    await await_for(has_gone_on.is_set)
    first.release()
    assert texts(await run) == texts(graph.get_state(config())) == ["hi", "re:hi"]


class Results(TypedDict):
    results: Annotated[list, operator.add]


def fanning_out(saver, results):
    builder = StateGraph(Results).add_node("work", lambda n: {"results": [results[n]]})
    builder.add_conditional_edges(START, lambda _: [Send("work", n) for n in range(len(results))])
    return builder.compile(saver)


def test_parallel_tasks_share_commits_beyond_the_size_of_the_pool(blocking_saver, monkeypatch):
    monkeypatch.setattr(holding, "_LOOK_SECONDS", 25)
    graph = fanning_out(blocking_saver, range(150))
    graph.invoke({"results": []}, config())
    assert blocking_saver.thread_info("t").version.endswith(".5")
    (step,) = [each for each in graph.get_state_history(config()) if "work" in each.next]
    assert [task.result for task in step.tasks] == [{"results": [n]} for n in range(150)]


async def test_held_writes_that_make_a_value_too_large_are_taken_back(make_saver, monkeypatch):
    monkeypatch.setattr(holding, "_LOOK_SECONDS", 25)
    graph = fanning_out(
        make_saver(max_value_size=5000), [bytes(2000) + b"%d" % n for n in range(3)]
    )
    with pytest.raises(LimitExceededError):
        await aside(graph, {"results": []}, config())
    assert graph.get_state(config()).values == {"results": []}


def test_a_subclass_sees_every_write(server, prefix):
    channels = []

    class Watched(RedisSaver):
        def put_writes(self, config, writes, *args):
            super().put_writes(config, writes, *args)
            channels.extend(channel for channel, _ in writes)

    with Watched.from_conn_string(server.url, prefix=prefix) as saver:
        chain(saver, reply, reply).invoke(say("hi"), config())
    assert channels.count("messages") == 3


def test_a_serializer_that_may_call_a_service_does_not_hold_up_the_graph(make_saver):
    callers = set()

    class Remote(JsonPlusSerializer):
        def dumps_typed(self, obj):
            callers.add(threading.current_thread())
            return super().dumps_typed(obj)

    chain(make_saver(serde=Remote())).invoke(say("hi"), config())
    assert callers
    assert threading.current_thread() not in callers


def test_no_checkpoint_is_stored_behind_failed_writes_whatever_its_id(blocking_saver):
    """Ids follow the clock, and the host that stored the last checkpoint may have been ahead."""
    thread = blocking_saver._session.thread("t")
    writer = Writer(blocking_saver._session, thread, ThreadCache(), is_run=True)

    def at(checkpoint_id):
        return config(checkpoint_id=checkpoint_id, checkpoint_ns="", **{plain.WRITER: writer})

    def put(checkpoint_id, parent_id):
        blocking_saver.put(at(parent_id), {**empty_checkpoint(), "id": checkpoint_id}, {}, {})

    with pytest.raises(TypeError):
        blocking_saver.put_writes(at("5"), [("note", threading.Lock())], "task")
    put("9", None)
    put("5", "9")
    # langgraph 1.2 leaves out the checkpoint that waited for the writes, and puts the next.
    for checkpoint_id, parent_id in ("2", "5"), ("1", "2"), ("7", "6"):
        with pytest.raises(TypeError):
            put(checkpoint_id, parent_id)
    assert {each.checkpoint["id"] for each in blocking_saver.list(config())} == {"9", "5"}


async def test_a_subgraph_that_pauses_does_not_hide_a_failed_write(saver, style):
    inner = chain(None, lambda _: {"note": threading.Lock()}, ask)
    with pytest.raises(TypeError, match="'note'"):
        await style(chain(saver, inner)).invoke(say("hi"), config())


async def test_a_result_that_cannot_be_stored_costs_no_siblings(saver):
    async def unstorable(state):
        return {"note": threading.Lock()}

    async def storable(state):
        return reply(state)

    builder = StateGraph(schema()).add_node("a", unstorable).add_node("b", storable)
    graph = builder.add_edge(START, "a").add_edge(START, "b").compile(saver)
    with pytest.raises(TypeError, match="'note'"):
        await graph.ainvoke(say("hi"), config())
    assert graph.get_state(config()).next == ("a",)


def test_writes_that_are_refused_unsent_leave_nothing_in_the_cache(blocking_saver, make_saver):
    session, other = blocking_saver._session, make_saver()

    def delete(state):
        wait_for(lambda: (saved := other.get_tuple(config())) and saved.metadata["step"] == 0)
        other.delete_thread("t")

    def late(state, config):
        writer = config["configurable"][plain.WRITER]
        wait_for(lambda: writer.failure and not writer.in_flight)
        return answer("never stored " * 100)

    with pytest.raises(ConflictError):
        chain(blocking_saver, delete, late).invoke(say("hi"), config())
    assert not session.cache.get("t", blocking_saver._serializer.reader).pending
