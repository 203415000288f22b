"""Moving a store's items: to and from a file, and in from any other store."""

import contextlib
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from os import PathLike
from typing import Any, cast

from langgraph.store.base import BaseStore, Item, PutOp

from redis_saver._files.container import ITEMS, File, Framer, FrameReader, opened
from redis_saver._files.output import Output
from redis_saver._format.serializer import Serializer
from redis_saver._io.call_styles import twins
from redis_saver._io.effects import Either, Op, off_loop
from redis_saver._items import names, records, writing
from redis_saver._items.backend import ITEMS_PER_CALL, Backend, Names
from redis_saver._items.names import Namespace
from redis_saver._langgraph.rebuilding import load_losslessly
from redis_saver._scripts.items import Change, Row
from redis_saver._telemetry import Audit
from redis_saver.errors import ConflictError, EncryptionKeyError, RedisSaverError
from redis_saver.store import Store
from redis_saver.transfer import _official_store, _sql_store
from redis_saver.transfer._source import is_from
from redis_saver.transfer._sql_store import SourceItem

# Each frame of an export is a msgpack list of rows, and the last frame is an empty list.
_ROWS_A_FRAME, _FIELDS = 64, 6
_PASSES = 8
_PAGE_SIZES = [ITEMS_PER_CALL * 4**n for n in range(_PASSES)]
_LARGEST_GROWN_PAGE = 4096

ItemKey = tuple[Namespace, str]


def _export_items(store: Store, file: File, *, prefix: Namespace = ()) -> Op[int]:
    """Write the items under `prefix` as they are stored, vectors too, and return how many.

    A file at the path is replaced only once the export is complete and on disk.
    """
    listed = Names(store._backend, prefix, _ROWS_A_FRAME)
    framer, count = Framer(), 0

    def write(rows: list[Row]) -> None:
        _check(rows)
        output.write(b"".join(framer.pack([row[:_FIELDS] for row in rows])))

    with Audit("export", None, namespace=prefix), contextlib.closing(Output(file)) as output:
        yield from off_loop(output.open, ITEMS)
        while part := (yield from listed.next_names()):
            if rows := list(filter(None, (yield from store._backend.read(part, vectors=True)))):
                yield from off_loop(write, rows)
                count += len(rows)
        yield from off_loop(write, [])
        yield from off_loop(output.finish)
    return count


export_items, aexport_items = twins(_export_items, on="store")


def _check(rows: Iterable[Row]) -> None:
    for row in rows:
        names.writable_name_of(*names.split(row.name))
        records.decode(row.name, row.value)
        if row.vectors:
            records.decode(row.name, row.vectors)


def _import_items(store: Store, file: File, *, overwrite: bool = False) -> Op[int]:
    """Store the items of an export, and return how many. A damaged file stores nothing.

    An item that exists is left as it is, unless `overwrite` is set.
    """
    stored, expected = 0, None if overwrite else 0
    with Audit("import", None, namespace=()), contextlib.ExitStack() as stack:
        stream = again = yield from off_loop(stack.enter_context, opened(file))
        if not (isinstance(file, str | PathLike) and stream.seekable()):
            again = stack.enter_context(tempfile.TemporaryFile())

        def read_and_keep(size: int) -> bytes:
            data = stream.read(size)
            if again is not stream:
                again.write(data)
            return data

        # A first pass, so that a file with any fault stores nothing.
        converted = partial(_reencrypted, store._backend.serializer)
        yield from off_loop(_check, map(converted, chain.from_iterable(_frames(read_and_keep))))
        yield from off_loop(again.seek, 0)
        frames = _frames(again.read)
        while rows := (yield from off_loop(next, frames, None)):
            rows = yield from off_loop(list, map(converted, rows))
            changes = [
                Change(r.name, r.value, r.vectors, r.ttl or None, expected, r.created, r.updated)
                for r in rows
            ]
            stored += yield from writing.apply(store._backend, changes)
    return stored


import_items, aimport_items = twins(_import_items, on="store")


def _reencrypted(serializer: Serializer, row: Row) -> Row:
    """Encrypt what an export has in the clear, and refuse what the store's key cannot open."""

    def reencrypt(encoded: bytes) -> bytes:
        content, about = records.decode(row.name, encoded)
        if not serializer.cipher_suffix:  # Such a serializer may encrypt as it serialises.
            value = load_losslessly(serializer.serde, content, names.describe(row.name))
            content = serializer.dump(value)
        else:
            content = serializer.encrypt(serializer.decrypt(content))
        return records.encode(
            row.name, records.Record(content, about), compress=not serializer.encrypts
        )

    if serializer.is_standard and not serializer.encrypts:
        return row
    return row._replace(value=reencrypt(row.value), vectors=row.vectors and reencrypt(row.vectors))


def _frames(read: Callable[[int], bytes]) -> Iterator[list[Row]]:
    reader = FrameReader(read)
    reader.check_header(ITEMS)
    while rows := reader.read_content(reader.read_head(), list):
        yield [Row(*row) for row in rows]
    reader.check_end()


def _migrate_items(
    source: BaseStore, store: Store, *, prefix: Namespace = (), overwrite: bool = False
) -> Op[int]:
    """Copy the items under `prefix` from any store, which is only read, and return how many.

    They keep their times and are embedded anew. Where the source does not tell an item's own
    `index` or `ttl`, it gets the default of `store`.
    An item that exists is left as it is, unless `overwrite` is set.
    """
    if not isinstance(source, BaseStore):
        raise TypeError(f"source must be a LangGraph store, not {type(source).__name__}")
    with Audit("import", None, namespace=prefix):
        if isinstance(source, Store):
            return (yield from _migrate_ours(source, store._backend, prefix, overwrite))
        prefix = names.namespace_at(names.path_of(prefix))
        copy = _migrate_official if is_from(source, _official_store.MODULE) else _migrate_by_pages
        return (yield from copy(source, store, prefix, overwrite))


migrate_items, amigrate_items = twins(_migrate_items, on="store")


def _migrate_by_pages(source: Any, store: Store, prefix: Namespace, overwrite: bool) -> Op[int]:
    done: set[ItemKey] = set()
    stored = 0
    # Pages by offset miss items if others expire meanwhile, or if the source orders equal times
    # anew for each page. So read again, in larger pages, until a pass finds nothing new.
    for size in _PAGE_SIZES:
        met: set[ItemKey] = set()
        offset, pages, done_before, limit = 0, 0, len(done), size
        while page := (yield from _page(source, prefix, limit, offset)):
            offset, pages = offset + len(page), pages + 1
            # The source passes over `offset` items for each page, so far pages are larger.
            limit = max(size, min(offset // 4, _LARGEST_GROWN_PAGE))
            found = {(item.namespace, item.key): item for item in page}
            # Some stores take ("user", "123") to be under ("user", "12").
            new = [
                i for at, i in found.items() if at not in done and at[0][: len(prefix)] == prefix
            ]
            met.update(found)
            done.update(found)
            for start in range(0, len(new), ITEMS_PER_CALL):
                part = yield from _sql_store.with_settings(
                    source, new[start : start + ITEMS_PER_CALL]
                )
                stored += yield from _copy(source, store, part, overwrite)
            if pages > 1 and len(met) < offset:
                break
        if pages <= 1 or (len(met) == offset and len(done) == done_before):
            return stored
    raise _source_keeps_changing(stored)


def _migrate_official(source: Any, store: Store, prefix: Namespace, overwrite: bool) -> Op[int]:
    """Copy until a pass finds nothing new, since a put moves an item to another key."""
    done: set[ItemKey] = set()
    stored = 0
    for _ in range(_PASSES):
        located = yield from _official_store.locate(source, prefix)
        if not (due := [key for item_key, key in located.items() if item_key not in done]):
            return stored
        for start in range(0, len(due), ITEMS_PER_CALL):
            part = yield from _official_store.read(source, due[start : start + ITEMS_PER_CALL])
            done.update((each.item.namespace, each.item.key) for each in part)
            stored += yield from _copy(source, store, part, overwrite)
    raise _source_keeps_changing(stored)


def _source_keeps_changing(stored: int) -> ConflictError:
    return ConflictError(
        f"The source's pages kept changing, so items may be missing beside the {stored:,} that "
        "were copied. Stop its writers and migrate again."
    )


def _page(source: BaseStore, prefix: Namespace, limit: int, offset: int) -> Op[Sequence[Item]]:
    blocking, awaiting = (
        partial(search, prefix, limit=limit, offset=offset, refresh_ttl=False)
        for search in (source.search, source.asearch)
    )
    try:
        page: Sequence[Item] = yield Either(blocking, awaiting)  # type: ignore[arg-type]
    except NotImplementedError:
        page = yield Either(blocking)  # A blocking store, under `amigrate_items`.
    return page


def _copy(source: BaseStore, store: Store, items: Sequence[SourceItem], overwrite: bool) -> Op[int]:
    backend = store._backend
    named = {names.name_of(each.item.namespace, each.item.key): each for each in items}
    if not overwrite:
        # Spares the embedder what an earlier attempt has copied.
        for row in filter(None, (yield from backend.read(list(named), values=False))):
            del named[row.name]
    # Where the source has a default, an item without a TTL was meant to stay.
    has_default = ((source.ttl_config or {}).get("default_ttl") or 0) > 0
    default_ttl = None if has_default else store._default_ttl
    puts = [
        PutOp(item.namespace, item.key, item.value, index, max(ttl, left) if left else default_ttl)
        for item, index, ttl, left in named.values()
    ]
    changes = [
        change._replace(
            expected=None if overwrite else 0,
            created=records.microseconds(each.item.created_at),
            updated=records.microseconds(each.item.updated_at),
            left=math.ceil(each.left * 60_000) or None,
        )
        for each, change in zip(
            named.values(), (yield from writing.prepare(backend, puts)), strict=True
        )
    ]
    return (yield from writing.apply(backend, changes))


def _migrate_ours(source: Store, backend: Backend, prefix: Namespace, overwrite: bool) -> Op[int]:
    """Read each item once, since both stores may be the same items under two keys or models."""

    def at_source(op: Op[Any]) -> Any:
        return Either(partial(source._driver.run, op), partial(source._driver.arun, op))

    listed = Names(source._backend, prefix, _ROWS_A_FRAME)
    serializer, stored = source._backend.serializer, 0
    while part := (yield at_source(listed.next_names())):
        # Read first, so that whatever is put or deleted from here on wins over the copy.
        held = {row.name: row for row in (yield from backend.read(part, values=overwrite)) if row}
        wanted = [name for name in part if overwrite or name not in held]
        puts: dict[Row, PutOp] = {}
        for row in filter(None, (yield at_source(source._backend.read(wanted)))):
            content = records.decode(row.name, row.value).content
            try:
                plain = serializer.decrypt(content)
                value = load_losslessly(serializer.serde, plain, names.describe(row.name))
            except Exception as error:
                is_ours = isinstance(error, RedisSaverError)
                may_be_other_key = isinstance(error, EncryptionKeyError) or not is_ours
                if not may_be_other_key or held.get(row.name, ())[:_FIELDS] != row[:_FIELDS]:
                    raise
                # An earlier attempt has put it under the new key, or this raises.
                backend.load(row)
            else:
                index, ttl = writing.settings_of(row)
                puts[row] = PutOp(*names.split(row.name), value, index, cast(Any, ttl))
        prepared = yield from writing.prepare(backend, list(puts.values()))
        changes = [
            change._replace(
                expected=held[row.name].updated if row.name in held else 0,
                created=row.created,
                updated=row.updated,
                left=row.left,
            )
            for row, change in zip(puts, prepared, strict=True)
        ]
        stored += yield from writing.apply(backend, changes)
    return stored
