"""Several processes queue on one thread; measures the gap between each holder and the next.

With `saver.lock` the gap runs from the end of one block to the start of the next. With an
exclusive graph it runs from one run's node to the next run's, so it also holds the first run's
last writes, the second's read, and LangGraph's work to finish one and start the other.
"""

import asyncio
import time
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple, TypedDict

from langgraph.graph import START, StateGraph

import redis_saver

from .conversation import config_for
from .processes import CONTEXT, process_pool
from .savers import open_ours
from .workloads import WrongResultError

WORKERS = 3
HOLDS_EACH = 30
HOLD_SECONDS = 0.015  # long enough for the last holder to be back in the queue
THREAD_ID = "contended"


class Hold(NamedTuple):
    """Times on the monotonic clock, which all processes of a machine share."""

    began: float
    ended: float
    asked: float
    worker: int


class Counter(TypedDict):
    count: int


def handover_gaps(url: str, mode: str, holder: str) -> list[float]:
    """Milliseconds from each hold to the next, where another process was already waiting."""
    with CONTEXT.Manager() as manager, process_pool(WORKERS) as pool:
        start = manager.Barrier(WORKERS, timeout=60)
        jobs = [pool.submit(_work, url, mode, holder, n, start.wait) for n in range(WORKERS)]
        holds = sorted(hold for job in jobs for hold in job.result())
    if any(second.began < first.ended for first, second in pairwise(holds)):
        raise WrongResultError("two processes held the lock at once")
    return [
        1000 * (second.began - first.ended)
        for first, second in pairwise(holds)
        if second.worker != first.worker and second.asked < first.ended
    ]


def _work(url: str, mode: str, holder: str, worker: int, ready: Callable[[], int]) -> list[Hold]:
    ready()
    return asyncio.run(_contend(url, mode, holder, worker))


async def _contend(url: str, mode: str, holder: str, worker: int) -> list[Hold]:
    holds: list[Hold] = []
    asked = 0.0

    def finish(began: float) -> Counter:
        holds.append(Hold(began, time.monotonic(), asked, worker))
        return {"count": len(holds)}

    def hold(_: object = None) -> Counter:
        began = time.monotonic()
        time.sleep(HOLD_SECONDS)
        return finish(began)

    async def ahold(_: object = None) -> Counter:
        began = time.monotonic()
        await asyncio.sleep(HOLD_SECONDS)
        return finish(began)

    async with open_ours(url, mode) as source:
        saver = source()
        builder = StateGraph(Counter).add_node("hold", hold if mode == "sync" else ahold)
        graph = redis_saver.exclusive(builder.add_edge(START, "hold").compile(checkpointer=saver))
        for _ in range(HOLDS_EACH):
            asked = time.monotonic()
            match holder, mode:
                case "lock", "sync":
                    with saver.lock(THREAD_ID):
                        hold()
                case "lock", "async":
                    async with saver.alock(THREAD_ID):
                        await ahold()
                case "run", "sync":
                    graph.invoke({"count": 0}, config_for(THREAD_ID))
                case "run", "async":
                    await graph.ainvoke({"count": 0}, config_for(THREAD_ID))
    return holds
