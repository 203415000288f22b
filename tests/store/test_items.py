"""What a store does with items, in both call styles where they differ."""

import copy
import dataclasses
import functools
import os
import uuid
from datetime import UTC, datetime, timedelta

import cloudpickle
import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.store.base import GetOp, InvalidNamespaceError, ListNamespacesOp, PutOp, SearchOp
from pydantic import BaseModel, Field, RootModel

from redis_saver import CorruptThreadError, LimitExceededError, RedisStore
from tests.support.waiting import wait_for

from .helpers import BRIEF, INDEX, NS, fill, increment, key_of, keys


async def test_an_overwrite_keeps_its_creation_and_moves_to_the_top(make_styled):
    store = make_styled()
    await store.put(NS, "a", {"when": datetime(2030, 1, 1, tzinfo=UTC), "raw": b"\xff"})
    first = await store.get(NS, "a")
    await store.put(NS, "b", {})
    await store.put(NS, "a", {**first.value, "more": 1})
    second = await store.get(NS, "a")
    assert second.value == {"when": datetime(2030, 1, 1, tzinfo=UTC), "raw": b"\xff", "more": 1}
    assert first.updated_at == first.created_at == second.created_at < second.updated_at
    assert abs(second.updated_at - datetime.now(UTC)) < timedelta(minutes=5)
    assert keys(await store.search(NS, query="no index, so this lists")) == ["a", "b"]


def test_a_batch_reads_first_and_its_last_write_wins(store):
    store.put(NS, "a", {"n": 0})
    ops = [PutOp(NS, "a", {"n": 1}), GetOp(NS, "a"), PutOp(NS, "a", {"n": 2}), GetOp(NS, "b")]
    results = store.batch(iter([*ops, SearchOp(NS), ListNamespacesOp()]))
    assert (results[1].value, results[3], keys(results[4])) == ({"n": 0}, None, ["a"])
    assert (results[5], store.get(NS, "a").value) == ([NS], {"n": 2})


def test_a_batchs_gets_share_a_round_trip_wherever_they_stand(make_store, proxy):
    store = make_store(proxy.url)
    fill(store, 10)
    ops = [op for n in range(10) for op in (GetOp(NS, str(n)), PutOp(NS, f"new {n}", {}))]
    store.batch(ops)
    proxy.reset_counts()
    assert [item.value["n"] for item in store.batch(ops)[::2]] == list(range(10))
    assert proxy.round_trips < 10


def test_a_range_matches_only_its_own_kind(store):
    noon = datetime(2030, 1, 1, 12, tzinfo=UTC)
    values = {"int": 10, "float": 1.5, "text": "10", "flag": True, "none": None, "time": noon}
    store.batch([PutOp(NS, key, {"v": v}) for key, v in {**values, "list": [1, 2]}.items()])
    for wanted, found in [
        ({"$gte": 1}, ["float", "int"]),
        ({"$lt": "9"}, ["text"]),
        ({"$gt": noon - timedelta(hours=1)}, ["time"]),
        ((1, {"$gt": 1}), ["list"]),
        ([1], []),
        ([10.0, "10", None, 1], ["none", "text", "int"]),
        ([10, True, 1.5], ["flag", "float", "int"]),
    ]:
        assert keys(store.search(NS, filter={"v": wanted})) == found


def test_large_values_come_in_full_pages(store):
    store.batch([PutOp(NS, str(n), {"file": os.urandom(900_000)}) for n in range(5)])
    assert [len(item.value["file"]) for item in store.search(NS)] == [900_000] * 5


def test_a_page_moves_the_same_bytes_at_any_offset(make_store, proxy):
    store, received = make_store(proxy.url, cache_size=0), []
    fill(store, 600)
    store.search(NS)
    for offset in (0, 590):
        proxy.reset_counts()
        assert keys(store.search(NS, offset=offset)) == [str(599 - offset - n) for n in range(10)]
        received.append((proxy.round_trips, proxy.bytes_received < 3000))
    assert received == [(2, True)] * 2


def test_a_repeated_page_is_one_call_and_its_values_are_the_callers(make_store, proxy):
    fill(store := make_store(proxy.url), 3)
    store.search(NS)[0].value["n"] = "changed"
    proxy.reset_counts()
    assert (store.search(NS)[0].value["n"], proxy.round_trips) == (2, 1)


@pytest.mark.parametrize("first", ["list_namespaces", "search"])
def test_an_expired_item_is_hidden_and_freed(store, client, first):
    store.put(NS, "stays", {})
    fill(store, 300, ("brief",), ttl=6 * BRIEF)
    wait_for(lambda: not client.exists(key_of(store, "item:brief..299")))
    assert store.get(("brief",), "299") is None
    if first == "search":
        assert store.search((), offset=1) == []
    assert store.list_namespaces() == [NS]
    assert client.zcard(key_of(store, "recent")) == len(NS) + 1


def test_an_idle_store_expires_with_its_last_item(store, stored_keys):
    fill(store, 3, ttl=BRIEF)
    wait_for(lambda: all(b":sender:" in key for key in stored_keys()))


def test_an_item_without_a_ttl_keeps_the_index(make_store, client):
    store = make_store(ttl={"default_ttl": 5})
    store.put(NS, "a", {})
    ends = ("recent", "catalog", "namespaces", "item:users.7..a")
    assert all(200 < client.ttl(key_of(store, end)) <= 300 for end in ends)
    store.put(NS, "a", {}, ttl=None)
    assert [client.ttl(key_of(store, end)) for end in ends] == [-1] * 4


def test_reading_renews_what_it_returns_and_keeps_the_order(make_store, client):
    store = make_store(ttl=timedelta(hours=1))
    fill(store, 3, ttl=60)

    def renewed_by(read):
        ends = ["catalog", *(f"item:users.7..{n}" for n in range(3))]
        for end in ends:
            client.expire(key_of(store, end), 100)
        read()
        return [client.ttl(key_of(store, end)) > 100 for end in ends]

    assert renewed_by(lambda: store.get(NS, "0")) == [True, True, False, False]
    assert renewed_by(lambda: store.search(NS, filter={"n": 1})) == [True, False, True, False]
    assert not any(renewed_by(lambda: store.search(NS, refresh_ttl=False)))
    quiet = make_store(ttl={"refresh_on_read": False})
    assert not any(renewed_by(lambda: quiet.get(NS, "0")))
    assert keys(store.search(NS)) == ["2", "1", "0"]


async def test_update_keeps_the_ttl_and_index_unless_told(make_styled, store, client):
    styled, key = make_styled(index=INDEX, ttl={"default_ttl": 1}), key_of(store, "item:users.7..a")
    await styled.put(NS, "a", {"text": "a"}, index=False, ttl=10)
    assert await styled.update(NS, "a", lambda old: {"text": old["text"] * 2}) == {"text": "aa"}
    assert client.ttl(key) > 500
    assert (await styled.search(NS, query="a"))[0].score is None
    await styled.update(NS, "a", lambda old: old, index=None, ttl=None)
    assert (client.ttl(key), (await styled.search(NS, query="a"))[0].score) == (-1, 1)
    assert await styled.update(NS, "a", lambda old: store.DELETE) is None
    assert await styled.update(NS, "a", increment) == {"n": 1}
    assert 0 < client.ttl(key) <= 60


def test_a_function_that_forgets_to_return_deletes_nothing(store):
    store.put(NS, "a", {"n": 1})
    for forgetful in (lambda old: old.update(n=2), lambda old: old.update(n=1), lambda old: None):
        with pytest.raises(TypeError, match="Return the new value"):
            store.update(NS, "a", forgetful)
    assert store.get(NS, "a").value == {"n": 1}


def test_a_function_may_empty_a_value_and_then_delete_it(store):
    def take(old):
        old["jobs"].pop()
        return old if old["jobs"] else store.DELETE

    store.put(NS, "a", {"jobs": [1, 2]})
    assert [store.update(NS, "a", take) for _ in range(2)] == [{"jobs": [1]}, None]
    assert store.get(NS, "a") is None
    assert store.update(NS, "a", lambda old: store.DELETE) is None


async def test_only_aupdate_awaits_its_function(store):
    async def later(value):
        return increment(value)

    assert await store.aupdate(NS, "a", later) == {"n": 1}
    with pytest.raises(TypeError, match="Use aupdate"):
        store.update(NS, "a", later)


def test_erasing_a_user_leaves_no_trace(store, client, stored_keys):
    fill(store, 300, ("users", "erased", "notes"), ttl=60)
    store.put(("users", "erased2"), "a", {})
    assert store.delete_namespace(("users", "erased")) == 300
    assert store.list_namespaces() == [("users", "erased2")]
    client.config_set("rdbcompression", "no")
    assert not any(b"notes" in key + client.dump(key) for key in stored_keys())
    store.delete(("users", "erased2"), "a")
    assert all(b":sender:" in key for key in stored_keys())


def test_an_encrypting_serde_hides_values_and_vectors(make_store, client):
    def stored(**options):
        store = make_store(index=INDEX, **options)
        store.put(NS, "k", {"text": "aaa secret"})
        assert keys(store.search(NS, query="a", filter={"text": "aaa secret"})) == ["k"]
        return b"".join(client.hgetall(key_of(store, "item:users.7..k")).values())

    vector = b"\0\0\x40\x40\0\0\0\0\0\0\x80\x3f"  # 3.0, 0.0, 1.0
    plain = stored()
    hidden = stored(serde=EncryptedSerializer.from_pycryptodome_aes(key=os.urandom(32)))
    assert b"secret" in plain and vector in plain
    assert b"secret" not in hidden and vector not in hidden


@dataclasses.dataclass
class Box:
    content: object


def nested(depth, wrap=lambda inner: {"in": inner}):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), 1)


def test_what_is_accepted_however_deep_can_be_read_back(store):
    dated = nested(200, lambda inner: {"in": inner, "id": uuid.UUID(int=1)})
    values = [nested(255), {"in": nested(63, Box)}, dated]
    store.batch([PutOp(NS, str(n), value) for n, value in enumerate(values)])
    found = store.search(NS, filter={"in": {"$ne": nested(62)}}, limit=10**30)
    assert [item.value for item in reversed(found)] == values


def test_a_key_is_its_text_in_every_call(store):
    class ObjectId:
        def __str__(self):
            return "5f1d"

    for key in (7, uuid.uuid4(), ObjectId()):
        store.batch([PutOp(NS, key, {"n": 1})])
        assert store.update(NS, key, increment) == {"n": 2}
        assert store.get(NS, str(key)) == store.batch([GetOp(NS, key)])[0] == store.get(NS, key)
        assert keys(store.search(NS)) == [str(key)]
        store.delete(NS, key)


LOOP = {}
LOOP.update(left=LOOP, right=LOOP)
GOOD = PutOp(NS, "good", {})
REFUSED = [
    (PutOp((), "k", {}), InvalidNamespaceError, "not empty"),
    (PutOp(("langgraph",), "k", {}), InvalidNamespaceError, "langgraph"),
    (PutOp(("a.b",), "k", {}), InvalidNamespaceError, "label 'a.b'"),
    (PutOp(("a", ""), "k", {}), InvalidNamespaceError, "label ''"),
    (PutOp(("a\0",), "k", {}), InvalidNamespaceError, "NUL"),
    (GetOp(("a", 7), "k"), InvalidNamespaceError, "label 7"),
    (SearchOp("users"), InvalidNamespaceError, "is a tuple"),
    (PutOp(("a",) * 33, "k", {}), LimitExceededError, "32 labels"),
    (PutOp(("é" * 513,), "k", {}), LimitExceededError, "namespace .* 1024 bytes"),
    (PutOp(NS, "k" * 10**6, {}), LimitExceededError, "key .{,60} 1024 bytes"),
    (PutOp(NS, "k", {"v": "x" * 1000}), LimitExceededError, "value of the item 'k'"),
    (PutOp(NS, "k", {"v": [*range(99)]}, ["v[*]"]), LimitExceededError, "vectors of the item"),
    (PutOp(NS, "k", ["x"]), TypeError, "must be a dict"),
    (PutOp(NS, "k", {"v": object()}), TypeError, "item 'k' .* could not be serialised"),
    (PutOp(NS, "k", {}, index="text"), TypeError, "index must be"),
    (PutOp(NS, "k", {}, ttl=0), ValueError, "ttl must be above zero"),
    (PutOp(NS, "k", {}, ttl="5"), TypeError, "minutes"),
    (SearchOp(NS, {"n": {"$in": [1]}}), ValueError, r"operator '\$in'"),
    (SearchOp(NS, {"$or": []}), ValueError, r"operator '\$or'"),
    (SearchOp(NS, {"n": {"$gt": None}}), TypeError, "takes a number"),
    (SearchOp(NS, "n"), TypeError, "filter must be"),
    (SearchOp(NS, limit=-1), ValueError, "limit must be"),
    (SearchOp(NS, query=7), TypeError, "query must be"),
    (ListNamespacesOp(max_depth=0), ValueError, "max_depth must be"),
    (SearchOp(NS, nested(5000)), LimitExceededError, "filter is nested more than 64"),
    (SearchOp(NS, {"n": {"$" * 10**6: 1}}), ValueError, "operator '.{,40}'; the"),
    (SearchOp(("a" * 10**6,)), LimitExceededError, "namespace .{,60} 1024 bytes"),
    (PutOp(NS, "k", nested(256)), LimitExceededError, "item 'k' .* nested more than 255"),
    (PutOp(NS, "k", {"v": nested(400, Box)}), LimitExceededError, "nested more than 255"),
    (PutOp(NS, "k", LOOP), LimitExceededError, "contains itself"),
    ("get", TypeError, "store operations"),
]


def test_bad_input_is_named_and_nothing_of_its_batch_is_stored(make_store, stored_keys):
    store = make_store(index=INDEX, max_value_size=1000)
    for op, error, words in REFUSED:
        with pytest.raises(error, match=words):
            store.batch([GOOD, op])
    with pytest.raises(ValueError, match="every item"):
        store.delete_namespace(())
    assert stored_keys() == []


def test_bad_options_are_named():
    for options, words in [
        ({"keep_last": 1}, "unknown option 'keep_last'"),
        ({"ttl": 60}, "timedelta or"),
        ({"ttl": {"minutes": 1}}, "not 'minutes'"),
        ({"ttl": {"default_ttl": 0}}, "above zero"),
        ({"index": {**INDEX, "dims": None}}, "dims"),
        ({"index": {"dims": 4}}, "embed must be"),
        ({"index": {**INDEX, "field": "a"}}, "not 'field'"),
        ({"prefix": "a", "store_prefix": "b"}, "either prefix"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            RedisStore("unix:///unused", **options)


def test_damage_is_an_error_until_the_item_is_replaced(store, client):
    fill(store, 2)
    client.delete(key_of(store, "item:users.7..0"))
    key = key_of(store, "item:users.7..1")
    client.hset(key, "value", client.hget(key, "value")[:-2] + b"!\xc0")
    with pytest.raises(CorruptThreadError, match=r"item '0' .* evicted"):
        store.update(NS, "0", increment)
    with pytest.raises(CorruptThreadError, match=r"item '1' .* checksum"):
        store.get(NS, "1")
    store.delete(NS, "0")
    store.put(NS, "1", {})
    assert keys(store.search(NS)) == ["1"]


def test_a_copy_shares_the_items(make_store):
    store = make_store(index=INDEX)
    fill(store, 2)
    store.search(NS, query="a")
    with cloudpickle.loads(cloudpickle.dumps(store)) as sent:
        for each in (copy.deepcopy(store), sent):
            assert keys(each.search(NS, query="a")) == ["1", "0"]


class Tags(RootModel[list[str]]):
    def __iter__(self):
        return iter(self.root)


class Folder(BaseModel):
    children: list["Folder"] = []
    parent: "Folder | None" = Field(None, exclude=True)


def test_a_model_nests_as_it_is_dumped(store):
    folder = Folder()
    folder.children.append(Folder(parent=folder))
    store.put(NS, "folder", {"v": folder})
    store.put(NS, "tags", {"v": Tags(["vegan"])})
    assert store.get(NS, "folder").value == {"v": Folder(children=[Folder()])}
    assert keys(store.search(NS)) == ["tags", "folder"]
