"""Reading one checkpoint, and turning a script's reply into LangGraph's tuples."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from redis_saver._graph import runs
from redis_saver._io.faults import damaged
from redis_saver._io.requests import Op
from redis_saver._ops import health
from redis_saver._ops.refusals import refusal
from redis_saver._ops.state import Run
from redis_saver._ops.store import Reply, Store
from redis_saver._storage import keys
from redis_saver._storage.keys import Thread
from redis_saver._storage.memory import Memory
from redis_saver._storage.nodes import Node, assemble
from redis_saver._storage.packing import DamageError
from redis_saver._storage.records import CheckpointRecord, Manifest, Write, merge_writes
from redis_saver._storage.serializer import Serializer
from redis_saver._storage.values import Value, Values


@contextlib.contextmanager
def reporting_damage(thread: Thread) -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        raise damaged(thread.id, str(error)) from error


def config_of(thread_id: str, ns: str, checkpoint_id: str) -> RunnableConfig:
    place = {"thread_id": thread_id, "checkpoint_ns": ns, "checkpoint_id": checkpoint_id}
    return {"configurable": place}


class Page:
    """The checkpoints and nodes of one reply, together with the nodes that were not asked for."""

    def __init__(self, thread: Thread, reply: Reply, had: Mapping[str, Node]) -> None:
        self.thread = thread
        self.reply = reply
        self.found: list[dict[str, Any]] = reply.get("found", [])
        self._known = dict(had)
        at = map(reply.payloads.__getitem__, reply.get("node_at", ()))
        self._payloads = dict(zip(reply.get("node_ids", ()), at, strict=True))

    def node(self, node_id: str) -> Node:
        return self._known.get(node_id) or assemble(node_id, self._payloads, self._known)

    def record(self, found: Mapping[str, Any]) -> CheckpointRecord:
        with reporting_damage(self.thread):
            return CheckpointRecord.unpack(self.reply.payloads[found["body"]])

    def writes(self, found: Mapping[str, Any]) -> list[Write]:
        with reporting_damage(self.thread):
            return merge_writes(self.reply.payloads[position] for position in found["writes"])

    def manifest(self, record: CheckpointRecord) -> Manifest:
        with reporting_damage(self.thread):
            return Manifest.of(record, self.node)

    def load(self, values: Values, value: list[Any]) -> Any:
        with reporting_damage(self.thread):
            return values.load(Value.from_record(value, self.node))

    def learn(self, values: Values, value: Value) -> None:
        """Loads a list only so that its items are recognised when it is stored again."""
        with reporting_damage(self.thread):
            values.load(value, note=True)

    def to_tuple(
        self,
        found: Mapping[str, Any],
        record: CheckpointRecord,
        manifest: Manifest,
        values: Values,
        *,
        note: bool = False,
    ) -> CheckpointTuple:
        serializer, thread_id = values.serializer, self.thread.id
        checkpoint: Any = {"id": record.id, **record.bookkeeping}
        if record.other_fields:
            checkpoint.update(serializer.load(record.other_fields))
        with reporting_damage(self.thread):
            checkpoint["channel_values"] = {
                name: values.load(value, note=note) for name, value in manifest.values.items()
            }
        return CheckpointTuple(
            config_of(thread_id, record.ns, record.id),
            checkpoint,
            serializer.load(record.metadata),
            config_of(thread_id, record.ns, record.parent_id) if record.parent_id else None,
            [(w.task_id, w.channel, self.load(values, w.value)) for w in self.writes(found)],
        )


def read_page(
    store: Store,
    thread: Thread,
    request: dict[str, Any],
    had: Mapping[str, Node] | None = None,
    *,
    script: str = "read",
    about: Mapping[str, Any] | None = None,
) -> Op[Page]:
    """`had` are nodes that need not be sent. Without it, values are not read at all."""
    if had is not None:
        request.update(values=True, have=" ".join(had))
    reply = yield from store.call(script, thread, request, about=about)
    return Page(thread, reply, had or {})


def namespace_of(settings: Mapping[str, Any]) -> str:
    ns = settings.get("checkpoint_ns")
    return "" if ns is None else str(ns)


def get_tuple(
    store: Store, serializer: Serializer, config: RunnableConfig
) -> Op[CheckpointTuple | None]:
    settings = runs.configurable(config)
    thread = store.thread(settings.get("thread_id"))
    ns, checkpoint_id = namespace_of(settings), settings.get("checkpoint_id")
    memory = store.cache.get(thread.id, serializer.reader)
    run = runs.run_of_read(config, store, thread, memory)
    if run:
        memory = run.memory
        if run.lease and run.lease.loss:
            raise run.lease.loss
    request: dict[str, Any] = {"refresh": store.options.refresh_on_read or None}
    if as_of := settings.get(runs.AS_OF):
        request.update(keys=[as_of[0]], as_of=as_of[1])
    elif checkpoint_id:
        request["keys"] = [keys.checkpoint_key(ns, str(checkpoint_id))]
    else:
        request.update(ns=keys.namespace_key(ns), limit=1)
    about = {"namespace": ns, "checkpoint_id": checkpoint_id}
    page = yield from read_page(store, thread, request, memory.latest, about=about)
    if run and not run.base:
        reply = page.reply
        run.base = {"base": reply["version"], "read_at": reply["now"]}
        run.base["deleted"] = reply.get("deleted")
    if not store.server_checked:
        yield from health.warn_once(store, thread.keys[0])
    if page.found:
        return _load(store, serializer, page, memory, run)
    if run and checkpoint_id:
        # LangGraph would start from empty state, and that would become the latest.
        raise refusal("pruned", thread.id)
    return None


def _load(
    store: Store, serializer: Serializer, page: Page, memory: Memory, run: Run | None
) -> CheckpointTuple:
    found = page.found[0]
    record = page.record(found)
    manifest = page.manifest(record)
    saved = page.to_tuple(found, record, manifest, Values(serializer, memory), note=bool(run))
    key = keys.key_at(found["place"])
    if run:
        run.note_manifest(key, manifest)
        if run.turn and run.turn.progress:
            saved = run.turn.progress.adjust(saved, key, keys.revision_at(found["place"]))
    note_handed_out(store, key, record)
    if run and not record.ns:
        memory.pending.clear()
    memory.note_checkpoint(manifest.nodes(), is_root=not record.ns)
    store.cache.keep(page.thread.id, serializer.reader, memory)
    return saved


def note_handed_out(store: Store, key: str, record: CheckpointRecord) -> None:
    """Its reader will ask for its delta history, and must not get an empty one if it is pruned."""
    if any(record.chains.values()):
        store.handed_out.append(key)
