"""Items from LangGraph's SQL stores keep the settings that they were put with."""

import contextlib
import sqlite3

import pytest
from langgraph.store.base import PutOp
from langgraph.store.memory import InMemoryStore
from langgraph.store.postgres import AsyncPostgresStore, PostgresStore
from langgraph.store.sqlite import AsyncSqliteStore, SqliteStore

import redis_saver
from redis_saver import migrate_items
from tests.support.postgres import postgres_server
from tests.support.styles import Style

from .helpers import INDEX, NS, count_letters, key_of, keys


def test_a_large_source_is_read_in_growing_pages(store):
    limits = []

    class Source(InMemoryStore):
        def search(self, prefix, /, *, limit, **options):
            limits.append(limit)
            return super().search(prefix, limit=limit, **options)

    source = Source()
    source.batch([PutOp(NS, str(n), {"n": n}) for n in range(3000)])
    assert migrate_items(source, store) == 3000
    assert {item.value["n"] for item in store.search(NS, limit=4000)} == set(range(3000))
    assert limits[:9] == sorted(limits[:9]) and limits[8] > 2 * limits[0]


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
async def test_an_item_expires_when_it_would_have(make_store, client, tmp_path, database):
    store = make_store(ttl={"default_ttl": 5})

    def lives():
        found = sorted(keys(store.search(NS, refresh_ttl=False)))
        return {key: round(client.ttl(key_of(store, f"item:users.7..{key}")) / 60) for key in found}

    async with contextlib.AsyncExitStack() as stack:
        if database == "sqlite":
            url, kinds = str(tmp_path / "db"), (SqliteStore, AsyncSqliteStore)
        else:
            url, kinds = stack.enter_context(postgres_server()), (PostgresStore, AsyncPostgresStore)
        source = stack.enter_context(kinds[0].from_conn_string(url))
        source.setup()
        source.put(NS, "expired", {}, ttl=-0.1)
        source.put(NS, "aged", {}, ttl=20)
        source.conn.execute("UPDATE store SET ttl_minutes = 60")
        source.put(NS, "plain", {})
        awaiting = await stack.enter_async_context(kinds[1].from_conn_string(url))
        for each in (source, awaiting):
            for style in map(Style, ("sync", "async")):
                assert await style(redis_saver).migrate_items(each, store, overwrite=True) == 2
                assert lives() == {"aged": 20, "plain": 5}
        source.ttl_config = {"default_ttl": 60}
        migrate_items(source, store, overwrite=True)
    migrate_items(store, store, overwrite=True)
    assert lives() == {"aged": 20, "plain": 0}
    store.get(NS, "aged")
    assert lives()["aged"] == 60


class NoExtensions(sqlite3.Connection):
    """Not every Python can load sqlite-vec, which only a search by meaning needs."""

    enable_load_extension = load_extension = lambda *_: None


def test_what_was_kept_from_the_embedder_still_is(make_store):
    asked, value = [], {"text": "a", "tags": ["b", "c"]}
    store = make_store(index={"dims": 4, "embed": lambda t: asked.extend(t) or count_letters(t)})
    connection = sqlite3.connect(":memory:", isolation_level=None, factory=NoExtensions)
    with contextlib.closing(connection):
        source = SqliteStore(connection, index=INDEX)
        source.setup()
        source.put(NS, "none", {**value, "secret": 1}, index=False)
        source.put(NS, "some", {**value, "secret": 2}, index=["tags[*]"])
        source.put(NS, "usual", {"text": "d"})
        migrate_items(source, store)
    assert sorted(asked) == ["b", "c", '{"text": "d"}']
