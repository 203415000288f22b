"""Every acknowledged turn is in its thread, once and in order."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from chaos.graph import STEPS, Entry
from chaos.journal import Record


def check(records: Sequence[Record], states: Sequence[list[Entry]]) -> Iterator[tuple[str, str]]:
    final = states[-1]
    for record in records:
        if record.acknowledged:
            yield from _check_acknowledged(record, final)
    yield from _check_sequence(final)
    yield from _check_withdrawn(records, final)
    for older, newer in pairwise(states):
        if newer[: len(older)] != older:
            dropped = next(e for n, e in enumerate(older) if newer[n : n + 1] != [e])
            yield "forked", f"a later checkpoint lacks {dropped.request} {dropped.step}"


def _check_acknowledged(record: Record, final: list[Entry]) -> Iterator[tuple[str, str]]:
    """The thread starts with what was returned. That also puts a later request behind it."""
    request, start = record.request, final[: len(record.result)]
    own = [(request.id, step) for step in STEPS]
    if [entry.id for entry in start] != record.result:
        yield "lost", f"the thread does not start with what {request.name} returned"
    elif [(entry.request, entry.step) for entry in start[-len(own) :]] != own:
        yield "lost", f"what {request.name} returned does not end with its own whole turn"


def _check_sequence(final: list[Entry]) -> Iterator[tuple[str, str]]:
    """A turn that was cut short may lack its last steps, and nothing else."""
    for (request, step), count in Counter((e.request, e.step) for e in final).items():
        if count > 1:
            yield "duplicated", f"{request} {step} is there {count} times"
    for request, entries in groupby(final, lambda entry: entry.request):
        steps = tuple(entry.step for entry in entries)
        if steps != STEPS[: len(steps)]:
            yield "disordered", f"{request} has the steps {', '.join(steps)} in a row"


def _check_withdrawn(records: Sequence[Record], final: list[Entry]) -> Iterator[tuple[str, str]]:
    present = {(entry.request, entry.attempt) for entry in final}
    for record in records:
        request = record.request
        rejected = request.is_locked and record.outcome == "ThreadBusyError"
        if (rejected or record.outcome == "rolled back") and (
            (request.id, request.attempt) in present
        ):
            yield "not undone", f"{request.name} ended in {record.outcome} but is in the thread"


def resumed(final: list[Entry]) -> int:
    """How many turns were begun by one attempt and carried on by another."""
    turns = groupby(final, lambda entry: entry.request)
    return sum(len({entry.attempt for entry in entries}) > 1 for _, entries in turns)
