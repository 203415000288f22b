"""Reading a thread with ten times the history and a state of the same size."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver

from ..bench import Bench
from ..conversation import config_for
from ..report import progress
from ..savers import Source, open_cold, open_ours
from ..workloads import Player, Workload

# Old messages are removed, so both threads end with 40 of them.
WORKLOADS = (Workload("brief", 1, 24, window=40), Workload("tenfold", 1, 240, window=40))
SAMPLES_A_ROUND = 30

Read = Callable[[BaseCheckpointSaver[Any], RunnableConfig], object]
READS: dict[str, Read] = {
    "latest checkpoint": lambda saver, config: saver.get_tuple(config),
    "page of 10": lambda saver, config: list(saver.list(config, limit=10)),
}


async def run(bench: Bench) -> None:
    progress("scale, history")
    bench.redis.clear()
    url = bench.redis.url
    rows = []
    samples = SAMPLES_A_ROUND * bench.rounds
    cold_reads = len(WORKLOADS) * (1 + len(READS) * samples)
    async with open_ours(url, "sync") as warm, open_cold(url, "sync", cold_reads) as cold:
        for workload in WORKLOADS:
            player = Player(workload, warm, "sync")
            await player.play()
            await player.check(cold)
        for name, read in READS.items():
            for cache, source in (("cold", cold), ("warm", warm)):
                brief, tenfold = _median_ms(read, source, samples)
                case, ratio = f"{name}, {cache} cache", tenfold / brief
                times = {
                    f"{WORKLOADS[0].turns} turns": brief,
                    f"{WORKLOADS[1].turns} turns": tenfold,
                }
                rows.append({"read": case, **times, "ratio": ratio})
                bench.report.target(f"time at 10x the history: {case}", ratio, at_most=1.2)
    bench.report.table("Milliseconds to read a thread of 40 messages", rows)


def _median_ms(read: Read, source: Source, samples: int) -> list[float]:
    times: dict[str, list[float]] = {name: [] for w in WORKLOADS for name in w.conversations}
    for _ in range(samples):
        for thread_id, taken in times.items():
            saver, config = source(), config_for(thread_id)
            began = time.perf_counter()
            read(saver, config)
            taken.append(1000 * (time.perf_counter() - began))
    return [median(taken) for taken in times.values()]
