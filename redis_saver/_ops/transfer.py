"""Moving a thread as raw pages: a consistent snapshot out, and one atomic step in."""

from typing import Any, NamedTuple, Protocol

from redis_saver._io.faults import damaged
from redis_saver._io.requests import Op
from redis_saver._ops.refusals import refusal
from redis_saver._ops.state import held_token
from redis_saver._ops.store import Store
from redis_saver._storage.keys import Thread, random_id
from redis_saver._telemetry import logger
from redis_saver.errors import StorageUnavailableError

_UNDISTURBED_ATTEMPTS = 3
# Scratch keys that a crashed caller leaves behind go after this long.
_SCRATCH_MS = 10 * 60 * 1000


class RawPage(NamedTuple):
    fields: list[bytes]
    """Names and values of the thread's hash, alternating."""
    members: list[str]


class Sink(Protocol):
    def restart(self) -> Op[None]:
        """Forget the pages so far: the thread changed while they were read."""

    def add(self, page: RawPage) -> Op[None]: ...


def snapshot(store: Store, thread: Thread, sink: Sink) -> Op[str | None]:
    """Hands all of one state of the thread to `sink`. Returns its version, or None if no thread.

    No writer waits. If the thread keeps changing, Redis is asked to copy it in one step.
    """
    for attempt in range(_UNDISTURBED_ATTEMPTS + 1):
        frozen = attempt == _UNDISTURBED_ATTEMPTS or None
        scratch = thread.scratch_keys() if frozen else ()
        request: dict[str, Any] = {"cursor": "0", "after": "", "freeze": frozen}
        stamp = None
        while True:
            request.update(frozen=frozen, patience=_SCRATCH_MS)
            reply = yield from store.call("dump", thread, request, scratch=scratch)
            if reply.status == "unknown" and stamp is None:
                return None
            stamp = stamp or reply["stamp"]
            if reply.get("stamp") != stamp:
                break
            yield from sink.add(RawPage(reply.payloads[1:], reply["members"]))
            request = {"cursor": reply.get("cursor"), "after": reply.get("after")}
            if not any(request.values()):
                if frozen:
                    yield from store.call("restore", thread, {"discard": True}, scratch=scratch)
                return str(reply["version"])
        yield from sink.restart()
    raise StorageUnavailableError("its snapshot was lost while it was read. Try again.", thread.id)


class Restore:
    """A `Sink` that builds a thread out of sight."""

    def __init__(self, store: Store, thread: Thread) -> None:
        self._store, self._thread = store, thread
        self._scratch = thread.scratch_keys()
        self._pages = 0

    def add(self, page: RawPage) -> Op[None]:
        self._pages += 1
        request = {"page": self._pages, "members": page.members, "patience": _SCRATCH_MS}
        yield from self._call(request, page.fields)

    def restart(self) -> Op[None]:
        if self._pages:
            self._pages = 0
            yield from self._call({"discard": True})
            # A page that is still on its way must not land in the next attempt.
            self._scratch = self._thread.scratch_keys()

    def commit(
        self, *, overwrite: bool = False, only_at: str | None = None, as_new: bool = False
    ) -> Op[None]:
        store = self._store
        request = {
            "commit": self._pages,
            "op": random_id(),
            "overwrite": overwrite or None,
            "version": only_at,
            "as_new": as_new or None,
            "token": held_token(store, self._thread),
            "ttl": store.options.ttl_ms,
        }
        yield from self._call(request)
        self._pages = 0

    def discard_after_error(self) -> Op[None]:
        try:
            if self._pages:
                request = {"discard": True}
                yield from self._store.call(
                    "restore", self._thread, request, scratch=self._scratch, patience=0
                )
        except StorageUnavailableError as error:
            logger.warning("Could not discard half a copy, which will expire: %s", error)

    def _call(self, request: dict[str, Any], fields: list[bytes] | None = None) -> Op[None]:
        store, thread = self._store, self._thread
        reply = yield from store.call(
            "restore", thread, request, fields or (), scratch=self._scratch, lane=store.write_lane
        )
        if reply.status == "incomplete":
            raise StorageUnavailableError("a part of its copy was lost. Try again.", thread.id)
        if reply.status == "invalid":
            raise damaged(thread.id, "the copy to be stored is not a whole thread")
        if reply.status != "ok":
            raise refusal(reply.status, thread.id)


def copy_thread(store: Store, source: Thread, target: Thread, **commit: Any) -> Op[None]:
    """Does nothing if there is no source. `commit` is passed to `Restore.commit`."""
    restore = Restore(store, target)
    try:
        if (yield from snapshot(store, source, restore)) is not None:
            yield from restore.commit(**commit)
    except Exception:
        yield from restore.discard_after_error()
        raise
