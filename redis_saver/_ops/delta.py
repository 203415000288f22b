"""The history of delta channels: the writes since the last snapshot, along the parent chain."""

from collections.abc import Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import DeltaChannelHistory

from redis_saver._graph import runs
from redis_saver._io.requests import Op
from redis_saver._ops.read import namespace_of, read_page
from redis_saver._ops.refusals import refusal
from redis_saver._ops.store import Store
from redis_saver._storage import keys
from redis_saver._storage.keys import Thread
from redis_saver._storage.memory import Memory
from redis_saver._storage.records import CheckpointRecord, Write
from redis_saver._storage.serializer import Serializer
from redis_saver._storage.values import Values

_FIRST_PAGE, _LARGEST_PAGE = 64, 512
_VALUES_PER_CALL = 1000


def channel_history(
    store: Store, serializer: Serializer, config: RunnableConfig, channels: Sequence[str]
) -> Op[dict[str, DeltaChannelHistory]]:
    if not channels:
        return {}
    settings = runs.configurable(config)
    thread = store.thread(settings.get("thread_id"))
    ns, checkpoint_id = namespace_of(settings), settings.get("checkpoint_id")
    key = keys.checkpoint_key(ns, str(checkpoint_id)) if checkpoint_id else None
    writes, seeds = yield from _walk(store, thread, ns, key, channels)

    run = runs.existing_run(settings, store, thread)
    memory = run.memory if run else store.cache.get(thread.id, serializer.reader)
    stored = [*seeds.values(), *(write.value for write in writes)]
    loaded = yield from _load(store, serializer, thread, memory, stored)
    history: dict[str, DeltaChannelHistory] = {channel: {"writes": []} for channel in channels}
    for channel, seed in zip(seeds, loaded, strict=False):
        history[channel]["seed"] = seed
    for write, value in zip(writes, loaded[len(seeds) :], strict=True):
        history[write.channel]["writes"].append((write.task_id, write.channel, value))
    return history


def _walk(
    store: Store, thread: Thread, ns: str, key: str | None, channels: Sequence[str]
) -> Op[tuple[list[Write], dict[str, list[Any]]]]:
    """The writes to replay, oldest first, and each channel's nearest stored value."""
    remaining = set(channels)
    writes: list[Write] = []
    seeds: dict[str, list[Any]] = {}
    child: CheckpointRecord | None = None
    limit, start = _FIRST_PAGE, key
    while True:
        request = {"ns": keys.namespace_key(ns), "key": key, "limit": limit, "writes": True}
        page = yield from read_page(store, thread, request, script="ancestors")
        for found in page.found:
            record = page.record(found)
            if child is not None:
                writes += [w for w in reversed(page.writes(found)) if w.channel in remaining]
                seeds.update({name: record.values[name] for name in remaining & set(record.values)})
                remaining -= seeds.keys()
                if not remaining:
                    return writes[::-1], seeds
            child = record
        if not (key := page.reply.get("next")):
            break
        limit = min(4 * limit, _LARGEST_PAGE)
    # A chain that ends early was pruned under the reader. Half a history must not pass as whole.
    if any(map(child.chains.get, remaining)) if child else start in store.handed_out:
        raise refusal("pruned", thread.id)
    return writes[::-1], seeds


def _load(
    store: Store, serializer: Serializer, thread: Thread, memory: Memory, stored: list[list[Any]]
) -> Op[list[Any]]:
    values, known = Values(serializer, memory), memory.replayed
    loaded, replayed = [], {}
    for start in range(0, len(stored), _VALUES_PER_CALL):
        batch = stored[start : start + _VALUES_PER_CALL]
        ids = [node_id for value in batch for node_id in value[2:]]
        had = {node_id: known[node_id] for node_id in ids if node_id in known}
        page = yield from read_page(store, thread, {"refs": " ".join(ids)}, had, script="values")
        if page.reply.status == "freed":
            raise refusal("pruned", thread.id)
        loaded += [page.load(values, value) for value in batch]
        replayed.update({node_id: page.node(node_id) for node_id in ids})
    memory.replayed = replayed
    return loaded
