"""Moves a thread as raw pages: a consistent snapshot out, and one atomic step in."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, Unpack

from redis_saver._files.thread_frames import RawPage
from redis_saver._format.encrypting import Encrypter
from redis_saver._format.keys import Thread, random_id
from redis_saver._format.pieces import is_intact
from redis_saver._format.serializer import Serializer
from redis_saver._io.effects import Op, Shield, T, off_loop
from redis_saver._io.faults import damaged
from redis_saver._locks.blocks import held_token
from redis_saver._scripts import archive, reading, writing
from redis_saver._scripts.refusals import refusal
from redis_saver._scripts.session import Session
from redis_saver._telemetry import logger
from redis_saver._threads import health, objects
from redis_saver._threads.read import reporting_damage
from redis_saver.errors import ConflictError, CorruptThreadError, StorageUnavailableError

_UNDISTURBED_ATTEMPTS = 3
# Scratch keys that a crashed caller leaves behind go after this long.
SCRATCH_MS = 10 * 60 * 1000


def _parts(page: RawPage) -> Iterator[RawPage]:
    """Cuts a page into those that each fit one short command."""
    size = writing.MOST_PAYLOADS
    for start in range(0, max(len(page.fields), len(page.members), 1), size):
        yield RawPage(page.fields[start : start + size], page.members[start : start + size])


class Sink(Protocol):
    def restart(self) -> Op[None]:
        """Forgets the pages so far: the thread changed while they were read."""

    def add(self, page: RawPage) -> Op[None]: ...


def snapshot(
    session: Session, thread: Thread, sink: Sink, *, stamp: str | None = None
) -> Op[str | None]:
    """Hands all of one state of the thread to `sink`. Returns its version, or None if no thread.

    No writer waits. If the thread keeps changing, Redis is asked to copy it in one step,
    or on a replica to send it in one. An archived thread is read from its object, and stays there.
    With a `stamp`, any other state counts as a change.
    """
    for _ in range(_UNDISTURBED_ATTEMPTS):
        with contextlib.suppress(_DisturbedError):
            return (yield from _read_pages(session, thread, sink, None, stamp))
        yield from sink.restart()
    frozen = random_id()
    try:
        pages = _read_pages(session, thread, sink, frozen, stamp)
        return (yield from or_clean_up(pages, lambda: _discard(session, thread, frozen)))
    except _DisturbedError:
        message = "its snapshot was lost while it was read. Try again."
        raise StorageUnavailableError(message, thread.id) from None


class _DisturbedError(Exception):
    """The pages are not all of one state."""


def _read_pages(
    session: Session, thread: Thread, sink: Sink, frozen: str | None, stamp: str | None
) -> Op[str | None]:
    args: reading.DumpArgs = {"cursor": "0", "after": "", "freeze": bool(frozen)}
    names: set[bytes] = set()
    while True:
        args["keep_for"], is_first = SCRATCH_MS, args["cursor"] == "0"
        reply = yield from reading.dump(session, thread, frozen, **args)
        if reply.status == "unknown" and is_first:
            return None
        if reply.status == "archived" and is_first:
            return (yield from _read_archived(session, thread, sink))
        stamp = stamp or reply.stamp
        if reply.stamp != stamp:
            raise _DisturbedError
        if not all(map(is_intact, reply.payloads[1::2], reply.payloads[2::2])):
            raise damaged(thread.id, "a field fails its checksum")
        for page in _parts(RawPage(reply.payloads[1:], reply.members)):
            yield from sink.add(page)
        names.update(reply.payloads[1::2])
        if not (reply.cursor or reply.after):
            # After a restart, a failover or a slot's move, the cursor meets fields in a new order.
            if len(names) != reply.fields:
                raise _DisturbedError
            if frozen and not reply.whole:
                yield from _discard(session, thread, frozen)
            return reply.version
        args = {"cursor": reply.cursor, "after": reply.after}


def _read_archived(session: Session, thread: Thread, sink: Sink) -> Op[str]:
    stub = yield from archive.stub(session, thread)
    try:
        if stub.object:
            yield from objects.read_as_current(session, thread, stub, sink.add)
            return stub.version
    except CorruptThreadError:
        # A delete erases the object, and is no damage.
        if (yield from archive.stub(session, thread)).object == stub.object:
            raise
    raise _DisturbedError


def _discard(session: Session, thread: Thread, scratch: str) -> Op[None]:
    """Removes scratch keys. They expire by themselves, so a failure need not stop anything."""
    try:
        yield from writing.restore(session, thread, scratch, patience=0, discard=True)
    except StorageUnavailableError as error:
        logger.warning("Could not discard a temporary copy, which will expire: %s", error)


def or_clean_up(op: Op[T], clean_up: Callable[[], Op[None]]) -> Op[T]:
    """Runs `clean_up` if `op` fails or is cancelled."""
    try:
        return (yield from op)
    except GeneratorExit:
        raise
    except BaseException:
        yield Shield(clean_up())
        raise


class StubGoneError(Exception):
    """Another caller has brought the thread back, or has deleted it."""


class Restore:
    """Builds a thread out of sight from the pages that it is given, as a `Sink`.

    A `serializer` that has a key encrypts the pages first, so that no clear text reaches Redis.
    With an `object` of the archive, it raises `StubGoneError` once no stub names that.
    """

    def __init__(
        self,
        session: Session,
        thread: Thread,
        serializer: Serializer | None = None,
        object: str | None = None,
    ) -> None:
        self._session, self._thread, self._object = session, thread, object
        self._encrypter = (
            Encrypter(serializer) if serializer and serializer.marks_as_encrypted else None
        )
        self._scratch = ""
        self._pages = 0

    def begin(self, *, skips_existing: bool = False) -> Op[None]:
        """Announces the scratch keys. From here on, a delete of the thread ends this restore."""
        if not self._scratch:
            self._scratch = random_id()
            try:
                yield from self._call(
                    begin=True, keep_for=SCRATCH_MS, skips_existing=skips_existing
                )
            except ConflictError:
                self._scratch = ""  # There is nothing to discard.
                raise

    def add(self, page: RawPage) -> Op[None]:
        if self._encrypter:
            with reporting_damage(self._thread):
                page = page._replace(
                    fields=(yield from off_loop(self._encrypter.page, page.fields))
                )
        yield from self._send(page)

    def _send(self, page: RawPage) -> Op[None]:
        yield from self.begin()
        for fields, members in _parts(page):
            self._pages += 1
            yield from self._call(fields, page=self._pages, members=members, keep_for=SCRATCH_MS)

    def restart(self) -> Op[None]:
        if self._encrypter:
            self._encrypter = Encrypter(self._encrypter.serializer)
        if self._scratch:
            # A page that is still on its way must not land in the next attempt.
            used, self._scratch, self._pages = self._scratch, "", 0
            yield from _discard(self._session, self._thread, used)

    def or_discard(self, op: Op[T]) -> Op[T]:
        """Runs `op`, which fills and commits this, and leaves no pages behind if it fails."""
        return or_clean_up(op, self.restart)

    def copy_from(self, source: Thread, **commit: Any) -> Op[bool]:
        """Makes the thread a copy of `source`, and returns whether there was one."""

        def copy() -> Op[bool]:
            if (yield from snapshot(self._session, source, self)) is None:
                return False
            yield from self.commit(**commit)
            return True

        return self.or_discard(copy())

    def commit(
        self,
        *,
        overwrite: bool = False,
        skips_existing: bool = False,
        only_at: str | None = None,
        as_new: bool = False,
        is_copy: bool = False,
        mark: str = "",
    ) -> Op[None]:
        """Puts the pages in place. The version starts with `mark` until the next write."""
        session = self._session
        if self._encrypter:
            yield from self._send(RawPage(self._encrypter.last_page(), ()))
        yield from health.learn_policy(session, self._thread)
        yield from self.begin()
        yield from self._call(
            commit=self._pages,
            op=mark + random_id(),
            overwrite=overwrite,
            skips_existing=skips_existing,
            version=only_at,
            as_new=as_new,
            is_copy=is_copy,
            token=held_token(session, self._thread),
        )
        self._scratch, self._pages = "", 0
        if not self._object:
            session.cache.forget(self._thread.id)

    def _call(self, fields: Sequence[bytes] = (), **args: Unpack[writing.RestoreArgs]) -> Op[None]:
        thread, args["object"] = self._thread, self._object
        reply = yield from writing.restore(self._session, thread, self._scratch, fields, **args)
        while reply.status == "more":
            reply = yield from writing.restore(self._session, thread, self._scratch, **args)
        if reply.status == "not_archived":
            raise StubGoneError
        if reply.status == "incomplete":
            raise StorageUnavailableError("a part of its copy was lost. Try again.", thread.id)
        if reply.status == "invalid":
            message = "the copy to be stored is not a whole thread. Export or copy it again."
            raise CorruptThreadError(message, thread.id)
        if reply.status != "ok":
            raise refusal(reply.status, thread.id)
        if reply.affects_runs:
            yield from writing.set_ttl(self._session, thread)
