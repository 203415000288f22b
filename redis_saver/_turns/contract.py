"""The calls of LangGraph's contract that belong to a writer, each taken to the right one."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
)

from redis_saver._format.keys import Thread
from redis_saver._format.serializer import Serializer
from redis_saver._io.effects import Op, T
from redis_saver._langgraph import loops
from redis_saver._langgraph.configs import configurable, is_of_a_run, namespace_of
from redis_saver._langgraph.private import PregelLoop, Transcript, TranscriptRef
from redis_saver._langgraph.resuming import answered_ids, without_discarded
from redis_saver._locks import blocks
from redis_saver._scripts.refusals import refusal
from redis_saver._scripts.session import Session
from redis_saver._threads import listing, read, task_writes, whole_state, write
from redis_saver._threads.writer import Writer
from redis_saver._turns import auditing, plain
from redis_saver._turns.commit_queue import CommitQueue
from redis_saver._turns.turn import Turn


class Contract(NamedTuple):
    """Finds the writer of each call. A saver that is bound to a `turn` uses that one's."""

    session: Session
    serializer: Serializer
    turn: Turn | None

    def get_tuple(self, config: RunnableConfig, *, blocking: bool) -> Op[CheckpointTuple | None]:
        session, serializer, turn = self
        thread = self._thread(config)
        if turn and (writer := self._of_turn(thread)):
            plain.note_other_call()
            return (
                yield from _as(
                    writer, config, turn.get_tuple(config, _starting_loop(writer, config))
                )
            )
        if block := blocks.held_lease(session, thread):
            block.seen = None
        cached = session.cache.get(thread.id, serializer.reader)
        writer = yield from plain.writer_of_read(config, session, thread, cached, blocking=blocking)
        if writer is None:
            return (yield from whole_state.get_tuple(session, serializer, config))
        auditing.begin_plain_call(writer, config)
        loop = _starting_loop(writer, config)
        if loop and not loop.is_nested:
            # LangGraph drops the error of a `@task` whose sibling asks, and no write may follow.
            loops.raise_at_exit(loop, lambda: writer.failure)
        is_answer = loop and not loop.is_nested and answered_ids(loop.input) is not None
        writer.may_create &= not is_answer
        saved = yield from _as(writer, config, read.get_tuple(session, serializer, config, writer))
        if is_answer and saved is None:
            # LangGraph would take the answer for the input of a new thread.
            raise writer.audited(refusal("unknown", thread.id))
        return without_discarded(loop, saved) if loop and saved else saved

    def list(
        self,
        config: RunnableConfig | None,
        filter: Mapping[str, Any] | None,
        before: RunnableConfig | None,
        limit: int | None,
    ) -> Op[None]:
        settings = configurable(config)
        op = listing.list_checkpoints(self.session, self.serializer, config, filter, before, limit)
        if is_of_a_run(settings):
            # On a replay, this is a subgraph's first read.
            thread = self._thread(config)
            if writer := self._of_turn(thread) or plain.join_run(settings, self.session, thread):
                _starting_loop(writer, config)
                return _as(writer, config, op)
        return op

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> Op[RunnableConfig]:
        writer = self._of_write(config, checkpoint["id"])
        return write.put(writer, self.serializer, config, checkpoint, metadata, new_versions)

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        path: str = "",
        *,
        for_queue: bool = False,
    ) -> Op[None]:
        writer = self._of_write(config)
        if progress := writer.progress:
            checkpoint_id = str(configurable(config).get("checkpoint_id"))
            writes = () if progress.is_as_read(checkpoint_id, task_id, writes) else writes
            progress.note_answers(task_id, writes)
        return task_writes.put_writes(
            writer, self.serializer, config, writes, task_id, path, for_queue=for_queue
        )

    def delta_history(
        self, config: RunnableConfig, channels: Sequence[str]
    ) -> Op[dict[str, DeltaChannelHistory]]:
        writer = self._known(config) if channels else None
        history = whole_state.channel_history(
            self.session, self.serializer, config, channels, writer
        )
        return _as(writer, config, history)

    def transcript(self, config: RunnableConfig, ref: TranscriptRef) -> Op[Transcript]:
        writer = self._known(config)
        op = whole_state.get_transcript(self.session, self.serializer, config, ref, writer)
        return _as(writer, config, op)

    def _thread(self, config: RunnableConfig | None) -> Thread:
        return self.session.thread(configurable(config).get("thread_id"))

    def _of_turn(self, thread: Thread) -> Writer | None:
        # A node can lend its saver to a graph on another thread.
        writer = self.turn.writer if self.turn else None
        return writer if writer and writer.thread.id == thread.id else None

    def _known(self, config: RunnableConfig) -> Writer | None:
        thread = self._thread(config)
        writer = self._of_turn(thread) or plain.known_writer(
            configurable(config), self.session, thread
        )
        return writer or plain.updating_writer(self.session, thread)

    def _of_write(self, config: RunnableConfig, checkpoint_id: str | None = None) -> Writer:
        thread, reader = self._thread(config), self.serializer.reader
        writer = self._of_turn(thread)
        return writer or plain.writer_of_write(config, self.session, thread, reader, checkpoint_id)


def _starting_loop(writer: Writer, config: RunnableConfig | None) -> PregelLoop | None:
    """Tell the writer about the graph that reads. Return its loop, if this is the first read."""
    reader, ns = loops.calling_reader(), namespace_of(configurable(config))
    if isinstance(reader, PregelLoop) and not writer.specs:
        loops.at_exit(reader, partial(setattr, writer, "has_exited", True))
    if reader:
        writer.specs[ns] = loops.specs_of(reader)
    if not (isinstance(reader, PregelLoop) and config is reader.checkpoint_config):
        return None
    loops.watch_steps(reader, ns, writer.turn.pausing if writer.turn else set())
    if ns:
        # LangGraph drops the error of a write if the subgraph then pauses.
        loops.raise_at_exit(reader, partial(writer.failure_in, ns))
    loops.free_at_exit(reader)
    loops.route_commits(reader, CommitQueue)
    return reader


def _as(writer: Writer | None, config: RunnableConfig | None, op: Op[T]) -> Op[T]:
    return writer.reading(namespace_of(configurable(config)), op) if writer else op
