"""Holding tasks' writes back for a moment, so that they share a commit with the next checkpoint.

LangGraph stores a step in one call for each task and one for the checkpoint, and each script costs
Redis almost as much as one for all. A held call is still answered only once Redis has its writes.
"""

import enum
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from redis_saver._format.pieces import Piece
from redis_saver._io.effects import Emit, Op, Pause, Signal
from redis_saver._io.loops import running_loop
from redis_saver._scripts.writing import TaskWrites
from redis_saver.errors import StorageUnavailableError

# More than one look, since one pass of a busy event loop can outlast any short wait.
_LOOK_SECONDS, _QUIET_LOOKS, _MOST_LOOKS = 0.004, 2, 12
# A commit that is slow shows a busy loop or a slow link, where frequent looks only cost CPU.
_LOOK_OVER_COMMIT, _LONGEST_LOOK = 8, 0.25
_MOST_BATCHES = 63
# Outside a queue, a blocking call waits in LangGraph's pool, and must leave a thread to send.
_MOST_BLOCKING_BATCHES = min(32, (getattr(os, "process_cpu_count", os.cpu_count)() or 1) + 4) - 1
_MOST_BYTES = 256 * 1024


class Route(enum.Enum):
    """Where the writes that a `CommitQueue` stores want to go on. They emit it, and stop."""

    QUEUE = enum.auto()
    """Behind the checkpoints that came before them."""
    HOLD = enum.auto()
    """After the next commit, which takes them along."""
    POOL = enum.auto()
    """In a thread of their own, if others would have to wait."""


def quiet_seconds() -> float:
    """Return how long writes are held while nothing is being committed."""
    return _QUIET_LOOKS * _LOOK_SECONDS


@dataclass(slots=True, eq=False)
class Batch:
    """The writes of one call, and what became of the commit that took them along."""

    task: TaskWrites
    body: bytes
    pieces: Sequence[Piece]
    size: int
    outcome: bool | StorageUnavailableError | None = None
    """Whether that commit is known to have stored them. `None` until it has ended."""
    signal: Signal = field(default_factory=Signal)

    def settle(self, outcome: bool | StorageUnavailableError) -> None:
        self.outcome = outcome
        self.signal.set()


class Hold:
    """Keeps the batches that wait at each of a run's checkpoints. Whoever removes one sends it."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[Batch]] = {}
        self._commits = 0
        self._sent_at: float | None = None
        """When the last commit began, while that is in flight."""

    def wait(self, batch: Batch, *, is_queued: bool) -> Op[bool]:
        """Return whether another call has stored the batch. If not, the caller must.

        A call that `is_queued` gives way to its queue, which says when the wait is over.
        """
        waiting = self._waiting.setdefault(batch.task["key"], [])
        if waiting and not _has_room(waiting, batch, is_queued):
            if is_queued and batch.size > _MOST_BYTES // 4:
                yield Emit([Route.POOL])
            return False
        waiting.append(batch)
        try:
            if is_queued:
                yield Emit([Route.HOLD])
            else:
                yield from self._look_for_a_commit(batch, waiting)
        finally:
            if batch in waiting and _remove(waiting, batch):
                batch.settle(False)
        while batch.outcome is None:
            yield Pause(1.0, batch.signal)
        if isinstance(batch.outcome, StorageUnavailableError):
            raise batch.outcome
        return batch.outcome

    def _look_for_a_commit(self, batch: Batch, waiting: list[Batch]) -> Op[None]:
        looks = quiet = 0
        while batch in waiting and quiet < _QUIET_LOOKS and looks < _MOST_LOOKS:
            commits, sent_at = self._commits, self._sent_at
            patience = _LOOK_OVER_COMMIT * (time.monotonic() - sent_at) if sent_at else 0
            yield Pause(max(_LOOK_SECONDS, min(patience, _LONGEST_LOOK)), batch.signal)
            # A graph can be some steps ahead of its checkpoints, which are stored in turn.
            is_quiet = not sent_at and commits == self._commits
            looks, quiet = looks + 1, quiet + 1 if is_quiet else 0

    def take(self, key: str | None) -> list[Batch]:
        """Take the batches that wait at a checkpoint, for a commit. `settle` must follow."""
        self._commits, self._sent_at = self._commits + 1, time.monotonic()
        waiting = self._waiting.pop(key or "", [])
        return [batch for batch in waiting.copy() if _remove(waiting, batch)]

    def settle(self, batches: list[Batch], outcome: bool | StorageUnavailableError) -> None:
        """Take note that a commit has ended, and answer the batches that it took."""
        self._sent_at = None
        for batch in batches:
            batch.settle(outcome)


def _has_room(waiting: list[Batch], batch: Batch, is_queued: bool) -> bool:
    most = _MOST_BATCHES if is_queued or running_loop() else _MOST_BLOCKING_BATCHES
    return len(waiting) < most and sum([each.size for each in waiting], batch.size) <= _MOST_BYTES


def _remove(waiting: list[Batch], batch: Batch) -> bool:
    """Return False if another thread has removed the batch first."""
    try:
        waiting.remove(batch)
    except ValueError:
        return False
    return True
