"""Reads an export file into Redis, or only checks it."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Generator, Iterator

from redis_saver._files.container import File, opened
from redis_saver._files.thread_frames import RawPage, Reader
from redis_saver._io.call_styles import twins
from redis_saver._io.effects import Op, off_loop
from redis_saver._telemetry import Audit
from redis_saver._threads.snapshots import Restore
from redis_saver.errors import ConflictError, CorruptThreadError, RedisSaverError
from redis_saver.saver import Saver
from redis_saver.transfer._arguments import Progress, reporter


def scan_export(file: File) -> Generator[str, None, None]:
    """Check an export without Redis, yielding each thread's id once its part has passed."""
    with opened(file) as stream:
        reader = Reader(stream.read)
        while (thread_id := reader.next_thread()) is not None:
            while reader.next_page() is not None:
                pass
            yield thread_id


async def ascan_export(file: File) -> AsyncIterator[str]:
    thread_ids = scan_export(file)
    while (thread_id := await asyncio.to_thread(next, thread_ids, None)) is not None:
        yield thread_id


def _import_threads(
    saver: Saver,
    file: File,
    *,
    overwrite: bool = False,
    skip_existing: bool = False,
    progress: Progress | None = None,
) -> Op[int]:
    """Store each thread of an export, whole or not at all. Returns how many were stored.

    A thread that exists raises `ConflictError`, unless `overwrite` or `skip_existing` is set.
    The threads before a damaged part of the file stay. A thread counts as written now, and the
    saver's `ttl` replaces that of the saver that wrote it.
    """
    progress = reporter(progress)
    if not isinstance(overwrite, bool) or not isinstance(skip_existing, bool):
        raise TypeError("overwrite and skip_existing must be True or False")
    if overwrite and skip_existing:
        raise ValueError("Pass either overwrite or skip_existing, not both.")
    imported, last = 0, None
    with contextlib.ExitStack() as stack:
        reader = Reader((yield from off_loop(stack.enter_context, opened(file))).read)
        try:
            while (thread_id := (yield from off_loop(reader.next_thread))) is not None:
                with Audit("import", thread_id) as audit:
                    is_stored = yield from _restore(saver, reader, overwrite, skip_existing)
                    audit.skip_unless(is_stored)
                if is_stored:
                    imported, last = imported + 1, thread_id
                progress(thread_id)
        except RedisSaverError as error:
            before = f"Threads imported before it: {imported}, the last being {last!r}."
            _extend(error, before if imported else "Nothing was imported before it.")
            raise
    return imported


import_threads, aimport_threads = twins(_import_threads, on="saver")


def _restore(saver: Saver, reader: Reader, overwrite: bool, skip_existing: bool) -> Op[bool]:
    start, session = reader.offset, saver._session
    restore = Restore(session, session.thread(reader.thread_id), saver._serializer)
    pages = iter(reader.next_page, None)
    try:
        yield from restore.or_discard(_fill(restore, pages, overwrite, skip_existing))
    except ConflictError as error:
        if skip_existing:
            yield from off_loop(lambda: deque(pages, maxlen=0))  # Reads on to the next thread.
            return False
        cause, advice = "it was deleted meanwhile", ""
        if "exists already" in error.args[0]:
            cause = "it exists already"
            advice = " and ask to skip existing threads, or to overwrite them"
        raise ConflictError(
            f"{cause}, so the import stopped at byte {start} of the file. Import again{advice}.",
            reader.thread_id,
        ) from None
    except RedisSaverError as error:
        # The reader's own errors name their byte.
        if not (isinstance(error, CorruptThreadError) and " at byte " in error.args[0]):
            _extend(error, f"The import stopped at byte {start} of the file.")
        raise
    return True


def _fill(
    restore: Restore, pages: Iterator[RawPage], overwrite: bool, skip_existing: bool
) -> Op[None]:
    yield from restore.begin(skips_existing=skip_existing)
    while (page := (yield from off_loop(lambda: next(pages, None)))) is not None:
        yield from restore.add(page)
    yield from restore.commit(overwrite=overwrite, skips_existing=skip_existing)


def _extend(error: RedisSaverError, sentence: str) -> None:
    error.args = (f"{error.args[0]} {sentence}", *error.args[1:])
