"""Finds items and namespaces."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from langgraph.store.base import GetOp, Item, ListNamespacesOp, MatchCondition, SearchItem, SearchOp

from redis_saver._format.serializer import Typed
from redis_saver._io.effects import Op, off_loop
from redis_saver._items import filters, names, records
from redis_saver._items.backend import ITEMS_PER_CALL, OVERHEAD, Backend, Listing
from redis_saver._items.names import Namespace
from redis_saver._options import whole_number
from redis_saver._scripts import items
from redis_saver._scripts.items import ListItemsArgs, Row

if TYPE_CHECKING:
    from redis_saver._items.embedding import Embedder, Vectors

Scores = Mapping[str, float | None]

_MIN_FILTER_PAGE = 64
_MAX_OFFSET = 2**40


def get(backend: Backend, gets: Sequence[GetOp]) -> Op[list[Item | None]]:
    """Read items together. Each `refresh_ttl` must be the same."""
    wanted = [names.name_of(op.namespace, op.key) for op in gets]
    rows = yield from backend.read(wanted, renew=bool(gets[0].refresh_ttl))
    return [Item(**backend.item_of(row, backend.load(row))) if row else None for row in rows]


def search(backend: Backend, ops: Sequence[SearchOp]) -> Op[list[list[SearchItem]]]:
    """Run searches, whose distinct queries are embedded together first."""
    searches, pages = [_Search(backend, op) for op in ops], []
    vectors: dict[str, Vectors] = {}
    if backend.embedder:
        queries = [op.query for op in ops if op.query and op.limit]
        vectors = yield from backend.embedder.embed_queries(list(dict.fromkeys(queries)))
    for each in searches:
        pages.append((yield from each.run(vectors)))
    return pages


class CachedItem(NamedTuple):
    """An item as the cache has it: its row without the value, and the value decrypted."""

    row: Row
    plain: Typed


class _Search:
    """Fills one page of results from candidate entries, taken in order."""

    def __init__(self, backend: Backend, op: SearchOp) -> None:
        if op.query is not None and not isinstance(op.query, str):
            raise TypeError(f"query must be a string, not {type(op.query).__name__}")
        self._backend, self._op = backend, op
        self._path, self._test = names.path_of(op.namespace_prefix), filters.parse(op.filter)
        self._remaining = whole_number("limit", op.limit, 0)
        self._skip = min(whole_number("offset", op.offset, 0), _MAX_OFFSET)
        self._found: dict[str, SearchItem] = {}
        self._expiring: list[str] = []

    def run(self, vectors: Mapping[str, "Vectors"]) -> Op[list[SearchItem]]:
        query, embedder = self._op.query, self._backend.embedder
        if self._remaining and embedder and query:
            yield from self._by_meaning(embedder, vectors[query])
        elif self._remaining:
            yield from self._by_time()
        if self._op.refresh_ttl:
            yield from self._backend.read(self._expiring, values=False, renew=True)
        return list(self._found.values())

    def _by_time(self) -> Op[None]:
        if self._test:
            first = max(self._skip + self._remaining, _MIN_FILTER_PAGE)
            listing = Listing(self._backend, self._path, first=first)
        else:
            listing = Listing(self._backend, self._path, first=self._remaining, skip=self._skip)
            self._skip = 0
        while self._remaining and (page := (yield from listing.next_page())):
            yield from self._collect(page.entries, page.epoch, {})

    def _by_meaning(self, embedder: "Embedder", query: "Vectors") -> Op[None]:
        from redis_saver._items.ranking import rank  # It needs numpy.

        epoch, scores = yield from rank(self._backend, embedder, self._path, query)
        for part in scores.best_first():
            yield from self._collect(list(part), epoch, part)
            if not self._remaining:
                break

    def _collect(self, entries: Sequence[str], epoch: str, scores: Scores) -> Op[None]:
        if not self._test:
            entries, self._skip = entries[self._skip :], max(0, self._skip - len(entries))
        while entries and self._remaining:
            size = ITEMS_PER_CALL if self._test else min(self._remaining, ITEMS_PER_CALL)
            fetched = yield from self._fetch(entries[:size], epoch)
            if len(fetched) < ITEMS_PER_CALL:
                self._add_matches(fetched, scores)
            else:
                yield from off_loop(self._add_matches, fetched, scores)
            entries = entries[size:]

    def _fetch(self, entries: Sequence[str], epoch: str) -> Op[dict[str, CachedItem]]:
        """Fetch the items that no earlier search left in the cache. Some may be gone by now."""
        backend = self._backend
        fetched = {entry: backend.cache.get((epoch, entry)) for entry in entries}
        missing = [entry for entry in entries if not fetched[entry]]
        rows = yield from backend.read(list(map(names.name_in, missing)))
        for entry, row in zip(missing, rows, strict=True):
            if not row:
                del fetched[entry]
                continue
            plain = backend.serializer.decrypt(records.decode(row.name, row.value).content)
            fetched[entry] = CachedItem(Row(*row[:4], b"", b""), plain)
            if row.updated == names.time_in(entry):
                size = OVERHEAD + 2 * len(entry) + len(plain[1])
                backend.cache.put((epoch, entry), fetched[entry], size)
        return fetched

    def _add_matches(self, fetched: Mapping[str, CachedItem], scores: Scores) -> None:
        for entry, (row, plain) in fetched.items():
            value = self._backend.serializer.from_plain(plain)
            if row.name in self._found or (self._test and not self._test(value)):
                continue
            if self._skip:
                self._skip -= 1
                continue
            fields = self._backend.item_of(row, value)
            self._found[row.name] = SearchItem(**fields, score=scores.get(entry))
            if row.ttl:
                self._expiring.append(row.name)
            self._remaining -= 1
            if not self._remaining:
                return


def list_namespaces(backend: Backend, ops: Sequence[ListNamespacesOp]) -> Op[list[list[Namespace]]]:
    pages = []
    for op in ops:
        pages.append((yield from _namespaces(backend, op)))
    return pages


def _namespaces(backend: Backend, op: ListNamespacesOp) -> Op[list[Namespace]]:
    limit = whole_number("limit", op.limit, 0)
    skip = min(whole_number("offset", op.offset, 0), _MAX_OFFSET)
    depth = None if op.max_depth is None else whole_number("max_depth", op.max_depth, 1)
    path, patterns = _narrowed(op.match_conditions or ())
    # Redis can skip, or cut to a depth, only where no namespace is tested here.
    args = ListItemsArgs(path=path, skip=0, limit=ITEMS_PER_CALL)
    if depth and not patterns:
        args["depth"] = min(depth, names.MAX_LABELS)
    elif not patterns:
        args["skip"], skip = skip, 0
    found: dict[Namespace, None] = {}
    while len(found) < skip + limit:
        page = yield from items.paths(backend.session, args)
        for namespace in map(names.namespace_at, page.paths):
            if all(_matches(namespace, pattern) for pattern in patterns):
                found[namespace[:depth]] = None
        if not (page.after or page.resume):
            break
        args["after"], args["skip"], args["resume"] = page.after, page.skip, page.resume
    return list(found)[skip : skip + limit]


def _narrowed(conditions: Sequence[MatchCondition]) -> tuple[str, list[MatchCondition]]:
    """Return a path that every match is under, and the conditions that it does not ensure."""
    start: Namespace = ()
    for kind, labels in conditions:
        names.path_of(labels)
        if kind not in ("prefix", "suffix"):
            raise ValueError(f"match_type must be prefix or suffix, not {reprlib.repr(kind)}")
        if kind == "prefix":
            start = tuple(labels[: [*labels, "*"].index("*")])
    ensured = ("prefix", start)
    return names.path_of(start), [c for c in conditions if (c[0], tuple(c[1])) != ensured]


def _matches(namespace: Namespace, condition: MatchCondition) -> bool:
    step = 1 if condition.match_type == "prefix" else -1
    pairs = zip(namespace[::step], condition.path[::step], strict=False)
    return len(namespace) >= len(condition.path) and all(p in (label, "*") for label, p in pairs)
