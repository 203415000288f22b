"""Time and peak memory for large states and wide steps, beside InMemorySaver."""

import asyncio
import operator
import os
import resource
import sys
import time
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypedDict

from langchain_core.messages import HumanMessage
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from ..bench import Bench
from ..conversation import config_for
from ..processes import process_pool
from ..report import progress
from ..savers import COLD, MEMORY, Contender, Source
from ..workloads import WrongResultError

MESSAGE_BYTES = 10_000
# Growth counts as linear within this factor of the size's growth, or of InMemorySaver's where
# that is more: LangGraph's own share is not ours to bound.
SLACK = 1.5


class State(TypedDict, total=False):
    value: Any
    total: Annotated[int, operator.add]


class Cost(NamedTuple):
    seconds: float
    peak_mb: float


# Builds a graph, and the values that one run of it must leave in the thread.
Case = Callable[[int], tuple[StateGraph, State]]


def _storing(value: Any) -> tuple[StateGraph, State]:
    builder = StateGraph(State).add_node("store", lambda _: {"value": value})
    return builder.add_edge(START, "store"), {"value": value, "total": 0}


def _one_string(megabytes: int) -> tuple[StateGraph, State]:
    return _storing(os.urandom(megabytes * 500_000).hex())


def _messages(megabytes: int) -> tuple[StateGraph, State]:
    texts = (
        os.urandom(MESSAGE_BYTES // 2).hex() for _ in range(megabytes * 10**6 // MESSAGE_BYTES)
    )
    return _storing([HumanMessage(text, id=str(n)) for n, text in enumerate(texts)])


def _fan_out(tasks: int) -> tuple[StateGraph, State]:
    async def count(_: State) -> State:
        return {"total": 1}

    builder = StateGraph(State).add_node(count)
    builder.add_conditional_edges(START, lambda _: [Send("count", {}) for _ in range(tasks)])
    return builder, {"total": tasks}


async def run_states(bench: Bench) -> None:
    _compare(bench, "MB in one string", _one_string, (5, 50))
    _compare(bench, "MB of messages", _messages, (5, 50))


async def run_tasks(bench: Bench) -> None:
    _compare(bench, "parallel tasks", _fan_out, (1_000, 10_000))


def _compare(bench: Bench, unit: str, case: Case, sizes: tuple[int, int]) -> None:
    progress(f"scale, {unit}")
    costs: dict[tuple[Contender, int], Cost] = {}
    for size in sizes:
        for contender in (MEMORY, COLD):
            bench.redis.clear()
            with process_pool(1) as pool:  # a process's peak never comes down again
                job = pool.submit(_in_child, contender, bench.redis.url, case, size)
                costs[contender, size] = job.result()
    rows = [
        {unit: size, "saver": contender.label, "seconds": cost.seconds, "peak_MB": cost.peak_mb}
        for (contender, size), cost in costs.items()
    ]
    bench.report.table(f"One run and one read: {unit}", rows)

    small, large = sizes
    for index, measure in enumerate(("time", "peak memory")):
        ours, memory = (costs[c, large][index] / costs[c, small][index] for c in (COLD, MEMORY))
        name = f"growth of {measure}: {small:,} to {large:,} {unit}"
        bench.report.target(name, ours, at_most=SLACK * max(large / small, memory))


def _in_child(contender: Contender, url: str, case: Case, size: int) -> Cost:
    return asyncio.run(_measure(contender, url, case, size))


async def _measure(contender: Contender, url: str, case: Case, size: int) -> Cost:
    async with contender.open(url, "async") as source:
        await _run_and_read(source, "warm-up", *_storing(""))
        baseline = _peak_mb()  # taken before the state is made, so the peak includes it
        builder, expected = case(size)
        began = time.perf_counter()
        await _run_and_read(source, "measured", builder, expected)
        return Cost(time.perf_counter() - began, _peak_mb() - baseline)


async def _run_and_read(
    source: Source, thread_id: str, builder: StateGraph, expected: State
) -> None:
    await builder.compile(checkpointer=source()).ainvoke({"total": 0}, config_for(thread_id))
    state = await builder.compile(checkpointer=source()).aget_state(config_for(thread_id))
    if state.values != expected:
        raise WrongResultError(f"{type(source())} has the wrong final state")


def _peak_mb() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e6
