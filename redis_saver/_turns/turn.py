"""A turn: one call of an exclusive graph. It owns the lease, the graph's run and the reader."""

import asyncio
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

from langchain_core.runnables import RunnableConfig, RunnableLambda
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.errors import GraphDrained
from langgraph.runtime import RunControl
from langgraph.types import StateSnapshot

from redis_saver._format import keys
from redis_saver._format.serializer import Serializer
from redis_saver._io.effects import Either, Op, Shield, either
from redis_saver._langgraph import chunks, configs, loops, results, resuming
from redis_saver._langgraph.private import CHECKPOINTER, RUNTIME, PregelLoop, merge_configs
from redis_saver._langgraph.stopping import Bubbling, StoppableControl, Watch
from redis_saver._locks import blocks
from redis_saver._locks.lease import Lease
from redis_saver._options import PER_CALL_OPTIONS, text_option
from redis_saver._scripts import lock
from redis_saver._scripts.reading import Found, Read
from redis_saver._scripts.refusals import refusal
from redis_saver._scripts.session import Session
from redis_saver._threads import read, retention
from redis_saver._threads.writer import TurnFacts, Writer
from redis_saver._turns import keyed, rivals, unfinished
from redis_saver._turns.answers import Answering
from redis_saver._turns.generators import current_caller
from redis_saver._turns.invocation import Invocation
from redis_saver._turns.repeats import Repeat
from redis_saver._turns.stream_driver import ClosedError, StreamDriver
from redis_saver.errors import ConflictError, RedisSaverError, StorageUnavailableError

_END = object()


class Turn:
    """Takes the lock, runs the graph and lets go, all in `play`, which its stream_driver drives."""

    def __init__(
        self,
        invocation: Invocation,
        stream_driver: StreamDriver,
        session: Session,
        serializer: Serializer,
        bind_saver: Callable[["Turn"], Any],
    ) -> None:
        self._invocation, self._session, self._serializer = invocation, session, serializer
        self._thread = thread = session.thread(invocation.settings.get("thread_id"))
        self._caller = weakref.ref(current_caller())
        block = blocks.held_lease(session, thread)
        self._block_queue = rivals.BlockQueue(block) if block and not invocation.claim else None
        lent = invocation.claim.lease if invocation.claim else block
        self.lease, self.is_borrowing = (
            lent or Lease(session, thread, invocation.options),
            bool(lent),
        )
        self.stream_driver, self.outer = stream_driver, rivals.calling_turn()
        self._facts = facts = TurnFacts(
            invocation.claim.run_id if invocation.claim else keys.random_id(), self.lease
        )
        facts.answers = resuming.answered_ids(invocation.input)
        cached, is_run = (
            session.cache.get(thread.id, serializer.reader),
            invocation.arguments is not None,
        )
        self.writer = Writer(session, thread, cached, is_run=is_run, turn=facts)
        self.writer.outer = self.outer.writer if self.outer else None
        stream_driver.stored_questions = self.writer.asked
        self._as_of: read.AsOf | None = None
        self._repeat: Repeat | None = None
        self._replay: tuple[PregelLoop, CheckpointTuple] | None = None
        self._began_at: str | None = None
        self._has_paused = self._is_undisturbed = False
        self._answering = Answering(facts, serializer)
        outer_control = getattr(invocation.settings.get(RUNTIME), "control", None)
        control = (invocation.arguments or {}).get("control") or outer_control or RunControl()
        self._control = StoppableControl.given_to(control)
        self._bind(bind_saver(self))

    def _bind(self, saver: Any) -> None:
        """Make the graph's writes come to this turn, and let its nodes find it."""
        invocation = self._invocation
        # The options must reach neither checkpoint metadata nor the graphs that nodes call.
        invocation.config = configs.blanked(invocation.config, invocation.merged, PER_CALL_OPTIONS)
        invocation.config["configurable"][rivals.TURN] = self
        invocation.graph.checkpointer = saver
        if CHECKPOINTER in invocation.settings:
            invocation.config["configurable"][CHECKPOINTER] = saver

    def _unbind(self) -> None:
        """Break the cycles of `_bind`, which would keep input and cache until a full collection."""
        self._invocation.config = self._invocation.graph.checkpointer = None

    def why_stopped(self) -> RedisSaverError | None:
        """Return the error after which the run must start no further node."""
        failure = self.writer.failure
        return self.lease.loss or (failure if isinstance(failure, RedisSaverError) else None)

    def on_loss(self) -> None:
        self.stream_driver.interrupt()

    def on_wanted(self) -> None:
        self.stream_driver.give_way_if_left()

    def is_left(self) -> bool:
        return self.stream_driver.is_left and not self.is_borrowing

    def play(self) -> Op[str]:
        """Return "ok", or "repeat" if an earlier call with its key had done the work."""
        try:
            grant = yield from self._take_lock()
            if grant.status == "ok":
                yield from self._hold(grant)
            if grant.keyed and (grant.status == "repeat" or self._is_stored_update(grant.keyed)):
                yield from self._give_first_result(grant.keyed)
            return grant.status
        finally:
            if self._block_queue:
                self._block_queue.leave()
            self._unbind()

    def _take_lock(self) -> Op[lock.Grant]:
        invocation, facts, claim = self._invocation, self._facts, self._invocation.claim
        terms, on_busy = invocation.terms(), invocation.options.on_busy
        request = lock.Request(**terms, id=facts.id, on_busy=on_busy, keyed=None, seen=None)
        self._answering.hides_stored = request["kind"] == "input"
        if claim:
            facts.keyed, request["seen"] = claim.keyed, self.lease.seen
        else:
            if key := text_option(invocation.settings, "idempotency_key"):
                window = self._session.options.idempotency_window_ms
                facts.keyed = keyed.describe(key, invocation.identity, self._serializer, window)
            request["seen"] = yield from self._wait_in_process()
        request["keyed"] = facts.keyed
        if facts.keyed or request["kind"] in ("answer", "continue"):
            answer = self._answering.fingerprint(invocation.input)
            facts.progress = resuming.Progress(invocation.input, answer)
        had = None
        if self._begins_at_head():
            had = claim.had if claim and claim.grant else self.writer.cached.held()
        if grant := claim and claim.grant:
            yield from self.lease.confirm_if_late()
            self._check_reply(grant)
        else:
            grant = yield from self.lease.acquire(
                request,
                self._check_reply,
                blocking=self.stream_driver.is_blocking,
                is_borrowed=self.is_borrowing,
                have=None if had is None else " ".join(had),
            )
        if grant.head and had is not None:
            head = Read(status="ok", payloads=grant.payloads, deletes=grant.deletes, **grant.head)
            self.writer.first_read = head, had
        return grant

    def _begins_at_head(self) -> bool:
        """Tell whether the grant of the lock can stand for the first read."""
        # In a lock block, the caller's other calls can write in between.
        is_alone = not (self._block_queue or self._session.options.retention.refresh_on_read)
        return is_alone and not self._invocation.settings.get("checkpoint_id")

    def _wait_in_process(self) -> Op[lock.Seen | None]:
        blocking = self.stream_driver.is_blocking
        yield from self._refuse_to_wait_for_itself()
        if self._facts.answers is not None and not blocking:
            yield from rivals.let_questions_land(self._session, self._thread)
        if not self._block_queue:
            return None
        waited = yield from self._block_queue.wait(
            self._invocation.options, self._check_drain, blocking=blocking
        )
        # The first call in a block came when the block did.
        seen, self.lease.seen = waited or self.lease.seen, None
        return seen

    def _refuse_to_wait_for_itself(self) -> Op[None]:
        session, thread, options = self._session, self._thread, self._invocation.options
        if rivals.enclosing_turn(session, thread):
            raise refusal("inside", thread.id)
        blocking = self.stream_driver.is_blocking
        own = yield from rivals.own_stream(
            session, thread, options, self._caller(), blocking=blocking, is_turn=True
        )
        # The reader of a stream may replace its run: that needs no waiting.
        replaces = options.on_busy in ("interrupt", "rollback")
        if own and (self.is_borrowing or self.outer or not replaces):
            raise refusal("own_stream", thread.id)

    def _check_reply(self, reply: lock.Grant) -> None:
        own, earlier = self._facts.keyed, reply.keyed
        if own and earlier and not keyed.has_same_input(own, earlier["input"], self._serializer):
            raise refusal("key_reused", self._thread.id)
        if reply.status == "wait":
            self._check_drain()

    def _check_drain(self) -> None:
        if self._control.drain_requested:
            raise GraphDrained(self._control.drain_reason or "shutdown")

    def _hold(self, grant: lock.Grant) -> Op[None]:
        """Do the work under the lock, and give that up however the work ends."""
        self.lease.holder, self._facts.deletes = self, grant.deletes
        rivals.note_holder(self)
        try:
            try:
                yield from self._work(grant)
            except GeneratorExit:
                raise
            except BaseException as error:
                self.stream_driver.is_interruptible = False
                if self.lease.loss or self.writer.failure:
                    self.stream_driver.withdraw()
                stops = GraphDrained | asyncio.CancelledError | ClosedError | KeyboardInterrupt
                # Another worker may go on with a background run, as the same turn.
                is_outage = isinstance(self.writer.failure, StorageUnavailableError)
                if not (self._invocation.claim and (is_outage or isinstance(error, stops))):
                    yield from self._release("cancelled" if isinstance(error, stops) else "failed")
                if (cause := self._cause_of(error)) is not error:
                    raise cause from cause.__cause__
                raise
            self.stream_driver.is_interruptible = False
            yield from self._release(None)
        finally:
            self.lease.holder = self._replay = None
            rivals.forget_holder(self)

    def _cause_of(self, error: BaseException) -> BaseException:
        """Replace what merely carried a stop out of LangGraph with the error that says why."""
        if isinstance(error, Bubbling) and error.error.thread_id == self._thread.id:
            return error.error
        if isinstance(error, GraphDrained | asyncio.CancelledError | ClosedError):
            was_left = self.stream_driver.is_closed and refusal("left", self._thread.id)
            return self.why_stopped() or was_left or error
        return error

    def _release(self, cut_short: Literal["failed", "cancelled"] | None) -> Op[None]:
        """Give up the lock. Only this acknowledges a turn: until then it may be rolled back."""
        finished = not cut_short
        was_undone = not finished and self.lease.why_lost == "rolled_back"
        ending: lock.Ending = {
            "acked": self.writer.highest_revision,
            "finished": finished,
            "cut_short": cut_short,
            "borrowed": self.is_borrowing,
            "keyed": self._facts.keyed,
            "is_update": not self.writer.is_run,
            "began_at": self._began_at,
            "asked": " ".join(self.writer.asked),
            "resumed_at_head": bool(self._repeat and self._repeat.starts_at_head),
        }
        released: lock.Released | None
        if finished and self._invocation.claim:
            released = yield Shield(self._invocation.claim.finish(ending))
        else:
            release = self.lease.release if finished or was_undone else self.lease.abandon
            released = yield from release(**ending)
        yield from retention.tidy_after(self._session, self._thread, released)
        is_kept = released and (released.was_live or released.reason == "lost")
        if was_undone and is_kept:
            # A renewal told of a rollback that no replica had, and a failover has taken that back.
            raise refusal("cancelled", self._thread.id)
        reason = released.reason if released and finished else None
        # A lease that ran out after the last write was stored has cost nothing.
        if reason and reason != "lost":
            self.stream_driver.withdraw()
            raise (
                refusal(reason, self._thread.id)
                if reason == "vanished"
                else self.lease.lose(reason)
            )

    def _work(self, grant: lock.Grant) -> Op[None]:
        invocation, earlier = self._invocation, grant.keyed
        self._is_undisturbed = grant.is_undisturbed
        if earlier and self._is_stored_update(earlier):
            return
        if earlier:
            self._repeat = Repeat(earlier, self.writer, self._serializer)
            self._answering.hides_stored = True
            yield from self._repeat.leave_out_stored(invocation)
        if grant.answers:
            self._answering.leave_out_used(invocation, grant.answers, is_repeat=bool(earlier))
        if invocation.arguments is not None:
            saver = invocation.graph.checkpointer
            try:
                yield from self._stream(invocation.arguments)
            except Exception as error:
                # A node may have failed beside one that has paused. A stop stores nothing more.
                is_stop = isinstance(error, GraphDrained | ClosedError)
                if not (is_stop or self.lease.loss or self.writer.failure):
                    yield from self._answering.store_given(saver)
                raise
            yield from self._answering.store_given(saver)
            yield from self._note_replay()
        else:
            config = yield either(
                invocation.graph, "bulk_update_state", invocation.config, invocation.input
            )
            yield from self.stream_driver.give(config, is_end=True)
        # LangGraph drops the error of a subgraph's write.
        if failure := self.writer.failure:
            raise failure

    def _stream(self, arguments: Mapping[str, Any]) -> Op[None]:
        invocation, graph = self._invocation, self._invocation.graph
        watch = Watch(self._thread.id, self.why_stopped, self._pause)
        config = merge_configs(invocation.config, {"callbacks": [watch]})
        arguments = {**arguments, "control": StoppableControl(self._control, self.why_stopped)}
        start = graph.stream if self.stream_driver.is_blocking else graph.astream
        run = start(invocation.input, config, **arguments)
        step = Either(partial(next, run, _END), partial(anext, run, _END))
        try:
            while (chunk := (yield step)) is not _END:
                is_end = self._has_paused or bool(self.writer.is_at_end)
                questions = (
                    chunks.questions_in(chunk, graph, arguments) if invocation.shows_steps else ()
                )
                yield from self.stream_driver.give(chunk, questions, is_end=is_end)
                if not is_end:
                    yield from self.lease.confirm_if_in_doubt()
                    if loss := self.lease.loss:
                        raise loss
        except GeneratorExit:
            raise
        except BaseException:
            self.stream_driver.is_interruptible = False
            yield either(run, "close")
            raise

    def _note_replay(self) -> Op[None]:
        replay, saver = self._replay, self._invocation.graph.checkpointer
        if replay and (writes := results.note_of_replay(*replay, self.writer.highest_revision)):
            yield either(saver, "put_writes", replay[1].config, writes, keys.random_id())

    def _pause(self, checkpoint_id: str) -> None:
        # Graphs that nodes call on other threads report their pauses too.
        self._has_paused |= keys.checkpoint_key("", checkpoint_id) in self.writer.manifests

    def get_tuple(
        self, config: RunnableConfig, loop: PregelLoop | None
    ) -> Op[CheckpointTuple | None]:
        """Read a checkpoint for the turn's graph or a subgraph. With a `loop`, that is starting."""
        as_of = self._as_of
        writer = None if as_of else self.writer
        saved, found = yield from read.find_tuple(
            self._session, self._serializer, config, writer, as_of
        )
        if as_of and saved and found:
            saved = results.with_replayed_results(saved, as_of.since)
            return results.as_returned(saved, is_own=found["rev"] >= as_of.since > 0)
        if loop:
            saved = yield from self._start_loop(loop, config, saved, found)
        if saved and self._answering.hides_stored:
            saved = resuming.without_stored_answer(saved)
        return saved

    def _start_loop(
        self,
        loop: PregelLoop,
        config: RunnableConfig,
        saved: CheckpointTuple | None,
        found: Found | None,
    ) -> Op[CheckpointTuple | None]:
        loops.collect_answers(loop, self._answering.given)
        if saved and found and not loop.is_nested:
            self._began_at = found["key"]
            if self._facts.keyed:
                self._facts.keyed = {**self._facts.keyed, "at": found["key"]}
                self._replay = (loop, saved) if saved.pending_writes else None
        if self._repeat:
            saved = yield from self._repeat.start_graph(loop, config, saved, found)
        graph, is_undisturbed = self._invocation.graph, self._is_undisturbed
        yield from unfinished.prepare_settling(
            graph, loop, saved, self._session, self._serializer, is_undisturbed=is_undisturbed
        )
        if not (saved and found):
            return saved
        if node := resuming.missing_node(loop, saved):
            raise ConflictError(
                f"it waits at the node {node!r}, which this graph does not have, so nothing ran. "
                "Resume it with a graph that has that node, or send new input.",
                self._thread.id,
            )
        return self._answering.corrected(resuming.without_discarded(loop, saved), found["key"])

    def _is_stored_update(self, earlier: lock.KeyedCall) -> bool:
        is_one_step = self._invocation.arguments is None and len(self._invocation.input) == 1
        return is_one_step and earlier.get("stored") == "input"

    def _give_first_result(self, earlier: lock.KeyedCall) -> Op[None]:
        """Give a repeat what the first attempt returned, and run nothing."""
        invocation, thread = self._invocation, self._thread
        if earlier["state"] in ("cancelled", "overtaken"):
            raise refusal(f"first_{earlier['state']}", thread.id)
        as_of = read.AsOf(earlier.get("result", ""), earlier["rev"], earlier["start"])
        if invocation.arguments is None:
            page, _ = yield from read.read_page(self._session, thread, keys=[as_of.key])
            if not page.found:
                raise refusal("result_pruned", thread.id)
            stored = page.record(page.found[0])
            result = [configs.config_of(thread.id, stored.ns, stored.id)]
        else:
            state = yield from self.state_as_of(as_of)
            result = chunks.of_state(invocation.graph, state, invocation.arguments)
            # It runs in the graph's place, so that callbacks and event streams see a result.
            reporter: Any = RunnableLambda(lambda _: state.values, name=invocation.graph.get_name())
            yield either(reporter, "invoke", invocation.input, invocation.config)
        for chunk in result:
            yield from self.stream_driver.give(chunk, is_end=True)

    def state_as_of(self, as_of: read.AsOf) -> Op[StateSnapshot]:
        """Read the state in which a keyed call left the thread. This needs no lock."""
        self._as_of, thread_id = as_of, self._thread.id
        config = {"configurable": {"thread_id": thread_id}}
        try:
            state: StateSnapshot = yield either(self._invocation.graph, "get_state", config)
        except ConflictError as error:  # It was pruned between two reads.
            raise refusal("result_pruned", thread_id) from error
        if state.created_at is None:
            raise refusal("result_pruned", thread_id)
        return state
