"""Judges a run by its journal and by what Redis holds. It writes nothing."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from chaos import graph, journal
from chaos.checker import holders, leaks, outcomes, stored, turns
from redis_saver import RedisSaver


class Problem(NamedTuple):
    kind: str
    thread: str
    detail: str


@dataclass
class Verdict:
    problems: list[Problem] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    outcomes: Counter[str] = field(default_factory=Counter)


def check(path: Path, servers: Any, patience: float) -> Verdict:
    """`patience` is how long the locks and places in line of killed workers may take to lapse."""
    verdict = Verdict()
    by_thread: dict[str, list[journal.Record]] = defaultdict(list)
    for record in journal.read(path):
        by_thread[record.request.thread].append(record)
        verdict.outcomes[record.outcome] += 1
    with RedisSaver.from_conn_string(servers.url) as saver, servers.client() as client:
        for thread, detail in leaks.find(saver, client, by_thread, patience):
            verdict.problems.append(Problem("leak", thread, detail))
        graphs = {channel: graph.build(saver, channel) for channel in graph.CHANNELS}
        for thread, records in by_thread.items():
            _check_thread(verdict, graphs[records[0].request.channel], client, thread, records)
    return verdict


def _check_thread(
    verdict: Verdict, reader: Any, client: Any, thread: str, records: list[journal.Record]
) -> None:
    found = [*outcomes.check(records)]
    try:
        held = stored.load(reader, thread)
    except Exception as error:
        found.append(("unreadable", repr(error)))
    else:
        found += turns.check(records, held.states)
        found += holders.check(records, held.states[-1], held.written)
        found += stored.check_counts(client, reader.checkpointer, thread)
        verdict.counts["Checkpoints loaded"] += held.checkpoints
        verdict.counts["Turns resumed by a repeat"] += turns.resumed(held.states[-1])
    verdict.counts["Threads"] += 1
    verdict.counts["Acknowledged turns"] += len({r.request.id for r in records if r.acknowledged})
    verdict.problems += [Problem(kind, thread, detail) for kind, detail in found]
