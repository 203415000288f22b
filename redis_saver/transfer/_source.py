"""Reading another saver through LangGraph's interface, however its `list` falls short."""

import asyncio
import contextlib
import heapq
import itertools
import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from langgraph.checkpoint.base import CheckpointTuple, DeltaChannelHistory
from langgraph.checkpoint.serde.types import INTERRUPT
from langgraph.types import Interrupt

from redis_saver._format.keys import Thread
from redis_saver._io.drivers import in_thread
from redis_saver._io.effects import Either, Op, T, off_loop
from redis_saver._io.loops import running_loop
from redis_saver._langgraph.configs import configurable
from redis_saver._langgraph.private import Transcript, TranscriptRef
from redis_saver._langgraph.rebuilding import reporting_losses
from redis_saver._langgraph.task_paths import has_unnamed_tasks, possible_subgraphs
from redis_saver._scripts import reading, runs
from redis_saver._scripts.session import Session
from redis_saver._telemetry import logger
from redis_saver._threads import finding
from redis_saver._threads.metadata import Metadata
from redis_saver._turns.unfinished import kept_ancestor
from redis_saver.errors import RedisSaverError
from redis_saver.saver import Saver

_PAGE = 500
_KEYS_A_SCAN = 5000
_KNOWN_TO_LIST_ALL = ("langgraph.checkpoint.", "redis_saver.")
SOURCE_MOVED = "it changed at the source while it was copied; run the migration again"


class NotCopiedError(Exception):
    """Says why one thread cannot be copied faithfully."""


class Location(NamedTuple):
    ns: str
    id: str


class Expiry(NamedTuple):
    """A thread's pin, the TTL that was set on it, and that of the saver that wrote it."""

    pinned: bool = False
    own_ttl: int | None = None
    saver_ttl: int | None = None


Visit = Callable[[CheckpointTuple], object]
"""Takes each checkpoint that is listed. It may see one twice."""


def thread_of(saved: CheckpointTuple) -> Any:
    return saved.config["configurable"]["thread_id"]


def location_of(saved: CheckpointTuple) -> Location:
    return Location(saved.config["configurable"].get("checkpoint_ns") or "", saved.checkpoint["id"])


def parent_of(saved: CheckpointTuple) -> str | None:
    return configurable(saved.parent_config).get("checkpoint_id") or None


def config_at(thread_id: Any, location: Location | None) -> Any:
    """Make the config of a location or, without one, of the thread's latest root checkpoint."""
    at = (
        {"checkpoint_ns": location.ns, "checkpoint_id": location.id}
        if location
        else {"checkpoint_ns": ""}
    )
    return {"configurable": {"thread_id": thread_id, **at}}


def is_from(thing: object, module: str) -> bool:
    """Tell whether an object's class, or a base of it, is in an optional package or module."""
    return any(f"{cls.__module__}.".startswith(f"{module}.") for cls in type(thing).__mro__)


def expiry_of(session: Session, thread: Thread) -> Op[Expiry]:
    [reply] = yield from reading.info(session, thread)
    facts: Mapping[str, Any] = reply.thread or {}
    return Expiry(bool(facts.get("pinned")), facts.get("own_ttl"), facts.get("saver_ttl"))


def thread_names(session: Session, prefix: str = "") -> Op[list[str]]:
    names, found = finding.Names(session, prefix), []
    while (entries := (yield from names.next_page())) is not None:
        found += [entry.thread_id for entry in entries]
    return found


def awaited(saver: object, call: Callable[[], Awaitable[T]]) -> Op[T]:
    """Make a call on the connection of an async saver."""

    async def awaiting() -> T:
        return await call()

    def blocking() -> T:
        # As such a saver's own blocking methods do.
        loop = getattr(saver, "loop", None)
        if not loop or not loop.is_running() or loop is running_loop():
            raise TypeError(f"{type(saver).__name__} is async, so use amigrate.")
        return asyncio.run_coroutine_threadsafe(awaiting(), loop).result()

    result: T = yield Either(blocking, awaiting)
    return result


def scan(saver: object, client: Any, start: str, **options: Any) -> Op[list[str]]:
    """List the keys with this start, through a saver's Redis or Valkey client."""
    pattern = re.sub(r"([][*?\\])", r"\\\1", start) + "*"
    found = client.scan_iter(match=pattern, count=_KEYS_A_SCAN, **options)

    async def collect() -> list[Any]:
        return [key async for key in found]

    is_async = hasattr(found, "__aiter__")
    keys = yield from awaited(saver, collect) if is_async else off_loop(lambda: list(found))
    return list(map(text_of, keys))


def text_of(key: str | bytes) -> str:
    return key.decode() if isinstance(key, bytes) else key


@dataclass
class _Listed:
    """What one call to `list` returned, without its values."""

    count: int = 0
    newest: str = ""
    oldest: list[str] = field(default_factory=list)
    """The two lowest ids."""
    steps: set[Any] = field(default_factory=set)

    def add(self, saved: CheckpointTuple) -> None:
        self.count += 1
        self.newest = max(self.newest, saved.checkpoint["id"])
        self.oldest = heapq.nsmallest(2, {*self.oldest, saved.checkpoint["id"]})
        self.steps.add((saved.metadata or {}).get("step"))


class Source:
    def __init__(self, savers: list[Any], not_rebuilt: set[str], as_plain: Collection[str]) -> None:
        """Take the saver to read and then those that it wraps, as `open_source` prepares them.

        The savers add each class that they cannot rebuild to `not_rebuilt`. That fails a thread,
        unless the class is in `as_plain`.
        """
        self._not_rebuilt, self._as_plain = not_rebuilt, as_plain
        self.saver = saver = savers[0]
        self._ours = next((each for each in savers if isinstance(each, Saver)), None)
        # PostgresSaver loads a whole result at once. Others are not asked for pages, since not
        # all order by id across threads and namespaces, as paging needs.
        is_postgres = is_from(saver, "langgraph.checkpoint.postgres")
        # ShallowPostgresSaver fails on `before`, and has one checkpoint a namespace.
        self._lists_once = is_from(saver, "langgraph.checkpoint.postgres.shallow")
        self._page = _PAGE if is_postgres and not self._lists_once else None
        # Some savers list only within one thread, and there only one namespace at a time.
        listers = (type(saver).list.__module__, type(saver).alist.__module__)
        self._lists_all = all(name.startswith(_KNOWN_TO_LIST_ALL) for name in listers)

    def get(self, thread_id: Any, location: Location | None) -> Op[CheckpointTuple | None]:
        saved: CheckpointTuple | None = yield from self.call(
            "get_tuple", config_at(thread_id, location)
        )
        if not (saved and saved.pending_writes):
            return saved
        # LangGraph 0.2 stored a question without its list, which 1.2 cannot resume.
        writes = [
            (task, channel, [value] if channel == INTERRUPT and type(value) is Interrupt else value)
            for task, channel, value in saved.pending_writes
        ]
        return saved._replace(pending_writes=writes)

    def head(self, thread_id: Any) -> Op[CheckpointTuple]:
        if head := (yield from self.get(thread_id, None)):
            return head
        if (yield from self.metadata(thread_id)):
            raise NotCopiedError("it has only metadata so far; run its first turn, or delete it")
        raise NotCopiedError("the source has no such thread, or no root checkpoint of it")

    def losslessly(self, op: Op[T]) -> Op[T]:
        """Run an operation that reads the source. Raise if an object came back as plain data."""
        self._not_rebuilt.clear()
        result = yield from op
        if lost := sorted(self._not_rebuilt.difference(self._as_plain)):
            raise NotCopiedError(
                f"the source's serializer cannot rebuild {', '.join(lost)}; make the class "
                "importable and allow it there, or name it in as_plain to keep only its data"
            )
        return result

    def forget(self) -> None:
        """Free what was cached of the threads so far, since none is read again."""
        if self._ours:
            self._ours._session.cache.clear()

    def metadata(self, thread_id: Any) -> Op[Metadata]:
        """Read the thread's metadata, which only this package's savers have."""
        if not (saver := self._ours):
            return {}
        thread = saver._session.thread(thread_id)
        info = yield from finding.thread_info(saver._session, thread, saver._serializer)
        if info and info.metadata is None:
            raise NotCopiedError("its metadata cannot be read at the source")
        return (info and info.metadata) or {}

    def open_runs(self) -> Op[list[tuple[str, str]]]:
        """List the thread and the id of each background run that has yet to end."""
        if not (saver := self._ours):
            return []
        return (yield from runs.newest(saver._session, ("queued", "running"), -1))[::-1]

    def expiry(self, thread_id: Any, head: Location) -> Op[Expiry]:
        if not (saver := self._ours):
            return Expiry()
        return (yield from expiry_of(saver._session, saver._session.thread(thread_id)))

    def updated_by(self, saved: CheckpointTuple) -> Op[str | None]:
        """Name the checkpoint that an update follows, past any updates that were trimmed."""
        if saved.metadata.get("source") != "update":
            return None
        if not (saver := self._ours):
            return parent_of(saved)
        kept = yield from kept_ancestor(saved, saver._session)
        return str(kept["configurable"]["checkpoint_id"]) if kept else None

    def transcript(self, thread_id: Any, location: Location, ref: TranscriptRef) -> Op[Transcript]:
        return self.call("get_transcript", config=config_at(thread_id, location), ref=ref)

    def delta_history(
        self, thread_id: Any, location: Location, channels: Collection[str]
    ) -> Op[Mapping[str, DeltaChannelHistory]]:
        config = config_at(thread_id, location)
        return self.call("get_delta_channel_history", config=config, channels=sorted(channels))

    def last_active(self, thread_ids: list[str] | None) -> Op[dict[Any, str]]:
        """Find the named threads or all, each with a text that sorts by when it was written."""
        # This package's index lists threads without reading them, unless a wrapper may differ.
        is_indexed = self.saver is self._ours
        found = {} if is_indexed or thread_ids is not None else (yield from self._listed_threads())
        for thread_id in thread_ids or ():
            head = None if is_indexed else (yield from self.get(thread_id, None))
            found[thread_id] = head.checkpoint["id"] if head else ""
        if not (saver := self._ours):
            return found
        session = saver._session
        for name in (yield from thread_names(session)) if thread_ids is None else thread_ids:
            info = yield from finding.thread_info(session, session.thread(name), saver._serializer)
            if info and info.checkpoints and is_indexed:
                found[name] = info.updated_at.isoformat(timespec="microseconds")
            elif info and not info.checkpoints and info.metadata != {}:
                found[name] = ""
        return found

    def _listed_threads(self) -> Op[dict[Any, str]]:
        oldest: dict[Any, tuple[Location, str | None]] = {}
        newest: dict[Any, str] = {}

        def visit(saved: CheckpointTuple) -> None:
            thread_id, location, parent = thread_of(saved), location_of(saved), parent_of(saved)
            newest[thread_id] = max(newest.get(thread_id, ""), location.id)
            if thread_id not in oldest or location < oldest[thread_id][0]:
                oldest[thread_id] = location, parent

        if not (yield from self._list_all(None, visit)):
            # The source cannot page, so look for proof that its list was cut off.
            listed = dict(oldest)
            yield from self._list(None, visit, filter={"step": -1})
            is_cut = oldest != listed
            for thread_id, (location, parent) in listed.items():
                if not is_cut and parent and parent < location.id:
                    is_cut = bool((yield from self.get(thread_id, Location(location.ns, parent))))
            if is_cut:
                raise RedisSaverError(
                    "The source lists only a part of its checkpoints, so some threads would be "
                    "missed. Nothing was copied. Name the threads with thread_ids."
                )
        if not newest and not self._lists_all:
            raise RedisSaverError(
                "The source lists no threads, as some savers never do. Nothing was copied. "
                "Name the threads with thread_ids."
            )
        return newest

    def lineage(self, thread_id: Any, head: CheckpointTuple) -> Op[dict[Location, str | None]]:
        """Find each checkpoint of the thread, with its parent's id."""
        parents: dict[Location, str | None] = {}
        subgraphs: set[str] = set()
        may_hide_more = False

        def visit(saved: CheckpointTuple) -> None:
            nonlocal may_hide_more
            if str(thread_of(saved)) == str(thread_id):
                parents[location_of(saved)] = parent_of(saved)
                if not self._lists_all:
                    subgraphs.update(possible_subgraphs(saved))
                    may_hide_more = may_hide_more or has_unnamed_tasks(saved)

        def is_cut() -> Op[bool]:
            return location_of(head) not in parents or (
                yield from self._omits_a_parent(thread_id, parents)
            )

        config = {"configurable": {"thread_id": thread_id}}
        yield from self._list_all(config, visit)
        if (yield from is_cut()):
            # Old forks and subgraphs are nobody's parents, but a filter by step finds them.
            for step in itertools.count(-1):
                listed = yield from self._list(config, visit, filter={"step": step})
                is_past_end = not listed.count and step >= head.metadata.get("step", 0)
                if is_past_end or listed.steps - {step}:
                    break
            if (yield from is_cut()):
                raise NotCopiedError(
                    "the source does not list all of its checkpoints, so forks and subgraphs "
                    "could be missed; if it was in use, run the migration again"
                )
        if not any(location.ns for location in parents):
            yield from self._list_each(thread_id, subgraphs, visit)
            if may_hide_more:
                found = {location.ns for location in parents}
                others = yield from self._other_namespaces(thread_id, found)
                yield from self._list_each(thread_id, others, visit)
        return parents

    def _other_namespaces(self, thread_id: Any, found: set[str]) -> Op[set[str]]:
        """Name the subgraphs of a thread that no list showed and no checkpoint points to."""
        # A saver that lists across threads lists across namespaces. Others may raise anything.
        with contextlib.suppress(AssertionError, AttributeError, KeyError, TypeError, ValueError):
            if found == {""} and (yield from self._list(None, thread_of, limit=1)).count:
                return set()
        raise NotCopiedError(
            "it uses the functional API, whose subgraphs cannot be found in a source that lists "
            "one namespace at a time; pass a subclass whose `list` covers all when given None"
        )

    def _list_each(self, thread_id: Any, namespaces: set[str], visit: Visit) -> Op[None]:
        """List these namespaces one by one, and those that `visit` adds to them meanwhile."""
        asked: set[str] = set()
        while unasked := namespaces - asked:
            asked |= unasked
            for first in unasked:
                for call in itertools.count():
                    # A node's further subgraphs are numbered.
                    ns = f"{first}|{call}" if call else first
                    latest = yield from self.get(thread_id, Location(ns, ""))
                    if not latest or location_of(latest).ns != ns:
                        break
                    config = {"configurable": {"thread_id": thread_id, "checkpoint_ns": ns}}
                    yield from self._list_all(config, visit)

    def _omits_a_parent(self, thread_id: Any, parents: dict[Location, str | None]) -> Op[bool]:
        """Tell whether the source has the parent of one of these checkpoints, but left it out."""
        for location, parent in parents.items():
            if parent and (older := Location(location.ns, parent)) not in parents:
                saved = yield from self.get(thread_id, older)
                # A shallow saver answers with its one checkpoint, whichever is asked for.
                if saved and location_of(saved) == older:
                    return True
        return False

    def _list_all(self, config: Any, visit: Visit) -> Op[bool]:
        """List page by page. Return whether `before` works, without which a cap hides the rest."""
        limit, before = self._page, None
        first = listed = yield from self._list(config, visit, limit=limit)
        while listed.count and not self._lists_once:
            # Copied threads share checkpoint ids, so a page starts again at the last id.
            if limit and listed.count == limit and len(listed.oldest) == 1:
                limit *= 2
            else:
                before = listed.oldest[-1]
            at = before and {"configurable": {"checkpoint_id": before}}
            listed = yield from self._list(config, visit, before=at, limit=limit)
            if before and listed.newest >= before:
                yield from self._raise_limit(config, visit, first.count)
                return False
        return True

    def _raise_limit(self, config: Any, visit: Visit, count: int) -> Op[None]:
        """Get past a cap that is only the default of `limit`."""
        limit = count + 1
        try:
            while (yield from self._list(config, visit, limit=limit)).count == limit:
                limit *= 2
        except Exception as error:
            if config is None:
                error.add_note(f"while listing {limit} checkpoints; name the threads instead")
                raise
            # Within one thread, `lineage` finds the rest by filtering on each step.
            logger.info("The source refused to list %d checkpoints: %s", limit, type(error))

    def _list(self, config: Any, visit: Visit, **options: Any) -> Op[_Listed]:
        """Read one list to its end, since SQL savers hold a lock while they list."""
        listed = _Listed()

        def take(saved: CheckpointTuple) -> None:
            listed.add(saved)
            visit(saved)

        def blocking() -> None:
            for saved in self.saver.list(config, **options):
                take(saved)

        async def awaiting() -> None:
            async for saved in self.saver.alist(config, **options):
                take(saved)

        yield from self._either("list", blocking, awaiting)
        return listed

    def call(self, name: str, *args: Any, **kwargs: Any) -> Op[Any]:
        blocking = partial(getattr(self.saver, name), *args, **kwargs)
        awaiting = partial(getattr(self.saver, f"a{name}"), *args, **kwargs)
        return self._either(name, blocking, awaiting)

    def _either(
        self, name: str, blocking: Callable[[], Any], awaiting: Callable[[], Awaitable[Any]]
    ) -> Op[Any]:
        def call() -> Any:
            with reporting_losses(self._not_rebuilt.add):
                return blocking()

        async def acall() -> Any:
            try:
                with reporting_losses(self._not_rebuilt.add):
                    return await awaiting()
            except NotImplementedError:
                return await in_thread(call)

        try:
            return (yield Either(call, acall))
        except NotImplementedError as error:
            raise TypeError(
                f"{type(self.saver).__name__} cannot do {name} ({error!r}). If it has only async "
                "methods, use amigrate. If its data is encrypted, give it its serde."
            ) from error
