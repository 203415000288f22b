"""Storing a task's writes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import WRITES_IDX_MAP

from redis_saver._format import keys
from redis_saver._format.records import pack_writes
from redis_saver._format.serializer import Serializer
from redis_saver._format.values import Values
from redis_saver._io.effects import Emit, Op
from redis_saver._langgraph import steps
from redis_saver._langgraph.configs import configurable, namespace_of
from redis_saver._scripts import writing
from redis_saver._threads import retention
from redis_saver._threads.holding import Batch, Route
from redis_saver._threads.storing import store_write, tagged
from redis_saver._threads.writer import Writer

_LOST_THE_THREAD = frozenset({"stopped", "busy", "conflict", "gone"})


def put_writes(
    writer: Writer,
    serializer: Serializer,
    config: RunnableConfig,
    writes: Sequence[tuple[str, Any]],
    task_id: str,
    task_path: str,
    *,
    for_queue: bool = False,
) -> Op[None]:
    """Store a task's writes at the checkpoint that `config` names.

    `for_queue` stops once they are serialised, and at each later `Route` of a `CommitQueue`.
    """
    settings = configurable(config)
    checkpoint_id = settings.get("checkpoint_id")
    if not checkpoint_id:
        raise ValueError("put_writes needs the checkpoint_id that the writes belong to.")
    if not writes:
        return
    ns = namespace_of(settings)
    writer.note_run_id(config.get("metadata") or {}, settings)
    values = Values(serializer, writer.cached)
    operation = _PutWrites(writer, values, ns, str(checkpoint_id), writes, task_id, task_path)
    if ns and writer.turn and operation.asks:
        root_id = (settings.get("checkpoint_map") or {}).get("")
        operation.under = root_id and keys.checkpoint_key("", root_id)
    # Under that limit, a call that waits can keep the one that it waits for from starting.
    operation.may_wait = writer.is_run and not config.get("max_concurrency")
    if for_queue:
        yield Emit([operation.prepare_for_queue()])
    yield from writer.writing(
        ns, serializer.reader, operation.perform(), operation.key, is_child=False
    )


class _PutWrites:
    """Takes one task's writes to Redis, along with the next commit if one is about to come."""

    def __init__(
        self,
        writer: Writer,
        values: Values,
        ns: str,
        checkpoint_id: str,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str,
    ) -> None:
        self.writer, self.ns, self.checkpoint_id = writer, ns, checkpoint_id
        self.values, self.writes, self.task_id, self.task_path = values, writes, task_id, task_path
        self.key = keys.checkpoint_key(ns, checkpoint_id)
        self.channels = [channel for channel, _ in writes]
        self.asks = steps.questions_asked(task_id, writes)
        self.under: str | None = None
        self.may_wait = self._is_queued = False
        self._prepared: Batch | Exception | None = None
        self.finishes = finishes = steps.finishes_task(task_id, self.channels)
        self.progress = None
        if progress := writer.progress:
            self.progress = progress.of_writes(self.key, task_id, self.channels, finishes=finishes)

    def prepare_for_queue(self) -> Route:
        self._prepared = self._prepare_or_fail()
        # On langgraph 1.2, a checkpoint waits even for the delta writes that come after it.
        self._is_queued = not self._is_awaited()
        return Route.QUEUE if self._is_queued else Route.POOL

    def perform(self) -> Op[None]:
        writer, batch = self.writer, self._prepared or self._prepare_or_fail()
        if isinstance(batch, Exception):
            writer.note_gap(self.ns, self.key, batch)
            raise batch
        is_stored = False
        if self._precedes_a_checkpoint():
            is_stored = yield from writer.hold.wait(batch, is_queued=self._is_queued)
        elif self._is_queued:
            yield Emit([Route.POOL])
        if not is_stored:
            yield from self._send(batch)
        yield from writer.withdraw_refused(self.key)

    def _prepare_or_fail(self) -> Batch | Exception:
        try:
            return self._prepare()
        except Exception as error:
            return error

    def _prepare(self) -> Batch:
        writer = self.writer
        slots = [
            (
                WRITES_IDX_MAP.get(channel, n),
                channel,
                store_write(writer, self.values, self.ns, channel, v),
            )
            for n, (channel, v) in enumerate(self.writes)
        ]
        refs = [(channel, piece) for _, channel, value in slots for piece in value.pieces]
        pieces = [piece for _, piece in refs]
        writer.cached.pending.append(pieces)
        task: writing.TaskWrites = {
            "key": self.key,
            "task": keys.task_key(self.key, self.task_id),
            "op": keys.quick_id(),
            "slots": list({slot for slot, _, _ in slots}),
            "refs": tagged(refs),
            "finishes": self.finishes,
            "superseded": False,
        }
        body = pack_writes(self.task_id, self.task_path, slots)
        return Batch(task, body, pieces, len(body) + sum([piece.size for piece in pieces]))

    def _precedes_a_checkpoint(self) -> bool:
        """Tell whether these are a node's ordinary writes, which LangGraph does not wait for."""
        is_answer = self.progress and self.progress.get("answered")
        is_late = self.key in self.writer.continued
        is_plain = steps.ends_a_node(self.task_id, self.channels)
        return self.may_wait and is_plain and not (is_answer or is_late or self._is_awaited())

    def _is_awaited(self) -> bool:
        """Tell whether LangGraph puts the next checkpoint only once these are stored."""
        specs = self.writer.specs.get(self.ns, {})
        return any(isinstance(specs.get(name), DeltaChannel) for name in self.channels)

    def _send(self, batch: Batch) -> Op[None]:
        writer, asks, ns = self.writer, self.asks, keys.namespace_key(self.ns)
        batch.task["superseded"] = self.key in writer.continued
        args: writing.PutWritesArgs = {
            **batch.task,
            "ns": ns,
            "asks": asks,
            "answers": writer.turn.answers if writer.turn and asks else None,
            "asked_at": {id: rev for id in asks if (rev := writer.asked.get(id))} if asks else None,
            "under": self.under,
            "progress": self.progress,
        }
        about = {
            "namespace": self.ns,
            "checkpoint_id": self.checkpoint_id,
            "writes": len(self.writes),
        }
        new_questions = [id for id in asks or () if not writer.asked.get(id)]
        writer.asked.update(dict.fromkeys(new_questions, 0))
        script = partial(writing.put_writes, args)
        reply = yield from writer.send(script, batch.body, batch.pieces, about, carrying=self.key)
        if reply.status in _LOST_THE_THREAD and self.key in writer.continued:
            # The run's next checkpoint holds these writes' effect, and its put decides the turn.
            return
        if reply.status != "ok":
            raise writer.refusal(reply)
        writer.asked.update(dict.fromkeys(new_questions, reply.rev))
        if reply.untidy or reply.wakes:
            yield from retention.tidy_after_write(writer.session, writer.thread, ns, reply)
