"""Migrating a thread into Redis, unless Redis has changed it since an earlier migration."""

from typing import Any

from langgraph.checkpoint.base import CheckpointTuple

from redis_saver._files.thread_frames import RawPage
from redis_saver._format.keys import Thread
from redis_saver._format.serializer import Serializer
from redis_saver._io.effects import Op
from redis_saver._options import Retention
from redis_saver._scripts import reading
from redis_saver._scripts.session import Session
from redis_saver._telemetry import logger
from redis_saver._threads import finding, listing, metadata, read, retention
from redis_saver._threads.metadata import Metadata
from redis_saver._threads.snapshots import Restore, or_clean_up, snapshot
from redis_saver.errors import (
    ConflictError,
    ThreadBusyError,
)
from redis_saver.saver import Saver
from redis_saver.transfer._compare import difference, has_writes_of, same_writes
from redis_saver.transfer._copying import GONE_AT_TARGET, DivergedError, Outcome, Parents
from redis_saver.transfer._source import (
    SOURCE_MOVED,
    Expiry,
    Location,
    NotCopiedError,
    Source,
    config_at,
    expiry_of,
    location_of,
    thread_names,
)
from redis_saver.transfer._staging import Staging, variant

# Starts the version of a thread that nobody has written since it was migrated.
_MIGRATED = "migrated-"
_INFO_PAGE = 64


class RedisTarget:
    def __init__(self, saver: Saver) -> None:
        self._saver = saver

    def take(self, source: Source, thread_id: Any, *, is_named: bool) -> Op[Outcome]:
        return _ThreadMigration(source, self._saver, thread_id).perform(is_named=is_named)

    def untouched(self, except_for: set[str]) -> Op[list[str]]:
        """List the threads that are as a migration left them."""
        session = self._saver._session
        names, found = sorted(set((yield from thread_names(session))) - except_for), []
        for start in range(0, len(names), _INFO_PAGE):
            threads = [session.thread(name) for name in names[start : start + _INFO_PAGE]]
            replies = yield from reading.info(session, *threads, in_list=True)
            pairs = zip(threads, replies, strict=True)
            found += [thread.id for thread, reply in pairs if reply.version.startswith(_MIGRATED)]
        return found


def _is_migrated(last_write: str) -> bool:
    """Tell whether the application has left a thread's metadata alone."""
    return not last_write or last_write.startswith(_MIGRATED)


def _set_metadata(
    session: Session, serializer: Serializer, thread: Thread, theirs: Metadata
) -> Op[None]:
    def change(ours: Metadata, last_write: str) -> Metadata:
        if not _is_migrated(last_write):
            raise DivergedError("the target has metadata of its own")
        return theirs

    yield from metadata.update(session, serializer, thread, change, _MIGRATED)


class _ThreadMigration:
    def __init__(self, source: Source, target: Saver, thread_id: Any) -> None:
        if thread_id == "":
            raise NotCopiedError("its id is empty")
        self._source, self._id = source, thread_id
        self._session, self._serializer = target._session, target._serializer
        self._thread = self._session.thread(thread_id)
        self._earlier_delete, self._expiry = "", Expiry()

    def perform(self, *, is_named: bool) -> Op[Outcome]:
        self._earlier_delete = yield from self._last_delete()
        head = yield from self._source.head(self._id)
        theirs = yield from self._source.metadata(self._id)
        parents = yield from self._source.lineage(self._id, head)
        self._expiry = yield from self._source.expiry(self._id, location_of(head))
        existing = yield from finding.thread_info(self._session, self._thread, self._serializer)
        if not existing:
            self._check_not_deleted(is_named)
        version = existing.version if existing else None
        is_due = not version or (
            yield from self._source.losslessly(self._has_grown(parents, version))
        )
        has_new_metadata = existing and (
            yield from self._has_new_metadata(existing.metadata, theirs)
        )
        if is_due:
            staging = Staging(self._source, self._id, self._session, self._serializer)
            copying = self._copy(staging, parents, head, version, theirs)
            yield from or_clean_up(copying, staging.discard)
            yield from staging.discard()
        if has_new_metadata:
            yield from _set_metadata(self._session, self._serializer, self._thread, theirs)
        has_new_expiry = yield from self._copy_own_expiry()
        is_changed = bool(is_due or has_new_metadata or has_new_expiry)
        return Outcome(not existing, is_changed, len(parents) if is_due else 0)

    def _last_delete(self) -> Op[str]:
        """Return the id of the target's last delete of the thread, if Redis remembers one."""
        [reply] = yield from reading.info(self._session, self._thread)
        return str(reply.deletes.get("op") or "")

    def _check_not_deleted(self, is_named: bool) -> None:
        """Keep a thread that was erased in the target from coming back, unless it was asked for."""
        if not self._earlier_delete:
            return
        if not is_named:
            raise DivergedError(GONE_AT_TARGET)
        logger.warning("Thread %r was deleted in the target, and is copied again.", self._thread.id)

    def _copy_own_expiry(self) -> Op[bool]:
        """Add the source's pin and own TTL where the target has none. Tell whether it did."""
        ours, theirs = (yield from expiry_of(self._session, self._thread)), self._expiry
        if pin := theirs.pinned and not ours.pinned:
            yield from retention.set_pinned(self._session, self._thread, True)
        if ttl_ms := None if ours.own_ttl else theirs.own_ttl:
            yield from retention.set_ttl(self._session, self._thread, ttl_ms / 1000)
        return bool(pin or ttl_ms)

    def _has_new_metadata(self, ours: Metadata | None, theirs: Metadata) -> Op[bool]:
        """Tell whether the source has newer metadata. Raise if both sides have changed it."""
        if ours == theirs:
            return False
        if _is_migrated((yield from metadata.last_write(self._session, self._thread))):
            return True
        if theirs and not metadata.contains(ours, theirs):
            raise DivergedError("the target has metadata of its own")
        return False

    def _has_grown(self, parents: Parents, version: str) -> Op[bool]:
        """Tell whether the source has more than the target. Raise if the target has its own."""
        reader, serializer = variant(self._session), self._serializer
        records = yield from listing.all_records(reader, self._thread)
        locations = {Location(record.ns, record.id) for _, record in records}
        own, locations = locations - parents.keys(), locations & parents.keys()
        if version.startswith(_MIGRATED) and locations:
            # These came from the source, where they have since expired or been pruned.
            newest = max(location.id for location in locations)
            own = {location for location in own if location.id > newest}
        if own:
            raise DivergedError(f"the target has checkpoint {max(own).id}, which the source lacks")
        grown = False
        # In order, so that the cache has most of each checkpoint from the one before.
        for location in sorted(locations):
            theirs = yield from self._source.get(self._id, location)
            ours = yield from read.get_tuple(reader, serializer, config_at(self._id, location))
            if not ours or not theirs:
                raise NotCopiedError("it changed while it was compared; run the migration again")
            if part := difference(ours, theirs, serializer):
                raise DivergedError(f"{part} of checkpoint {location.id} differs in the target")
            if same_writes(ours, theirs, serializer):
                continue
            # An answer or a further question replaces a write, and only the version tells whose.
            is_behind = len(theirs.pending_writes or ()) < len(ours.pending_writes or ())
            is_untouched = version.startswith(_MIGRATED) and not is_behind
            if not is_untouched and not has_writes_of(theirs, ours, serializer):
                raise DivergedError(f"the target has writes of its own on checkpoint {location.id}")
            grown = True
        missing = parents.keys() - locations
        if self._session.options.retention.keep_last and locations:
            # Older checkpoints would only be trimmed again.
            newest = max(location.id for location in locations)
            missing = {location for location in missing if location.id > newest}
        return grown or bool(missing)

    def _with_sources_ttl(self) -> Session:
        """Return the target's session, with the thread's TTL if it was given no `ttl` itself."""
        ours = self._session
        if ours.options.retention.ttl_ms or ours.options.retention.ends_expiry:
            return ours
        session = variant(ours, retention=Retention(self._expiry.saver_ttl))
        session.cache, session.write_lane = ours.cache, ours.write_lane
        return session

    def _copy(
        self,
        staging: Staging,
        parents: Parents,
        head: CheckpointTuple,
        version: str | None,
        theirs: Metadata,
    ) -> Op[None]:
        serializer = self._serializer
        yield from self._source.losslessly(staging.fill(parents, location_of(head)))
        now = yield from self._source.get(self._id, None)
        if not (
            now and location_of(now) == location_of(head) and same_writes(now, head, serializer)
        ):
            raise NotCopiedError(SOURCE_MOVED)
        if theirs:
            yield from _set_metadata(staging.session, serializer, staging.thread, theirs)
        if (kept := self._session.options.retention).keep_last:
            yield from staging.trim(kept)
        restore = Restore(self._with_sources_ttl(), self._thread)
        try:
            yield from restore.or_discard(self._commit(restore, staging, version, theirs))
        except (ConflictError, ThreadBusyError):
            raise DivergedError("it is in use in the target") from None

    def _commit(
        self, restore: Restore, staging: Staging, version: str | None, theirs: Metadata
    ) -> Op[None]:
        # From its first page on, a restore notices a delete by itself.
        yield from restore.add(RawPage([], ()))
        if (yield from self._last_delete()) not in ("", self._earlier_delete):
            raise DivergedError(GONE_AT_TARGET)
        yield from snapshot(self._session, staging.thread, restore)
        yield from staging.check_nothing_lost(has_metadata=bool(theirs))
        yield from restore.commit(
            overwrite=bool(version), only_at=version, as_new=True, mark=_MIGRATED
        )
