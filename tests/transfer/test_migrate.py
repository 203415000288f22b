import dataclasses
import enum
import gc
import itertools
import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.runnables import RunnableLambda
from langgraph.checkpoint.base import BaseCheckpointSaver, empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from redis_saver import MigrationResult, RedisSaver, RedisSaverError, amigrate, migrate
from redis_saver._format.pieces import Piece
from redis_saver._scripts import writing
from redis_saver._threads import write
from redis_saver.transfer._source import Source
from tests.support.audit import audit
from tests.support.graphs import (
    CHANNEL_KINDS,
    answer,
    ask,
    chain,
    config,
    reply,
    say,
    schema,
    texts,
)
from tests.support.keys import keys_of
from tests.support.servers import RedisServer
from tests.transfer.helpers import Wrapper, before_each, calls, history, ids, talk


@pytest.fixture
def source():
    return InMemorySaver()


def questions(saver):
    return chain(saver, lambda state: answer("".join(interrupt(n) for n in range(3))))


def put(saver, checkpoint_id, parent=None, **values):
    versions = dict.fromkeys(values, checkpoint_id)
    fields = {"id": checkpoint_id, "channel_values": values, "channel_versions": versions}
    at = config(checkpoint_ns="", checkpoint_id=parent)
    saver.put(at, {**empty_checkpoint(), **fields}, {}, versions)


@pytest.mark.parametrize("direction", ["in", "again", "from Redis"])
async def test_a_long_thread_is_not_fetched_anew_for_each_checkpoint(
    source, make_saver, proxy, prefix, api, direction
):
    for _ in range(30):
        chain(source).invoke(say(os.urandom(1000).hex()), config())
    target = make_saver(proxy.url)
    if direction != "in":
        await api.migrate(source, target)
    if direction == "from Redis":
        source, target = target, make_saver(prefix=f"{prefix}:other")
    proxy.reset_counts()
    assert (await api.migrate(source, target)).ok
    assert proxy.bytes_received < 10 * target.thread_info("t").bytes


def test_a_finished_thread_stays_in_no_cache(blocking_saver, server, prefix):
    def pieces():
        gc.collect()
        return sum(type(each) is Piece for each in gc.get_objects())

    for thread_id in "abc":
        talk(blocking_saver, thread_id)
    counts = []
    with RedisSaver(server.url, prefix=f"{prefix}:other") as target:
        assert migrate(blocking_saver, target, progress=lambda _: counts.append(pieces())).ok
    assert counts[-1] <= counts[0]


@pytest.mark.parametrize("kind", CHANNEL_KINDS)
@pytest.mark.parametrize("put_number", [2, 3, 5])
def test_a_temporary_copy_that_vanishes_fails_only_its_thread(
    source, blocking_saver, client, prefix, monkeypatch, kind, put_number
):
    put, numbers = write.put, itertools.count()

    def lose_then_put(*args, **options):
        if next(numbers) == put_number:
            client.delete(*client.keys(f"{prefix}:staging:*"))
        return put(*args, **options)

    talk(source, "t", "a", "b", "c", kind=kind)
    monkeypatch.setattr(write, "put", lose_then_put)
    assert "t" in migrate(source, blocking_saver).failed
    assert migrate(source, blocking_saver).copied == 1


async def test_a_rerun_brings_growth_and_spares_the_targets_own_turns(source, saver, api):
    for thread_id in ("same", "grown", "diverged"):
        talk(source, thread_id)
    await api.migrate(source, saver)
    saver.pin("grown")
    version = saver.version("same")
    talk(source, "grown", "more")
    talk(source, "diverged", "there")
    talk(source, "new")
    mine = talk(saver, "diverged", "here")
    result = await api.migrate(source, saver)
    assert (result.copied, result.updated, result.unchanged) == (1, 1, 1)
    assert list(result.conflicts) == ["diverged"] and not result.ok
    assert history(saver, "grown") == history(source, "grown") and saver.thread_info("grown").pinned
    assert chain(saver).get_state(config("diverged")).values == mine
    assert saver.version("same") == version


async def test_answers_count_as_growth_or_as_the_targets_own(source, saver, api):
    for thread_id in "tu":
        questions(source).invoke(say("go"), config(thread_id))
    await api.migrate(source, saver)
    for thread_id in "tu":
        questions(source).invoke(Command(resume="a"), config(thread_id))
    questions(saver).invoke(Command(resume="mine"), config("u"))
    result = await api.migrate(source, saver)
    assert result.updated == 1 and "writes of its own" in result.conflicts["u"]
    questions(source).invoke(Command(resume="b"), config())
    assert (await api.migrate(source, saver, ["t"])).updated == 1
    assert texts(questions(saver).invoke(Command(resume="c"), config())) == ["go", "abc"]


@pytest.mark.parametrize("existed", [False, True])
async def test_a_turn_taken_during_the_copy_wins(source, saver, proxied, proxy, api, existed):
    def take_turn():
        assert history(saver) == before and ids(saver) == ["t"] * existed
        talk(saver, "t", "mine")

    if existed:
        talk(source)
        await api.migrate(source, saver)
    talk(source, "t", "theirs")
    before = history(saver)
    commit = calls("restore", b"commit")
    result = await before_each(proxy, commit, take_turn, lambda: api.migrate(source, proxied))
    assert list(result.conflicts) == ["t"]
    assert texts(chain(saver).get_state(config()))[-1] == "re:mine"


async def test_a_source_that_moves_is_reported(source, saver, proxied, proxy, api, leftovers):
    talk(source)
    result = await before_each(
        proxy, calls("put"), lambda: talk(source), lambda: api.migrate(source, proxied)
    )
    assert "changed at the source" in result.failed["t"]
    assert not ids(saver) and not leftovers()


async def test_an_answer_given_during_the_copy_is_not_lost(source, saver, proxied, proxy, api):
    def answer_once():
        while answers:
            questions(source).invoke(Command(resume=answers.pop()), config())

    questions(source).invoke(say("go"), config())
    answers, storing_the_question = ["a"], calls("put_writes", b"__interrupt__")
    result = await before_each(
        proxy, storing_the_question, answer_once, lambda: api.migrate(source, proxied)
    )
    assert "changed at the source" in result.failed["t"] and not ids(saver)


async def test_a_failing_source_leaves_no_half_thread(saver, api, client, leftovers):
    class Failing(InMemorySaver):
        def get_tuple(self, config):
            if leftovers():
                assert all(client.pttl(key) > 0 for key in leftovers())
                raise OSError("gone")
            return super().get_tuple(config)

    talk(source := Failing())
    with pytest.raises(OSError, match="while migrating thread 't'"):
        await api.migrate(source, saver)
    assert not ids(saver) and not leftovers()


@pytest.mark.parametrize("kind", CHANNEL_KINDS)
async def test_the_targets_options_apply(source, make_saver, api, client, kind):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)
    target = make_saver(keep_last=1, ttl=5000, serde=serde)
    talk(source, "t", "secret", "b", kind=kind)
    assert (await api.migrate(source, target)).copied == 1
    assert (await api.migrate(source, target)).unchanged == 1
    expected = talk(source, "t", "c", kind=kind)
    assert (await api.migrate(source, target)).updated == 1
    info = target.thread_info("t")
    assert info.checkpoints == 1 and info.ttl.total_seconds() > 4000
    assert chain(target, kind=kind).get_state(config()).values == expected
    assert b"secret" not in b"".join(client.hvals(keys_of(target, "t").data))
    audit(client, target, "t")


async def test_what_cannot_be_copied_is_reported(source, make_saver, api, leftovers):
    class Lossy(JsonPlusSerializer):
        def loads_typed(self, data):
            return super().loads_typed((data[0], data[1].replace(b"fragile", b"FRAGILE")))

    target = make_saver(serde=Lossy(), max_value_size=2000)
    talk(source, "fine")
    talk(source, "lossy", "fragile")
    talk(source, "large", "x" * 3000)
    result = await api.migrate(source, target, ["lossy", "large", "typo", "fine"])
    assert "reads back differently" in result.failed["lossy"]
    assert "max_value_size" in result.failed["large"] and "no such" in result.failed["typo"]
    assert ids(target) == ["fine"] and not leftovers()


def test_a_delta_channel_that_would_be_rebuilt_differently_is_not_copied(blocking_saver):
    class SkipsAWrite(InMemorySaver):
        def get_delta_channel_history(self, **arguments):
            histories = super().get_delta_channel_history(**arguments)
            return {name: {**h, "writes": h["writes"][1:]} for name, h in histories.items()}

    talk(source := SkipsAWrite(), "t", "a", "b", kind="delta")
    assert "delta channel 'messages'" in migrate(source, blocking_saver).failed["t"]
    assert not ids(blocking_saver)


def test_writes_keep_the_order_in_which_the_source_replays_them(blocking_saver):
    class ListsBackwards(InMemorySaver):
        def get_tuple(self, config):
            saved = super().get_tuple(config)
            tasks = [write[0] for write in saved.pending_writes] if saved else []
            if saved:
                saved.pending_writes.sort(key=lambda write: -tasks.index(write[0]))
            return saved

    def fan_out(saver):
        builder = StateGraph(schema("delta"))
        for name in "abcd":
            builder.add_node(name, lambda state, name=name: answer(name)).add_edge(START, name)
        return builder.compile(checkpointer=saver)

    fan_out(source := ListsBackwards()).invoke(say("go"), config())
    assert migrate(source, blocking_saver).copied == 1
    expected = texts(fan_out(source).get_state(config()))
    assert texts(fan_out(blocking_saver).get_state(config())) == expected


class Opaque:
    def __init__(self, content):
        self.content = content


def test_values_that_do_not_equal_themselves(server, prefix):
    serde = JsonPlusSerializer(pickle_fallback=True)
    put(source := InMemorySaver(serde=serde), "1", nan=[math.nan], opaque=Opaque(1), set={"a", "b"})
    with RedisSaver(server.url, prefix=prefix, serde=serde) as target:
        assert migrate(source, target).copied == migrate(source, target).unchanged == 1


def test_ids_from_a_clock_that_went_back(source, blocking_saver):
    for checkpoint_id, parent in [("5", None), ("2", "5"), ("7", "2")]:
        put(source, checkpoint_id, parent, n=checkpoint_id)
    assert migrate(source, blocking_saver).copied == 1
    assert [saved.checkpoint["id"] for saved in blocking_saver.list(config())] == ["7", "2", "5"]
    blocking_saver.delete_thread("t")
    put(source, "3", "7", n="3")
    assert "latest checkpoint" in migrate(source, blocking_saver, ["t"]).failed["t"]


def test_history_is_shared_as_if_written_here(source, blocking_saver):
    turns = [os.urandom(1000).hex() for _ in range(8)]
    talk(source, "t", *turns)
    talk(blocking_saver, "native", *turns)
    migrate(source, blocking_saver)
    assert blocking_saver.thread_info("t").bytes < 1.3 * blocking_saver.thread_info("native").bytes


class Capped(InMemorySaver):
    """Lists the newest five of all threads, as langgraph-checkpoint-redis does its 10,000."""

    def __init__(self, *, honours_before, beyond_cap):
        super().__init__()
        self.honours_before, self.beyond_cap = honours_before, beyond_cap

    def list(self, config, *, filter=None, before=None, limit=None):
        limit = limit or 5
        if limit > 5 and self.beyond_cap == "raises":
            raise ValueError("LIMIT exceeds maximum")
        found = super().list(config, filter=filter, before=before if self.honours_before else None)
        found = sorted(found, key=lambda saved: saved.checkpoint["id"], reverse=True)
        yield from found[: limit if self.beyond_cap == "lists" else min(limit, 5)]


@pytest.mark.parametrize(
    ("honours_before", "beyond_cap"),
    [(True, "cuts"), (False, "lists"), (False, "cuts"), (False, "raises")],
)
def test_a_capped_list(blocking_saver, honours_before, beyond_cap):
    source = Capped(honours_before=honours_before, beyond_cap=beyond_cap)
    talk(source, "old")
    for text in "ab":
        chain(source, chain(None, reply)).invoke(say(text), config())
    if honours_before or beyond_cap == "lists":
        result = migrate(source, blocking_saver)
    else:
        with pytest.raises((RedisSaverError, ValueError), match=r"[Nn]ame the threads"):
            migrate(source, blocking_saver)
        result = migrate(source, blocking_saver, ["old", "t"])
    assert result == MigrationResult(copied=2, checkpoints=15)


async def test_a_source_with_only_async_methods(source, blocking_saver):
    class AsyncOnly(BaseCheckpointSaver):
        aget_tuple, alist = staticmethod(source.aget_tuple), staticmethod(source.alist)

    talk(source, "t", "a", "b", kind="delta")
    with pytest.raises(TypeError, match="use amigrate"):
        migrate(AsyncOnly(), blocking_saver)
    assert (await amigrate(AsyncOnly(), blocking_saver)).copied == 1


async def test_wrong_arguments(source, saver, api):
    for error, words, arguments in [
        (TypeError, "source must be a LangGraph saver", ("postgresql://", saver)),
        (TypeError, "not InMemorySaver", (saver, source)),
        (TypeError, "list of ids", (source, saver, "t")),
        (ValueError, "same saver", (saver, saver)),
    ]:
        with pytest.raises(error, match=words):
            await api.migrate(*arguments)


@pytest.mark.parametrize("named", [False, True])
def test_threads_keep_their_order_of_activity(source, blocking_saver, named):
    for thread_id in "cadbc":
        talk(source, thread_id)
    migrate(source, blocking_saver, list("abcd") if named else None)
    assert [info.thread_id for info in blocking_saver.list_threads()] == list("cbda")


@pytest.mark.parametrize("limit", ["keep_last", "keep_turns"])
def test_a_trimmed_delta_channel_arrives_whole(server, prefix, client, blocking_saver, limit):
    def build(saver):
        inner = chain(None, reply, kind="delta").builder.compile(checkpointer=True)
        return chain(saver, inner, kind="delta")

    with RedisSaver(server.url, prefix=f"{prefix}-source", **{limit: 1}) as source:
        for text in "abc":
            build(source).invoke(say(text), config(run_id=text))
        assert migrate(source, blocking_saver).copied == 1
        assert blocking_saver.thread_info("t").checkpoints == source.thread_info("t").checkpoints
        assert migrate(source, blocking_saver).unchanged == 1
        expected = texts(build(source).invoke(say("d"), config()))
    assert texts(build(blocking_saver).invoke(say("d"), config())) == expected
    audit(client, blocking_saver, "t")


def test_a_delta_write_that_new_input_discarded_stays_discarded(server, prefix, blocking_saver):
    def build(saver):
        builder = StateGraph(schema("delta"))
        builder.add_node(reply).add_node(ask).add_edge(START, "reply").add_edge(START, "ask")
        return builder.compile(saver)

    with RedisSaver(server.url, prefix=f"{prefix}-source") as source:
        build(source).invoke(say("a"), config())
        build(source).invoke({}, config())
        assert migrate(source, blocking_saver).ok
        expected = texts(build(source).get_state(config()).values)
    assert texts(build(blocking_saver).get_state(config()).values) == expected


def test_a_thread_that_the_source_does_not_list_whole(blocking_saver):
    class SplitsIds(InMemorySaver):
        def list(self, config, **options):
            if "," not in config["configurable"]["thread_id"]:
                yield from super().list(config, **options)

    class CannotFilter(Capped):
        def list(self, config, *, filter=None, **options):
            return super().list(config, **options)

    for source in (SplitsIds(), CannotFilter(honours_before=False, beyond_cap="cuts")):
        for text in "ab":
            chain(source, chain(None, reply)).invoke(say(text), config("a,b"))
        assert "does not list all" in migrate(source, blocking_saver, ["a,b"]).failed["a,b"]
    assert not ids(blocking_saver)


class LikeValkey(InMemorySaver):
    def list(self, config, **options):
        if config:
            at = {"checkpoint_ns": "", **config["configurable"]}
            yield from super().list({"configurable": at}, **options)


def functional(saver, inner):
    @task
    def step(state):
        return inner.invoke(state)

    @entrypoint(checkpointer=saver)
    def flow(state):
        return step(state).result()

    return flow


def test_subgraphs_that_cannot_be_found_fail_the_thread(blocking_saver):
    source = LikeValkey()
    functional(source, chain(None, ask)).invoke(say("go"), config("paused"))
    functional(source, chain(None)).invoke(say("go"), config("done"))
    chain(source, ask).invoke(say("go"), config("graph"))
    failed = migrate(source, blocking_saver, ["paused", "done", "graph"]).failed
    assert failed.keys() == {"paused", "done"} and "functional API" in failed["paused"]

    functional(whole := InMemorySaver(), RunnableLambda(reply)).invoke(say("go"), config())
    assert migrate(Wrapper(whole), blocking_saver, ["t"]).copied == 1


def test_a_source_that_lists_one_namespace_at_a_time(blocking_saver):
    def twice(state):
        return chain(None, chain(None, ask)).invoke(chain(None).invoke(state))

    source = LikeValkey()
    chain(source, chain(True), twice).invoke(say("go"), config())
    with pytest.raises(RedisSaverError, match="lists no threads"):
        migrate(source, blocking_saver)
    assert migrate(source, blocking_saver, ["t"]).copied == 1
    stored = {(ns, id) for ns, by_id in source.storage["t"].items() for id in by_id}
    assert history(blocking_saver).keys() == stored and len({ns for ns, _ in stored}) == 5


def test_history_that_expired_at_the_source_is_no_conflict(source, blocking_saver):
    talk(source, "t", "a")
    migrate(source, blocking_saver)
    del source.storage["t"][""][min(source.storage["t"][""])]
    assert migrate(source, blocking_saver) == MigrationResult(unchanged=1)
    talk(source, "t", "b")
    assert migrate(source, blocking_saver).updated == 1
    talk(unrelated := InMemorySaver())
    assert list(migrate(unrelated, blocking_saver).conflicts) == ["t"]


async def test_reading_renews_no_ttl(make_saver, other, api, client):
    talk(source := make_saver(ttl=5000, refresh_on_read=True))
    client.expire(keys_of(source).data, 100)
    assert (await api.migrate(source, other)).copied == 1
    assert client.ttl(keys_of(source).data) <= 100


@dataclasses.dataclass
class Order:
    total: object


class Customer(BaseModel):
    name: str


class Colour(enum.Enum):
    RED = "red"


@pytest.mark.parametrize("encrypted", [False, True])
@pytest.mark.parametrize(
    ("value", "name"),
    [(Order(1), "Order"), (Customer(name="Ann"), "Customer"), ([Order(Colour.RED)], "Colour")],
)
def test_an_object_whose_class_is_missing(blocking_saver, monkeypatch, value, name, encrypted):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16) if encrypted else None
    source = InMemorySaver(serde=serde)
    chain(source, lambda state: {}).invoke({"note": value}, config("state"))
    chain(source, lambda state: interrupt(value)).invoke(say("hi"), config("question"))
    talk(source, "fine")
    with monkeypatch.context() as patch:
        patch.delattr(sys.modules[__name__], name)
        failed = migrate(source, blocking_saver).failed
        assert failed.keys() == {"state", "question"} and ids(blocking_saver) == ["fine"]
        assert f"cannot rebuild {__name__}.{name};" in failed["state"]
        assert migrate(source, blocking_saver, ["question"], as_plain=[f"{__name__}.{name}"]).ok
    assert migrate(source, blocking_saver, ["state"]).ok
    assert chain(blocking_saver).get_state(config("state")).values["note"] == value


async def test_a_missing_class_is_noticed_behind_any_wrapper(saver, api, monkeypatch):
    class Delegating:
        inner = JsonPlusSerializer()
        dumps_typed, loads_typed = inner.dumps_typed, inner.loads_typed

    for name, serde in {"standard": None, "own": Delegating()}.items():
        chain(source := InMemorySaver(serde=serde)).invoke({**say("a"), "note": Order(1)}, config())

        class Closure(BaseCheckpointSaver):
            get_tuple, list = staticmethod(source.get_tuple), staticmethod(source.list)

        with monkeypatch.context() as patch:
            patch.delattr(sys.modules[__name__], "Order")
            for wrapped in (source, Wrapper(source), Closure()):
                assert "Order" in (await api.migrate(wrapped, saver)).failed["t"], name
    assert (await api.migrate(Closure(), saver)).copied == 1


def test_what_other_threads_of_the_process_load_does_not_count(blocking_saver):
    strict = JsonPlusSerializer(allowed_msgpack_modules=None)

    class Busy(InMemorySaver):
        def get_tuple(self, config):
            with ThreadPoolExecutor() as pool:
                pool.submit(strict.loads_typed, strict.dumps_typed(Order(1))).result()
            return super().get_tuple(config)

    talk(source := Busy())
    assert migrate(source, blocking_saver).copied == 1


def test_a_wrapped_saver_is_read_like_a_bare_one(blocking_saver, server, prefix, client):
    with RedisSaver(server.url, prefix=f"{prefix}:old", ttl=5000, refresh_on_read=True) as source:
        talk(source)
        source.set_metadata("t", {"title": "Trip"})
        client.expire(keys_of(source).data, 100)
        assert migrate(Wrapper(source), blocking_saver).copied == 1
        assert client.ttl(keys_of(source).data) <= 100
    assert blocking_saver.thread_info("t").metadata == {"title": "Trip"}


async def test_a_rerun_brings_a_pin_and_a_ttl_that_came_later(saver, other, api):
    talk(saver)
    await api.migrate(saver, other)
    saver.set_ttl("t", 9000)
    assert await api.migrate(saver, other) == MigrationResult(updated=1)
    assert other.thread_info("t").ttl.total_seconds() > 8000
    saver.pin("t")
    assert await api.migrate(saver, other) == MigrationResult(updated=1)
    assert await api.migrate(saver, other) == MigrationResult(unchanged=1)
    assert other.thread_info("t").pinned


def test_an_object_that_both_allowlists_block(server, prefix):
    strict = JsonPlusSerializer(allowed_msgpack_modules=None)
    put(source := InMemorySaver(serde=strict), "1", order=Order(1))
    with RedisSaver(server.url, prefix=prefix, serde=strict) as target:
        assert "Order" in migrate(source, target).failed["t"]


async def test_thread_metadata_moves_and_the_targets_own_is_spared(saver, make_saver, prefix, api):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)
    target = make_saver(prefix=f"{prefix}:other", serde=serde)
    for thread_id in ("theirs", "ours", "both"):
        talk(saver, thread_id)
        saver.set_metadata(thread_id, {"title": "old"})
    assert (await api.migrate(saver, target)).copied == 3
    saver.set_metadata("theirs", {"title": "new"})
    saver.set_metadata("both", {"title": "new"})
    target.set_metadata("both", {"title": "mine"})
    target.set_metadata("ours", {"starred": True})
    talk(saver, "ours", "more")
    result = await api.migrate(saver, target)
    assert result.updated == 2 and "metadata of its own" in result.conflicts["both"]
    assert {info.thread_id: info.metadata for info in target.list_threads()} == {
        "theirs": {"title": "new"},
        "ours": {"title": "old", "starred": True},
        "both": {"title": "mine"},
    }


def test_from_our_own_saver_nothing_is_lost(blocking_saver, server, prefix):
    gone = type("Gone", (BaseModel,), {"__module__": "old_models"})
    for thread_id, note in {"short": gone(), "long": [os.urandom(20_000), gone()]}.items():
        chain(blocking_saver).invoke({**say("hi"), "note": note}, config(thread_id))
    talk(blocking_saver)
    blocking_saver.set_ttl("t", 9000)
    blocking_saver.pin("t")
    with RedisSaver(server.url, prefix=f"{prefix}:other", ttl=100) as target:
        assert migrate(blocking_saver, target).failed.keys() == {"short", "long"}
        assert target.thread_info("t").pinned
        target.unpin("t")
        assert target.thread_info("t").ttl.total_seconds() > 8000


@pytest.mark.parametrize(
    ("lost", "number", "noticed_by"),
    [
        ("put_writes", 0, "put"),
        ("put_writes", 1, "restore"),
        ("set_metadata", 0, "restore"),
    ],
)
def test_a_failover_that_takes_back_a_verified_write(source, monkeypatch, lost, number, noticed_by):
    def go_back_around(name):
        original, seen = getattr(writing, name), itertools.count()

        def patched(*args, **kwargs):
            if name == lost and next(seen) == number:
                server.call("SAVE"), due.append(noticed_by)
            elif name in due:
                due.clear(), server.kill(), server.start()
            return original(*args, **kwargs)

        monkeypatch.setattr(writing, name, patched)

    def titled(*_):
        yield from ()
        return {"title": "Oslo"} if lost == "set_metadata" else {}

    due = []
    chain(source, ask).invoke(say("hi"), config())
    monkeypatch.setattr(Source, "metadata", titled)
    with RedisServer() as server, RedisSaver(server.url) as target:
        go_back_around(lost), go_back_around(noticed_by)
        assert "run the migration again" in migrate(source, target).failed["t"]
        assert not ids(target)
        assert migrate(source, target).ok and history(target) == history(source)
