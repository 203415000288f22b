"""Races, kills and pauses between real processes."""

import operator
import time
from typing import Annotated, TypedDict
from unittest import mock

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import Command

from redis_saver import (
    ConflictError,
    LeaseLostError,
    RunCancelledError,
    ThreadBusyError,
    exclusive,
    fencing_token,
)
from tests.support.graphs import CHANNEL_KINDS, answer, ask, chain, config, reply, say, texts
from tests.support.waiting import await_for


def many_turns(here, name, count, locked, kind="plain", durability="async"):
    graph = chain(here.saver(), kind=kind)
    graph = exclusive(graph) if locked else graph
    here.raise_flag("ready")
    here.wait_for_flag("ready", 4)
    acknowledged = []
    for turn in (f"{name}-{n}" for n in range(count)):
        try:
            here.invoke(graph, say(turn), config(), durability=durability)
            acknowledged.append(turn)
        except ConflictError:
            pass
    return acknowledged


def held_graph(here, saver, **options):
    """Stores an answer, then waits for the flag "go" if the turn's text starts with "slow"."""

    def hold(state):
        text = state["messages"][-2].content
        here.raise_flag(f"ran {text}")
        if text.startswith("slow"):
            here.wait_for_flag("go")
        return answer(f"end:{text}")

    return exclusive(chain(saver, reply, hold), **options)


def held_turn(here, text, options=None, per_call=None):
    graph = held_graph(here, here.saver(), **(options or {}))
    return texts(here.invoke(graph, say(text), config(**(per_call or {})), durability="sync"))


def turn(text):
    return [text, f"re:{text}", f"end:{text}"]


async def waiting(saver, count):
    await await_for(lambda: (info := saver.lock_info("t")) and info.waiting == count, 30)


async def test_four_processes_keep_100_of_100_turns(workers, saver):
    started = [workers.start(many_turns, name, 25, True) for name in "abcd"]
    sent = [turn for worker in started for turn in await worker.outcome()]
    stored = texts(chain(saver).get_state(config()))
    assert len(sent) == 100
    assert sorted(stored[::2]) == sorted(sent)
    assert stored[1::2] == [f"re:{turn}" for turn in stored[::2]]


@pytest.mark.parametrize(
    ("kind", "durability"), list(zip(CHANNEL_KINDS, ["async", "exit", "sync"], strict=False))
)
async def test_without_the_lock_every_returned_turn_is_kept(workers, saver, kind, durability):
    started = [workers.start(many_turns, name, 25, False, kind, durability) for name in "abcd"]
    acknowledged = [turn for worker in started for turn in await worker.outcome()]
    stored = texts(chain(saver, kind=kind).get_state(config()))
    assert acknowledged
    assert all(stored.count(turn) == stored.count(f"re:{turn}") == 1 for turn in acknowledged)


async def test_a_holder_paused_past_its_lease_changes_nothing(workers, saver, style):
    first = workers.start(held_turn, "slow", {"lease": 0.3})
    await workers.flagged("ran slow")
    first.pause()
    graph = held_graph(workers, saver)
    await style(graph).invoke(say("second"), config())
    async with style.lock(saver, "t"):
        version, holder = saver.version("t"), saver.lock_info("t").fencing_token
        workers.raise_flag("go")
        first.resume()
        assert isinstance(await first.outcome(), LeaseLostError)
        assert (saver.version("t"), saver.lock_info("t").fencing_token) == (version, holder)
    assert texts(graph.get_state(config())) == ["slow", "re:slow", *turn("second")]


async def test_a_holder_paused_past_its_lease_finishes_if_nobody_came(workers, saver):
    first = workers.start(held_turn, "slow", {"lease": 0.2})
    await workers.flagged("ran slow")
    first.pause()
    await await_for(lambda: saver.lock_info("t") is None)
    workers.raise_flag("go")
    first.resume()
    assert await first.outcome() == turn("slow")


async def test_a_killed_holder_and_a_killed_waiter_give_way(workers, saver):
    holder = workers.start(held_turn, "slow", {"lease": 1})
    await workers.flagged("ran slow")
    assert saver.lock_info("t").pid == holder.pid
    dead = workers.start(held_turn, "dead", {"lease": 1})
    await waiting(saver, 1)
    last = workers.start(held_turn, "last")
    await waiting(saver, 2)
    dead.kill()
    holder.kill()
    assert await last.outcome() == ["slow", "re:slow", *turn("last")]


async def test_waiters_are_served_in_order_of_arrival(workers, saver):
    workers.start(held_turn, "slow")
    await workers.flagged("ran slow")
    for position, name in enumerate("abcd", 1):
        last = workers.start(held_turn, name)
        await waiting(saver, position)
    workers.raise_flag("go")
    assert (await last.outcome())[::3] == ["slow", "a", "b", "c", "d"]


async def test_reject_stores_nothing(workers, saver):
    first = workers.start(held_turn, "slow")
    await workers.flagged("ran slow")
    second = workers.start(held_turn, "second", {"on_busy": "reject"})
    assert isinstance(await second.outcome(), ThreadBusyError)
    workers.raise_flag("go")
    assert await first.outcome() == turn("slow") == texts(chain(saver).get_state(config()))


@pytest.mark.parametrize(
    ("on_busy", "kept"), [("interrupt", ["slow", "re:slow"]), ("rollback", [])]
)
async def test_a_newer_run_stops_the_holder_and_goes_before_the_queue(
    workers, saver, on_busy, kept
):
    await workers.start(held_turn, "earlier").outcome()
    first = workers.start(held_turn, "slow")
    await workers.flagged("ran slow")
    queued = workers.start(held_turn, "queued")
    await waiting(saver, 1)
    newer = workers.start(held_turn, "newer", None, {"on_busy": on_busy})
    assert await newer.outcome() == [*turn("earlier"), *kept, *turn("newer")]
    everything = [*turn("earlier"), *kept, *turn("newer"), *turn("queued")]
    assert await queued.outcome() == everything
    workers.raise_flag("go")
    assert isinstance(await first.outcome(), RunCancelledError)
    assert texts(chain(saver).get_state(config())) == everything


@pytest.mark.parametrize(("rollback", "kept"), [(False, ["slow", "re:slow"]), (True, [])])
async def test_cancel_stops_a_run_in_another_process(workers, saver, style, rollback, kept):
    first = workers.start(held_turn, "slow")
    await workers.flagged("ran slow")
    assert await style(saver).cancel("t", rollback=rollback) is True
    assert await style(saver).cancel("t") is False
    workers.raise_flag("go")
    assert isinstance(await first.outcome(), RunCancelledError)
    assert texts(chain(saver).get_state(config())) == kept


async def test_a_repeat_waits_for_the_running_request_even_under_reject(workers, saver):
    per_call = {"idempotency_key": "k", "on_busy": "reject"}
    first = workers.start(held_turn, "slow", None, per_call)
    await workers.flagged("ran slow")
    repeat = workers.start(held_turn, "slow", None, per_call)
    await waiting(saver, 1)
    workers.raise_flag("go")
    assert await first.outcome() == await repeat.outcome() == turn("slow")
    assert workers.flag("ran slow") == 1


async def test_a_repeat_resumes_a_killed_request(workers, saver):
    first = workers.start(held_turn, "slow", {"lease": 0.5}, {"idempotency_key": "k"})
    await workers.flagged("ran slow")
    first.kill()
    workers.raise_flag("go")
    repeat = workers.start(held_turn, "slow", None, {"idempotency_key": "k"})
    assert await repeat.outcome() == turn("slow")
    assert len(list(saver.list(config(), filter={"source": "input"}))) == 1


def approve(here, version):
    graph = exclusive(chain(here.saver(), ask, ask))
    return texts(here.invoke(graph, Command(resume="yes"), config(expected_version=version)))


async def test_of_two_approvals_with_one_version_only_one_counts(workers, saver):
    graph = exclusive(chain(saver, ask, ask))
    graph.invoke(say("hi"), config())
    version = saver.version("t")
    started = [workers.start(approve, version) for _ in range(2)]
    outcomes = [await worker.outcome() for worker in started]
    assert sorted(type(outcome).__name__ for outcome in outcomes) == ["ConflictError", "list"]
    assert graph.get_state(config()).next == ("n1",)


class Log(TypedDict):
    log: Annotated[list, operator.add]


def parallel_turn(here, input):
    def node(name):
        def run(_):
            here.raise_flag(name)
            if name == "slow":
                here.wait_for_flag("go")
            return {"log": [name]}

        return run

    builder = StateGraph(Log)
    for name in ("fast", "slow"):
        builder.add_node(name, node(name)).add_edge(START, name)
    return here.invoke(builder.compile(checkpointer=here.saver()), input, config())


async def test_after_a_kill_only_the_unfinished_parallel_node_runs_again(workers, saver):
    first = workers.start(parallel_turn, {"log": []})
    await workers.flagged("slow")

    def fast_is_stored():
        saved = saver.get_tuple(config())
        return saved and ("log", ["fast"]) in [write[1:] for write in saved.pending_writes]

    await await_for(fast_is_stored)
    first.kill()
    workers.raise_flag("go")
    assert await workers.start(parallel_turn, None).outcome() == {"log": ["fast", "slow"]}
    assert (workers.flag("fast"), workers.flag("slow")) == (1, 2)


def turn_with_a_slow_clock(here):
    from langgraph.checkpoint.base import id as ids

    real = time.time_ns
    ids._last_v6_timestamp = None
    with mock.patch("time.time_ns", lambda: real() - 60 * 10**9):
        here.invoke(chain(here.saver()), say("two"), config())


async def test_a_slow_clock_does_not_hide_a_turn(workers, saver, style):
    graph = chain(saver)
    await style(graph).invoke(say("one"), config())
    first_id = saver.get_tuple(config()).checkpoint["id"]
    await workers.start(turn_with_a_slow_clock).outcome()
    assert saver.get_tuple(config()).checkpoint["id"] < first_id
    await style(saver).prune(["t"])
    assert texts(await style(graph).invoke(say("three"), config()))[::2] == ["one", "two", "three"]


def token_of_a_turn(here):
    graph = exclusive(chain(here.saver(), lambda _: {"note": fencing_token()}))
    return here.invoke(graph, say("hi"), config())["note"]


async def test_fencing_tokens_rise_across_processes_and_deletes(workers, saver):
    tokens = []
    for _ in range(3):
        tokens.append(await workers.start(token_of_a_turn).outcome())
        saver.delete_thread("t")
    assert tokens == sorted(set(tokens))
