"""The savers. Each method is one operation, which `twins` offers blocking and awaiting."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, Unpack
from uuid import UUID

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
)

from redis_saver import _official
from redis_saver._connected import Connected
from redis_saver._entropy import random_bits
from redis_saver._files.archives import archive_at
from redis_saver._format.keys import thread_name
from redis_saver._format.serializer import Serializer
from redis_saver._io.call_styles import twins
from redis_saver._io.effects import Op, either
from redis_saver._langgraph.configs import config_of
from redis_saver._langgraph.private import Transcript, TranscriptRef
from redis_saver._langgraph.stopping import bubbling
from redis_saver._locks import blocks, renewer
from redis_saver._options import (
    DEFAULT_LEASE,
    DEFAULT_MAX_HOLD,
    DEFAULT_TIMEOUT,
    Duration,
    LockOptions,
    OnBusy,
    Options,
    SaverOptions,
)
from redis_saver._scripts import reading, writing
from redis_saver._telemetry import Audit
from redis_saver._threads import finding, health, retention
from redis_saver._threads.archiving import Archivist
from redis_saver._threads.metadata import merge
from redis_saver._threads.run_ids import delete_for_runs
from redis_saver._threads.snapshots import Restore
from redis_saver._turns.contract import Contract
from redis_saver._turns.lock_blocks import Block
from redis_saver._turns.turn import Turn
from redis_saver.info import LockInfo, ThreadInfo, ThreadStatus

ThreadId = object
"""A string, or an id that `str` makes one of, such as an int or a UUID."""
Statuses = ThreadStatus | Iterable[ThreadStatus] | None


class Saver(Connected, BaseCheckpointSaver[str]):
    """All that `RedisSaver` and `AsyncRedisSaver` do. Either serves both call styles."""

    # Outside `__dict__`, which a bound saver shares with its original.
    __slots__ = ("_bound_turn",)
    _bound_turn: Turn
    _defaults: ClassVar[SaverOptions] = {}

    def __init__(self, client: Any = None, **arguments: Unpack[_official.Arguments]) -> None:
        """Use a redis-py client, which is never closed, or a URL. Nothing connects yet."""
        sources, options = _official.translate(client, arguments)
        Connected.__init__(self, *sources, options=Options.parse(self._defaults | options))
        BaseCheckpointSaver.__init__(self, serde=options.get("serde"))
        self._wrapped_serde = Serializer(self.serde)
        self.serde = self._wrapped_serde.serde
        if (location := options.get("archive")) is not None:
            self._session.archive = archive_at(location)
            self._session.archivist = Archivist(self._session.archive, self._wrapped_serde)

    @property
    def _turn(self) -> Turn | None:
        return getattr(self, "_bound_turn", None)

    def _bound_to(self, turn: Turn) -> Self:
        """Return a twin of the saver, whose writes to the turn's thread are the turn's."""
        bound = object.__new__(type(self))
        bound.__dict__, bound._bound_turn = self.__dict__, turn
        return bound

    @property
    def _contract(self) -> Contract:
        return Contract(self._session, self._serializer, self._turn)

    @property
    def _serializer(self) -> Serializer:
        # LangGraph makes shallow copies of a saver and gives them another `serde`.
        if self._wrapped_serde.serde is not self.serde:
            self._wrapped_serde = Serializer(self.serde)
            self.serde = self._wrapped_serde.serde
        return self._wrapped_serde

    def _setup(self) -> Op[None]:
        """Check the connection now rather than on first use. Calling this is optional."""
        return health.setup(self._session)

    setup, asetup = twins(_setup)

    def _let_go(self) -> None:
        self._session.cache.clear()
        renewer.end_when_idle()

    # LangGraph's contract

    def get_next_version(self, current: Any, channel: None) -> Any:
        """Count up in the form of LangGraph's own savers, so that threads can move between them."""
        # A subgraph in exit mode ignores a drain, but comes here after each step.
        if (turn := self._turn) and (error := turn.why_stopped()):
            raise bubbling(error)
        if isinstance(current, int | float):
            return current + 1 + random_bits(20)
        count = 0 if current is None else int(current.partition(".")[0])
        return f"{count + 1:032}.{random_bits(32):08x}"

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._driver.run(self._contract.get_tuple(config, blocking=True))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await self._driver.arun(self._contract.get_tuple(config, blocking=False))

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        config, filter = _official.narrowed(config, filter)
        return self._driver.iterate(self._contract.list(config, filter, before, limit))

    def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        config, filter = _official.narrowed(config, filter)
        return self._driver.aiterate(self._contract.list(config, filter, before, limit))

    def _put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> Op[RunnableConfig]:
        return self._contract.put(config, checkpoint, metadata, new_versions)

    put, aput = twins(_put)

    def _put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> Op[None]:
        return self._contract.put_writes(config, writes, task_id, task_path)

    put_writes, aput_writes = twins(_put_writes)

    def _get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Op[Mapping[str, DeltaChannelHistory]]:
        return self._contract.delta_history(config, channels)

    get_delta_channel_history, aget_delta_channel_history = twins(_get_delta_channel_history)

    def _get_transcript(self, *, config: RunnableConfig, ref: TranscriptRef) -> Op[Transcript]:
        return self._contract.transcript(config, ref)

    get_transcript, aget_transcript = twins(_get_transcript)

    def _delete_thread(self, thread_id: ThreadId) -> Op[None]:
        """Delete the thread, also if it is locked or damaged. A run on it gets an error."""
        yield from retention.erase(self._session, self._session.thread(thread_id))

    delete_thread, adelete_thread = twins(_delete_thread)

    def _delete_for_runs(self, run_ids: Sequence[str | UUID]) -> Op[None]:
        """Delete the checkpoints with these `run_id`s. A copy of their thread stays whole."""
        return delete_for_runs(self._session, self._serializer, run_ids)

    delete_for_runs, adelete_for_runs = twins(_delete_for_runs)

    def _copy_thread(self, source_thread_id: ThreadId, target_thread_id: ThreadId) -> Op[None]:
        """Copy a thread with all its history. `ConflictError` if the target exists."""
        source, target = map(self._session.thread, (source_thread_id, target_thread_id))
        restore = Restore(self._session, target, self._serializer)
        with Audit("import", target.id) as imported, Audit("export", source.id) as exported:
            existed = yield from restore.copy_from(source, as_new=True, is_copy=True)
            exported.skip_unless(existed)
            imported.skip_unless(existed)

    copy_thread, acopy_thread = twins(_copy_thread)

    def _prune(
        self,
        thread_ids: Sequence[ThreadId],
        *,
        strategy: str = "keep_latest",
        keep_last: int | None = None,
        keep_turns: int | None = None,
        max_results: int | None = None,
    ) -> Op[None]:
        """Keep each namespace's latest checkpoint, or what a saver with these options would keep.

        `max_results`, which langgraph-checkpoint-redis takes, has no effect.
        """
        limits = SaverOptions(keep_last=keep_last, keep_turns=keep_turns)
        return retention.prune(self._session, self._serializer, thread_ids, strategy, limits)

    prune, aprune = twins(_prune)

    def _get_channel_values(
        self,
        thread_id: ThreadId,
        checkpoint_ns: str = "",
        checkpoint_id: str = "",
        channel_versions: object = None,
    ) -> Op[dict[str, Any]]:
        """Return a checkpoint's stored values, or `{}`. This is for langgraph-checkpoint-redis."""
        config = config_of(thread_name(thread_id), checkpoint_ns, checkpoint_id)
        saved: CheckpointTuple | None = yield either(self, "get_tuple", config)
        return saved.checkpoint["channel_values"] if saved else {}

    get_channel_values, aget_channel_values = twins(_get_channel_values)

    # Locks and versions

    @contextlib.contextmanager
    def lock(
        self,
        thread_id: ThreadId,
        *,
        on_busy: OnBusy = "enqueue",
        timeout: Duration | None = DEFAULT_TIMEOUT,
        lease: Duration = DEFAULT_LEASE,
        max_hold: Duration | None = DEFAULT_MAX_HOLD,
    ) -> Iterator[None]:
        """Hold the lock that `exclusive` uses. Runs and writes inside the block use it too."""
        options = LockOptions.parse(on_busy, timeout, lease, max_hold)
        block = Block(self._session, self._session.thread(thread_id), options)
        held = self._driver.run(block.enter(blocking=True))
        try:
            with blocks.inside(held):
                yield
        except BaseException:
            self._driver.run(block.leave(failed=True))
            raise
        self._driver.run(block.leave(failed=False))

    @contextlib.asynccontextmanager
    async def alock(
        self,
        thread_id: ThreadId,
        *,
        on_busy: OnBusy = "enqueue",
        timeout: Duration | None = DEFAULT_TIMEOUT,
        lease: Duration = DEFAULT_LEASE,
        max_hold: Duration | None = DEFAULT_MAX_HOLD,
    ) -> AsyncIterator[None]:
        options = LockOptions.parse(on_busy, timeout, lease, max_hold)
        block = Block(self._session, self._session.thread(thread_id), options)
        held = await self._driver.arun(block.enter(blocking=False))
        try:
            with blocks.inside(held):
                yield
        except BaseException:
            await self._driver.arun(block.leave(failed=True))
            raise
        await self._driver.arun(block.leave(failed=False))

    def _cancel(self, thread_id: ThreadId, rollback: bool = False) -> Op[bool]:
        """Stop the holder of the thread's lock, in any process. Returns whether there was one."""
        thread = self._session.thread(thread_id)
        with Audit("rollback" if rollback else "cancel", thread.id) as audit:
            reply = yield from writing.cancel(self._session, thread, rollback=rollback)
            audit.skip_unless(reply.stopped)
        return reply.stopped

    cancel, acancel = twins(_cancel)

    def _lock_info(self, thread_id: ThreadId) -> Op[LockInfo | None]:
        """Tell who holds the thread's lock and how many wait. Return `None` if it is free."""
        [reply] = yield from reading.info(self._session, self._session.thread(thread_id))
        return finding.lock_in(reply)

    lock_info, alock_info = twins(_lock_info)

    def _version(self, thread_id: ThreadId) -> Op[str]:
        """Return a string that changes with every write, or "0" if there is no such thread."""
        return (yield from reading.info(self._session, self._session.thread(thread_id)))[0].version

    version, aversion = twins(_version)

    # Finding and retaining threads

    def list_threads(
        self,
        prefix: str = "",
        *,
        status: Statuses = None,
        metadata: Mapping[str, Any] | None = None,
        idle_for: Duration | None = None,
        limit: int | None = None,
        after: str | None = None,
    ) -> Iterator[ThreadInfo]:
        """List threads, the last written first. `after` is the `cursor` that ended a page."""
        return self._driver.iterate(
            finding.list_threads(
                self._session, self._serializer, prefix, status, metadata, idle_for, limit, after
            )
        )

    def alist_threads(
        self,
        prefix: str = "",
        *,
        status: Statuses = None,
        metadata: Mapping[str, Any] | None = None,
        idle_for: Duration | None = None,
        limit: int | None = None,
        after: str | None = None,
    ) -> AsyncIterator[ThreadInfo]:
        return self._driver.aiterate(
            finding.list_threads(
                self._session, self._serializer, prefix, status, metadata, idle_for, limit, after
            )
        )

    def _thread_info(self, thread_id: ThreadId) -> Op[ThreadInfo | None]:
        """Describe a thread without loading its state or renewing its TTL."""
        return finding.thread_info(self._session, self._session.thread(thread_id), self._serializer)

    thread_info, athread_info = twins(_thread_info)

    def _set_metadata(self, thread_id: ThreadId, metadata: Mapping[str, Any]) -> Op[dict[str, Any]]:
        """Merge JSON data into the thread's metadata, and return it all. `None` removes a key."""
        return merge(self._session, self._serializer, self._session.thread(thread_id), metadata)

    set_metadata, aset_metadata = twins(_set_metadata)

    def _delete_threads(self, prefix: str) -> Op[int]:
        """Delete every thread whose id starts with `prefix`, and return how many there were."""
        return retention.delete_by_prefix(self._session, prefix)

    delete_threads, adelete_threads = twins(_delete_threads)

    def _set_ttl(self, thread_id: ThreadId, ttl: Duration | None) -> Op[None]:
        """Give the thread its own idle time, whoever writes it. `None` returns to the saver's."""
        return retention.set_ttl(self._session, self._session.thread(thread_id), ttl)

    set_ttl, aset_ttl = twins(_set_ttl)

    def _pin(self, thread_id: ThreadId) -> Op[None]:
        """Keep the thread from expiring until `unpin`."""
        return retention.set_pinned(self._session, self._session.thread(thread_id), True)

    pin, apin = twins(_pin)

    def _unpin(self, thread_id: ThreadId) -> Op[None]:
        """Let the thread expire again, counting from now."""
        return retention.set_pinned(self._session, self._session.thread(thread_id), False)

    unpin, aunpin = twins(_unpin)


class RedisSaver(Saver):
    """A LangGraph checkpointer on plain Redis, for blocking code."""


class AsyncRedisSaver(Saver):
    """A LangGraph checkpointer on plain Redis, for asyncio code."""

    def setup(self) -> Awaitable[None]:  # type: ignore[override]
        """Check the connection. In async code, await this to learn the outcome."""
        return _official.awaited_or_not(super().setup, self.asetup)


class ShallowRedisSaver(RedisSaver):
    """A `RedisSaver` that keeps only the latest checkpoint."""

    _defaults: ClassVar[SaverOptions] = {"keep_last": 1}


class AsyncShallowRedisSaver(AsyncRedisSaver):
    """An `AsyncRedisSaver` that keeps only the latest checkpoint."""

    _defaults: ClassVar[SaverOptions] = {"keep_last": 1}
