"""Copying threads in from any LangGraph saver, and out to its PostgreSQL and SQLite savers."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, cast

from langgraph.checkpoint.base import BaseCheckpointSaver

from redis_saver._io.call_styles import twins
from redis_saver._io.drivers import Driver
from redis_saver._io.effects import Op
from redis_saver._telemetry import Audit, logger
from redis_saver.errors import (
    CorruptThreadError,
    LimitExceededError,
    SerializationError,
)
from redis_saver.saver import Saver, ThreadId
from redis_saver.transfer._arguments import Progress, distinct_ids, reporter
from redis_saver.transfer._copying import DivergedError, Outcome
from redis_saver.transfer._moving_in import RedisTarget
from redis_saver.transfer._moving_out import SqlTarget
from redis_saver.transfer._opening import open_source
from redis_saver.transfer._source import (
    NotCopiedError,
)

_GONE_AT_SOURCE = (
    "an earlier migration copied it, and the source no longer has it; delete it in the target, "
    "or name the threads to copy if it came from another source"
)


@dataclass(slots=True)
class MigrationResult:
    """What a migration did. Each thread is in exactly one of the first five fields."""

    copied: int = 0
    updated: int = 0
    """Threads that had grown at the source since an earlier run."""
    unchanged: int = 0
    conflicts: dict[str, str] = field(default_factory=dict)
    """Threads that the target has changed, or that one side has deleted. They were left alone."""
    failed: dict[str, str] = field(default_factory=dict)
    """Threads that could not be copied faithfully, and why. Nothing of the copy was kept."""
    checkpoints: int = 0
    """How many the copied and updated threads had at the source."""
    open_runs: dict[str, list[str]] = field(default_factory=dict)
    """The ids of background runs that have yet to end at the source, by thread. They stay there."""
    left_behind: dict[str, list[str]] = field(default_factory=dict)
    """What a thread has that a SQL saver has no place for, such as its metadata."""

    @property
    def ok(self) -> bool:
        return not (self.conflicts or self.failed or self.open_runs)

    def _add(self, name: str, outcome: Outcome) -> None:
        self.copied += outcome.is_new
        self.updated += outcome.is_changed and not outcome.is_new
        self.unchanged += not outcome.is_changed
        self.checkpoints += outcome.checkpoints
        if outcome.left_behind:
            self.left_behind[name] = list(outcome.left_behind)


def _migrate(
    source: BaseCheckpointSaver[Any],
    target: BaseCheckpointSaver[Any],
    thread_ids: Iterable[ThreadId] | None = None,
    *,
    progress: Progress | None = None,
    as_plain: Iterable[str] = (),
) -> Op[MigrationResult]:
    """Copy and verify the named threads, or all. It only reads the source, and can be rerun.

    The target is a saver of this package or, if the source is one, a PostgreSQL or SQLite saver.

    `as_plain` has the full names of classes that no longer exist, whose objects become plain data.
    """
    progress = reporter(progress)
    if source is target:
        raise ValueError("source and target are the same saver.")
    if isinstance(as_plain, str):
        raise TypeError(f"as_plain must be a list of names, not {as_plain!r}")
    ids = None if thread_ids is None else distinct_ids(thread_ids)
    reader, result = (yield from open_source(source, set(as_plain))), MigrationResult()
    writer: RedisTarget | SqlTarget
    if isinstance(target, Saver):
        writer = RedisTarget(target)
    else:
        writer = SqlTarget(target, cast(Saver, source))
        yield from writer.setup()
    last_active = yield from reader.last_active(ids)
    # The target lists threads in the order in which they arrive.
    for thread_id in sorted(last_active, key=last_active.__getitem__):
        name = str(thread_id)
        try:
            with Audit("import" if isinstance(target, Saver) else "export", name) as audit:
                taking = writer.take(reader, thread_id, is_named=ids is not None)
                for saver in source, target:
                    if isinstance(saver, Saver) and name:
                        taking = saver._session.visiting(saver._session.thread(name), taking)
                outcome = yield from taking
                audit.skip_unless(outcome.is_changed)
        except DivergedError as error:
            result.conflicts[name] = str(error)
        except (
            NotCopiedError,
            LimitExceededError,
            CorruptThreadError,
            SerializationError,
        ) as error:
            result.failed[name] = error.args[0]
        except Exception as error:
            error.add_note(f"while migrating thread {name!r}; the migration can be run again")
            raise
        else:
            result._add(name, outcome)
        if reason := result.conflicts.get(name) or result.failed.get(name):
            logger.warning("Thread %r was not migrated: %s", name, reason)
        reader.forget()
        progress(name)
    if ids is None:
        gone = yield from writer.untouched(set(map(str, last_active)))
        result.conflicts |= dict.fromkeys(gone, _GONE_AT_SOURCE)
    for name, run_id in (yield from reader.open_runs()):
        if ids is None or name in last_active:
            result.open_runs.setdefault(name, []).append(run_id)
    return result


def _driver_of(source: object, target: object, *_: object, **__: object) -> Driver:
    for name, saver in ("source", source), ("target", target):
        if not isinstance(saver, BaseCheckpointSaver):
            raise TypeError(
                f"{name} must be a LangGraph saver, not {type(saver).__name__}. "
                "If from_conn_string returned it, enter it with `with` first."
            )
    ours = target if isinstance(target, Saver) else source
    if not isinstance(ours, Saver):
        raise TypeError("Either source or target must be a RedisSaver or AsyncRedisSaver.")
    return ours._driver


migrate, amigrate = twins(_migrate, on=_driver_of)
