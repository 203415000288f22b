"""What `exclusive` costs on an idle thread, and how fast a busy one changes hands."""

from statistics import median, quantiles

import redis_saver

from .bench import Bench
from .conversation import build_graph, config_for, draw_turns
from .handover import handover_gaps
from .network import proxied
from .report import progress
from .savers import OURS, open_ours
from .speed import time_turns
from .workloads import SHORT

TURNS = 21


async def run(bench: Bench) -> None:
    trips, handovers = [], []
    for mode in bench.modes:
        progress(f"locks, {mode}")
        plain = await _round_trips(bench, mode, locked=False)
        locked = await _round_trips(bench, mode, locked=True)
        trips.append({"mode": mode, "plain": plain, "exclusive": locked})
        bench.report.target(f"extra round trips of exclusive: {mode}", locked - plain, at_most=2)

        timings = [await time_turns(bench, OURS, SHORT, mode) for _ in range(bench.rounds)]
        turn = median(timing.wall for timing in timings)
        for holder, label in (("lock", "lock to lock"), ("run", "node to node")):
            bench.redis.clear()
            gaps = handover_gaps(bench.redis.url, mode, holder)
            case = f"{label}, {mode}"
            handovers.append(
                {
                    "case": case,
                    "hand-overs": len(gaps),
                    "median_ms": median(gaps),
                    "p95_ms": quantiles(gaps, n=20)[-1],
                    "short_turn_ms": turn,
                }
            )
            bench.report.target(f"hand-over / short turn: {case}", median(gaps) / turn, at_most=1)
    bench.report.table('Round trips of a turn on an idle thread (durability="exit")', trips)
    bench.report.table("Hand-over to a waiter in another process", handovers)


async def _round_trips(bench: Bench, mode: str, *, locked: bool) -> int:
    turns = draw_turns(TURNS)
    counts = []
    bench.redis.clear()
    with proxied(bench.redis.url) as route:
        async with open_ours(route.url, mode) as source:
            graph = build_graph(source(), turns, mode)
            if locked:
                graph = redis_saver.exclusive(graph)
            for turn in turns:
                # In the other durability modes, timing decides which writes travel together.
                arguments = {"messages": [turn.question()]}, config_for("idle")
                if mode == "sync":
                    graph.invoke(*arguments, durability="exit")
                else:
                    await graph.ainvoke(*arguments, durability="exit")
                counts.append(route.take_counts().round_trips)
    return median(counts)
