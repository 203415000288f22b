"""Carries out LangGraph's batches as its own stores do: the reads first, then the writes."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from langgraph.store.base import GetOp, ListNamespacesOp, PutOp, SearchOp

from redis_saver._io.effects import Op
from redis_saver._items import searching, writing
from redis_saver._items.backend import Backend
from redis_saver._telemetry import Audit, is_auditing

_READERS: dict[type, Callable[[Backend, Any], Op[list[Any]]]] = {
    GetOp: searching.get,
    SearchOp: searching.search,
    ListNamespacesOp: searching.list_namespaces,
}


def run(backend: Backend, given: Iterable[Any]) -> Op[list[Any]]:
    ops = list(given)
    positions: dict[tuple[type, bool], list[int]] = {}
    for position, op in enumerate(ops):
        positions.setdefault(_kind_of(op), []).append(position)
    results: list[Any] = [None] * len(ops)
    puts = [ops[position] for position in positions.pop((PutOp, False), ())]
    for (kind, _), alike in positions.items():
        found = yield from _READERS[kind](backend, [ops[position] for position in alike])
        for position, result in zip(alike, found, strict=True):
            results[position] = result
    if puts:
        write = _write(backend, puts)
        yield from _audited(write, puts) if is_auditing() else write
    return results


def _write(backend: Backend, puts: list[PutOp]) -> Op[None]:
    yield from writing.apply(backend, (yield from writing.prepare(backend, puts)))


def _audited(write: Op[None], puts: list[PutOp]) -> Op[None]:
    with ExitStack() as audits:
        for put in puts:
            if put.value is None:
                audits.enter_context(Audit("delete_item", None, namespace=put.namespace))
        yield from write


def _kind_of(op: object) -> tuple[type, bool]:
    if type(op) is not PutOp and type(op) not in _READERS:
        raise TypeError(f"A batch takes LangGraph's store operations, not {type(op)}.")
    return type(op), type(op) is GetOp and bool(op.refresh_ttl)
