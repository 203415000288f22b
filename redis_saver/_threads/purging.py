"""Erasing objects from the archive. Only what Redis has recorded for it is ever erased."""

from collections.abc import Sequence

from redis_saver._files.archives import Archive
from redis_saver._format.keys import BUCKETS, Thread, escape
from redis_saver._io.effects import Op, off_loop
from redis_saver._scripts import archive as scripts
from redis_saver._scripts.archive import Purge
from redis_saver._scripts.session import Session
from redis_saver._telemetry import logger
from redis_saver._threads import objects
from redis_saver.errors import StorageUnavailableError


def carry_out(
    session: Session, archive: Archive, purges: Sequence[Purge], *, is_thorough: bool
) -> Op[int]:
    """Return how many objects were erased.

    Unless it `is_thorough`, a purge whose objects are not here stays recorded: this may be the
    wrong directory, or one that is not mounted.
    """
    if not purges:
        return 0
    replies = zip(purges, (yield from scripts.allow(session, purges)), strict=True)
    spared = {purge: reply.spared for purge, reply in replies if reply.status == "ok"}

    def erase(purge: Purge) -> list[str]:
        found = objects.objects_of(archive, purge.thread)
        doomed = [each for each in found if purge.covers(each) and each != spared[purge]]
        for each in doomed:
            archive.erase(objects.name_of(purge.thread, each))
        return doomed

    erased = dict(zip(spared, (yield from objects.at_once(erase, list(spared))), strict=True))
    done = {p: found for p, found in erased.items() if found or is_thorough or p.kind not in "dx"}
    yield from scripts.confirm(session, done)
    # Two purges can find the same object.
    return len({(purge.thread, each) for purge, found in erased.items() for each in found})


def _pending(session: Session, afters: dict[int, str | None], start: str) -> Op[list[Purge]]:
    """Read the next page of some buckets, and move `afters` on."""
    pages = dict(
        zip(afters, (yield from scripts.purges(session, afters, start=start)), strict=True)
    )
    afters.clear()
    afters.update({n: page.entries[-1] for n, page in pages.items() if page.status == "more"})
    return [Purge.parse(session, entry) for page in pages.values() for entry in page.entries]


def doom_if_expired(session: Session, thread: Thread) -> Op[None]:
    """Do now what the next pass would. Objects with no deadline here may be another Redis's."""
    if not (archive := session.archive):
        return
    try:
        found = yield from off_loop(lambda: objects.objects_of(archive, thread))
    except StorageUnavailableError as error:
        logger.warning("The next pass will look for a deleted thread's objects: %s", error)
        return
    entries = {f"e{each[: scripts.CREATED_DIGITS]}{thread.name}" for each in found}
    yield from scripts.expire(session, list(entries))


def after_delete(session: Session, deleted: Thread | str) -> Op[None]:
    """Erase the objects of a deleted thread, or of those with a prefix, if there is an archive."""
    if not (archive := session.archive):
        return
    if isinstance(deleted, str):
        thread_id, start, afters = None, escape(deleted), dict.fromkeys(range(BUCKETS))
    else:
        thread_id, start, afters = deleted.id, f"{deleted.name}\0", {deleted.bucket: None}
    while afters:
        purges = [p for p in (yield from _pending(session, afters, start)) if p.kind != "u"]
        try:
            for batch in objects.batches(purges):
                yield from carry_out(session, archive, batch, is_thorough=False)
        except StorageUnavailableError as error:
            if thread_id is None or any(purge.kind == "d" for purge in purges):
                raise StorageUnavailableError(
                    f"Deleted from Redis, but not yet from the archive. {error} Delete again, or "
                    "leave it to the next pass.",
                    thread_id,
                ) from error
            logger.warning("The next pass will look for a deleted thread's objects: %s", error)


def count_waiting(session: Session) -> Op[int]:
    """Count deleted threads whose objects are not erased yet, up to a page of each bucket."""
    purges = yield from _pending(session, dict.fromkeys(range(BUCKETS)), "")
    return sum(purge.kind == "d" for purge in purges)


def expire(session: Session, keep_replaced_ms: int) -> Op[None]:
    """Remove the stubs that have expired, and record the objects whose time is over."""
    buckets = list(range(BUCKETS))
    while buckets:
        pages = yield from scripts.due(session, buckets, keep_replaced=keep_replaced_ms)
        for page in pages:
            yield from scripts.expire(session, page.entries)
        buckets = [n for n, page in zip(buckets, pages, strict=True) if page.status == "more"]


def purge_all(session: Session, archive: Archive, *, is_thorough: bool) -> Op[int]:
    erased, afters = 0, dict.fromkeys(range(BUCKETS))
    while afters:
        for batch in objects.batches((yield from _pending(session, afters, ""))):
            erased += yield from carry_out(session, archive, batch, is_thorough=is_thorough)
    return erased
