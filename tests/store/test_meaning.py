"""Search by meaning: the embedder, the scores and the cache."""

import asyncio
import math
import sys
import threading

import pytest
from langchain_core.embeddings import Embeddings
from langgraph.store.base import PutOp, SearchOp

from redis_saver import RedisStore, migrate_items
from tests.support.styles import Style

from .helpers import INDEX, NS, count_letters, fill, keys


def test_an_item_scores_as_its_best_text(make_store):
    asked = []
    store = make_store(index={**INDEX, "embed": lambda t: asked.append(t) or count_letters(t)})
    many = PutOp(NS, "many", {"parts": ["d", "ab", "a"]}, ["parts[*]"])
    store.batch([many, PutOp(NS, "one", {"text": "ab"}), PutOp(NS, "zero", {"text": "z"})])
    store.put(NS, "no text", {"text": ""})
    assert asked == [["d", "ab", "a", "z"]]
    scores = {item.key: item.score for item in store.search(NS, query="a")}
    assert list(scores) == ["many", "one", "zero", "no text"]
    assert list(scores.values()) == [1, pytest.approx(0.5**0.5), 0, None]


@pytest.mark.parametrize(("distance", "score"), [("inner_product", 6), ("l2", -1)])
def test_other_distances(make_store, distance, score):
    store = make_store(index={**INDEX, "distance_type": distance})
    store.put(NS, "k", {"text": "aaab"})
    assert store.search(NS, query="aa")[0].score == pytest.approx(score, abs=1e-5)


async def test_an_async_embedder(make_store):
    async def embed(texts):
        return count_letters(texts)

    store = make_store(index={"dims": 4, "embed": embed})
    await store.aput(NS, "k", {"d": "d"})
    assert (await store.asearch(NS, query="d"))[0].score == 1


async def test_a_batch_embeds_each_query_once_and_side_by_side(make_styled):
    asked, both = [], threading.Barrier(2, timeout=10)

    class Model(Embeddings):
        def embed_documents(self, texts):
            return count_letters(texts)

        def embed_query(self, text):
            asked.append(text)
            both.wait()
            return count_letters([text])[0]

    store = make_styled(index={**INDEX, "embed": Model()})
    await store.batch([PutOp(NS, text, {"text": text}) for text in "abc"])
    searches = [SearchOp(NS, query=text, limit=1) for text in "aba"]
    found = await store.batch([*searches, SearchOp(NS, query="c", limit=0), SearchOp(NS, limit=1)])
    assert list(map(keys, found)) == [["a"], ["b"], ["a"], [], ["c"]]
    assert sorted(asked) == ["a", "b"]


async def test_a_batch_of_many_queries_gives_each_its_own_results(make_styled):
    store = make_styled(index=INDEX)
    await store.batch([PutOp(NS, text, {"text": text}) for text in "abcd"])
    queries = [letter * times for times in range(1, 11) for letter in "abcd"]
    found = await store.batch([SearchOp(NS, query=query, limit=1) for query in queries])
    assert list(map(keys, found)) == [[query[0]] for query in queries]


async def test_a_query_that_fails_cancels_the_others(make_store):
    cancelled = asyncio.Event()

    async def embed(texts):
        if texts == ["bad"]:
            raise ConnectionError("the model is down")
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    store = make_store(index={**INDEX, "embed": embed})
    with pytest.raises(ConnectionError):
        await store.abatch([SearchOp(NS, query="slow"), SearchOp(NS, query="bad")])
    await asyncio.wait_for(cancelled.wait(), 10)


def unreachable(texts):
    raise ConnectionError("the model is down")


async def test_a_bad_embedder_changes_nothing(make_styled):
    good = make_styled(index=INDEX)
    await good.put(NS, "k", {"text": "a"})
    for embed, error, words in [
        (unreachable, ConnectionError, "the model is down"),
        (lambda texts: [[1.0] * 3], ValueError, r"3 dimensions, and index\['dims'\] is 4"),
        (lambda texts: [[math.nan] * 4], ValueError, "finite"),
        (lambda texts: [1.0] * 4, TypeError, "a list of numbers for each text"),
    ]:
        store = make_styled(index={**INDEX, "embed": embed})
        with pytest.raises(error, match=words):
            await store.batch([PutOp(NS, "k", None), PutOp(NS, "new", {"text": "b"})])
        with pytest.raises(error, match=words):
            await store.search(NS, query="a")
        with pytest.raises(error, match=words):
            await store.batch([PutOp(NS, "k", None), *(SearchOp(NS, query=q) for q in "ab")])
    with pytest.raises(ValueError, match="0 vectors for 1 texts"):
        await make_styled(index={**INDEX, "embed": lambda texts: []}).put(NS, "k", {"text": "b"})
    assert [(item.key, item.score) for item in await good.search(NS, query="a")] == [("k", 1)]


def test_another_model_is_refused_until_the_items_are_embedded_again(make_store):
    old = make_store(index=INDEX)
    old.put(NS, "k", {"text": "a"})
    old.put(NS, "plain", {"text": "a"}, index=False)
    store = make_store(index={"dims": 2, "embed": lambda texts: [[1, 0]] * len(texts)})
    with pytest.raises(ValueError, match=r"item 'k' .* in 4 dimensions.*migrate_items"):
        store.search(NS, query="a")
    assert migrate_items(store, store, overwrite=True) == 2
    assert [item.score for item in store.search(NS, query="a")] == [1, None]


WIDE = {**INDEX, "dims": 256, "embed": lambda texts: [v * 64 for v in count_letters(texts)]}


def test_a_warm_search_fetches_only_what_changed(make_store, proxy):
    store, other = make_store(proxy.url, index=WIDE), make_store(index=WIDE)
    fill(other, 600)

    def best_and_kilobytes():
        proxy.reset_counts()
        return store.search(NS, query="d", limit=1)[0].key, proxy.bytes_received // 1000

    assert best_and_kilobytes()[1] > 600
    assert best_and_kilobytes() == ("599", 0)
    other.put(NS, "5", {"text": "d"})
    assert best_and_kilobytes() == ("5", 2)
    other.delete(NS, "5")
    assert best_and_kilobytes() < ("599", 30)


def test_the_cache_sees_changes_behind_the_newest_items(make_store):
    store = make_store(index=INDEX)

    def ranked():
        return keys(store.search(NS, query="b", offset=1, limit=100))

    fill(store, 40)
    assert len(ranked()) == 39
    store.delete(NS, "0")
    assert ranked()[0] == "2"
    # As many go as come in behind the 32 newest, so the total tells nothing.
    store.delete(NS, "1")
    store.batch([PutOp(NS, f"new{n}", {"text": "d"}) for n in range(33)])
    assert "new0" in ranked()


def test_the_cache_drops_what_was_used_longest_ago(make_store, proxy):
    store, fetched = make_store(proxy.url, index=WIDE, cache_size=150_000), []
    for user in "abc":
        fill(store, 50, (user,))
    for user in "abacab":
        proxy.reset_counts()
        store.search((user,), query="a")
        fetched.append(proxy.bytes_received > 50_000)
    assert fetched == [True, True, False, True, False, True]


def test_the_cache_keeps_what_fits(make_store, proxy):
    store = make_store(proxy.url, index=WIDE, cache_size=400_000)
    fill(store, 600)
    for kilobytes in (range(600, 700), range(250, 400)):
        proxy.reset_counts()
        assert keys(store.search(NS, query="b", limit=2)) == ["0", "1"]
        assert proxy.bytes_received // 1000 in kilobytes


def without_numpy(here):
    assert "redis_saver._items.embedding" not in sys.modules
    sys.modules["numpy"] = None
    store = RedisStore(here.url, prefix=here.prefix)
    store.put(NS, "k", {})
    with pytest.raises(ImportError) as refused:
        RedisStore(here.url, index=INDEX)
    return keys(store.search(NS, query="q")), str(refused.value)


@pytest.mark.parametrize("style", [Style("sync")])
async def test_only_an_index_needs_numpy(workers):
    advice = "A store's index needs numpy: pip install 'redis-saver[search]'"
    assert await workers.start(without_numpy).outcome() == (["k"], advice)


@pytest.mark.parametrize("nothing", [[], (), [""]])
def test_no_fields_means_that_nothing_is_embedded(make_store, nothing):
    store = make_store(index={"dims": 4, "embed": unreachable, "fields": nothing})
    store.put(NS, "k", {"text": "a"})
    store = make_store(index={**INDEX, "embed": unreachable})
    store.put(NS, "k", {"text": "a"}, index=nothing)
    store.update(NS, "k", lambda old: {"text": "b"})
    assert migrate_items(store, store, overwrite=True) == 1
