"""No caller can tell that a thread was archived."""

import asyncio
import io
import logging
from datetime import timedelta

import cloudpickle
import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.types import Command

from redis_saver import (
    ConflictError,
    CorruptThreadError,
    KeyRing,
    RedisSaver,
    Runner,
    StorageUnavailableError,
    exclusive,
    export_threads,
    import_threads,
    migrate,
)
from tests.archive.helpers import described, is_archived, let_time_pass, sweep
from tests.support.audit import audit
from tests.support.graphs import CHANNEL_KINDS, ask, chain, config, reply, say, texts
from tests.support.keys import keys_of
from tests.support.servers import RedisServer
from tests.support.topologies import Cluster
from tests.support.waiting import await_for
from tests.transfer.helpers import before_each, calls, fill, history, talk


@pytest.mark.parametrize("kind", CHANNEL_KINDS)
async def test_a_turn_builds_on_the_archived_state(saver, make_saver, folder, style, client, kind):
    talk(saver, "t", "a", "b", kind=kind)
    before, version = described(saver), saver.version("t")
    sweep(saver)
    assert described(saver) == before and is_archived(saver)
    graph = exclusive(chain(make_saver(archive=folder), kind=kind))
    state = await style(graph).invoke(say("c"), config(expected_version=version))
    assert texts(state) == ["a", "re:a", "b", "re:b", "c", "re:c"]
    audit(client, saver, "t")


async def test_a_read_changes_nothing_that_lists_show(make_saver, folder, style, client):
    saver = make_saver(archive=folder, ttl=1000)
    fill(saver), talk(saver, "later"), saver.set_metadata("t", {"title": "Old"})
    before = history(saver), described(saver), client.zscore(keys_of(saver, "t").expiry, "t")
    sweep(saver)
    assert [info.thread_id for info in saver.list_threads(metadata={"title": "Old"})] == ["t"]
    assert is_archived(saver) and saver.thread_info("t").ttl > timedelta(seconds=900)
    await style(chain(make_saver(archive=folder, ttl=5))).get_state(config())
    after = history(saver), described(saver), client.zscore(keys_of(saver, "t").expiry, "t")
    assert after == before and 900 < client.ttl(keys_of(saver, "t").data) <= 1000
    assert [info.thread_id for info in saver.list_threads()] == ["later", "t"]


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_thread_without_a_ttl_has_none_after_a_read(saver, client, files, is_imported):
    talk(saver), sweep(saver)
    if is_imported:
        import_threads(saver, files()[0])
    assert history(saver) and not is_archived(saver)
    keys = keys_of(saver)
    assert {client.pttl(key) for key in (keys.data, keys.order, keys.recent, keys.names)} == {-1}
    sweep(saver)
    assert is_archived(saver) and saver.thread_info("t").ttl is None


async def test_a_question_is_answered_and_a_key_is_repeated(saver, style):
    ran = []
    graph = exclusive(chain(saver, lambda state: ran.append(1), ask))
    keyed = config(idempotency_key="first")
    asked = await style(graph).invoke(say("a"), keyed)
    sweep(saver)
    assert [info.last_turn for info in saver.list_threads(status="waiting")] == ["waiting"]
    assert await style(graph).invoke(say("a"), keyed) == asked and ran == [1]
    sweep(saver)
    assert texts(await style(graph).invoke(Command(resume="yes"), config())) == ["a", "got:yes"]
    sweep(saver)
    with pytest.raises(ConflictError, match="expected_version"):
        await style(graph).invoke(say("b"), config(expected_version="stale.1"))


async def test_background_runs_start_and_are_joined(saver, style):
    async with Runner({"chat": exclusive(chain(saver))}) as runner:
        first = await style(runner).start("chat", say("a"), config())
        result = await style(runner).join("t", first.run_id)
        assert sweep(saver).archived
        assert await style(runner).join("t", first.run_id) == result
        assert sweep(saver).archived
        second = await style(runner).start("chat", say("b"), config())
        assert len(texts(await style(runner).join("t", second.run_id))) == 4


async def test_a_run_without_the_lock_goes_on_when_it_is_archived_between_steps(saver, style):
    def archive_it(state):
        assert sweep(saver).archived

    graph = chain(saver, archive_it, reply, archive_it)
    await style(graph).invoke(say("a"), config(), durability="sync")
    assert texts(graph.get_state(config())) == ["a", "re:a"]


async def test_a_turn_is_acknowledged_if_it_is_archived_before_the_reply(
    saver, proxied, proxy, style
):
    graph = style(exclusive(chain(proxied)))
    await graph.invoke(say("a"), config())
    lost = proxy.drop_reply(calls("lock_release"))
    held = proxy.hold_request(lambda sent: lost.triggered.is_set() and calls("lock_release")(sent))
    turn = graph.invoke(say("b"), config())
    await await_for(held.triggered.is_set)
    assert sweep(saver).archived
    held.release()
    assert len(texts(await turn)) == 4


def test_a_stub_whose_deadline_has_moved_stays_in_lists(saver, client):
    talk(saver), saver.set_ttl("t", 1), sweep(saver), saver.set_ttl("t", 100)
    let_time_pass(client, 1000)
    assert [info.archived for info in saver.list_threads()] == [True]


@pytest.mark.parametrize("title", ["New", "x" * 10_000])
async def test_metadata_and_retention_are_set_on_the_stub(
    saver, plain, style, files, client, title
):
    for thread_id in "t", "same":
        talk(saver, thread_id), saver.set_metadata(thread_id, {"title": "Old", "tag": 1})
    sweep(saver, prefix="t")
    sizes = [saver.thread_info(thread_id).bytes for thread_id in ("t", "same")]
    for thread_id in "t", "same":
        await style(plain).set_metadata(thread_id, {"title": title})
        await style(plain).set_ttl(thread_id, 500)
        await style(plain).pin(thread_id)
    assert not await style(plain).cancel("t", rollback=True) and not plain.lock_info("t")
    info = plain.thread_info("t")
    assert (info.archived, info.pinned, info.ttl) == (True, True, None)
    assert info.bytes - plain.thread_info("same").bytes == sizes[0] - sizes[1]
    before = described(saver)
    assert history(saver) and described(saver) == before
    saver.unpin("t")
    assert 400 < client.ttl(keys_of(saver, "t").data) <= 500
    audit(client, saver, "t")


@pytest.mark.parametrize("has_title", [False, True])
async def test_exports_and_copies_read_the_archive(
    saver, make_saver, prefix, api, style, client, has_title
):
    fill(saver), has_title and saver.set_metadata("t", {"title": "Old"})
    before, file, other = history(saver), io.BytesIO(), make_saver(prefix=f"{prefix}:other")
    sweep(saver), saver.set_metadata("t", {"title": "New"}), saver.set_ttl("t", 500)
    assert await api.export_threads(saver, file) == 1
    await style(saver).copy_thread("t", "copy")
    assert is_archived(saver)
    import_threads(other, io.BytesIO(file.getvalue()))
    for holder, thread_id in (other, "t"), (saver, "copy"):
        assert history(holder, thread_id) == before
        assert holder.thread_info(thread_id).metadata == {"title": "New"}
        assert holder.thread_info(thread_id).ttl > timedelta(seconds=400)
        audit(client, holder, thread_id)
    with pytest.raises(ConflictError, match="exists"):
        saver.copy_thread("copy", "t")


def test_upkeep_of_many_threads_leaves_them_archived(saver, make_saver, prefix):
    run_ids = {"t": "first", "u": "second"}
    for thread_id, run_id in run_ids.items():
        talk(saver, thread_id)
        chain(saver).invoke(say("b"), {**config(thread_id), "metadata": {"run_id": run_id}})
    before, other = history(saver), make_saver(prefix=f"{prefix}:other")
    sweep(saver), saver.pin("t")
    assert len(list(saver.list(None))) == 12
    assert migrate(saver, other).ok and history(other) == before
    saver.delete_for_runs(["second"])
    saver.prune(["t"], keep_last=2)
    assert {(i.thread_id, i.checkpoints, i.archived) for i in saver.list_threads()} == {
        ("t", 2, True),
        ("u", 3, True),
    }


def test_upkeep_that_fails_leaves_threads_archived(saver, make_saver, prefix, folder):
    target = make_saver(prefix=f"{prefix}:other", archive=folder)
    talk(saver), migrate(saver, target), talk(target)
    sweep(saver), sweep(target)
    assert list(migrate(saver, target).conflicts) == ["t"]
    assert is_archived(saver) and is_archived(target)


def test_upkeep_that_changes_nothing_stores_nothing(saver, files):
    talk(saver), sweep(saver), saver.set_metadata("t", {"title": "New"})
    before = described(saver)
    for _ in range(2):
        assert list(saver.list(None))
        saver.prune(["t"], keep_last=10)
    assert sweep(saver, keep_replaced=0).erased == 0 and len(files()) == 1
    assert is_archived(saver) and history(saver) and described(saver) == before


def test_an_import_that_is_told_what_to_do_treats_a_stub_as_any_thread(saver):
    talk(saver), saver.set_metadata("t", {"title": "Old"})
    file = sweep(saver).archived["t"]
    saver.set_metadata("t", {"title": "New"})
    assert import_threads(saver, file, skip_existing=True) == 0 and is_archived(saver)
    import_threads(saver, file, overwrite=True)
    assert saver.thread_info("t").metadata == {"title": "Old"}


def test_an_import_that_skips_still_brings_back_a_thread_from_its_kept_file(plain, folder):
    talk(plain)
    before = history(plain)
    file = sweep(plain, directory=folder).archived["t"]
    assert import_threads(plain, file, skip_existing=True) == 1
    assert history(plain) == before


def test_deleting_a_run_visits_no_other_archived_thread(saver, plain, files):
    chain(saver).invoke(say("a"), {**config(), "metadata": {"run_id": "first"}})
    export_threads(saver, file := io.BytesIO())
    saver.delete_thread("t")
    import_threads(saver, io.BytesIO(file.getvalue()))
    sweep(saver)
    plain.delete_for_runs(["another"])
    saver.delete_for_runs(["first"])
    sweep(saver)
    assert saver.thread_info("t") is None and not files()


def test_an_import_replaces_a_stub_only_if_told_to(saver, files):
    talk(saver)
    export_threads(saver, file := io.BytesIO())
    earlier = history(saver)
    saver.prune(["t"]), sweep(saver)
    with pytest.raises(ConflictError, match="exists"):
        import_threads(saver, io.BytesIO(file.getvalue()))
    import_threads(saver, io.BytesIO(file.getvalue()), overwrite=True)
    assert history(saver) == earlier
    saver.delete_thread("t")
    assert not files()


async def test_callers_that_meet_at_a_stub_lose_no_turn(saver, make_saver, folder, style, remains):
    fill(saver), sweep(saver)
    graphs = [style(exclusive(chain(make_saver(archive=folder)))) for _ in range(5)]
    await asyncio.gather(*(graph.invoke(say(str(n)), config()) for n, graph in enumerate(graphs)))
    assert len(texts(chain(saver).get_state(config()))) == 311
    assert not [key for key in remains() if b":scratch:" in key]


@pytest.mark.parametrize("step", [b"begin", b"page", b"commit"])
async def test_a_delete_wins_over_a_return(saver, proxied, proxy, style, files, remains, step):
    talk(saver), sweep(saver)
    state = await before_each(
        proxy,
        calls("restore", step),
        lambda: saver.delete_thread("t"),
        lambda: style(proxied).list(config()),
    )
    assert state == [] and not files() and not remains()


@pytest.mark.parametrize("harm", ["missing", "cut", "changed", "another thread", "older"])
async def test_an_unusable_object_is_an_error(saver, style, harm):
    talk(saver, "u"), talk(saver)
    older = sweep(saver).archived
    talk(saver, "t", "more")
    path = sweep(saver).archived["t"]
    good = path.read_bytes()
    harms = {"cut": good[:-40], "changed": good[:200] + b"??" + good[202:], "missing": b""}
    harms |= {"another thread": older["u"].read_bytes(), "older": older["t"].read_bytes()}
    path.write_bytes(harms[harm])
    if harm == "missing":
        path.unlink()
    for call in (
        lambda: style(exclusive(chain(saver))).invoke(say("b"), config()),
        lambda: style(chain(saver)).get_state(config()),
        lambda: style(saver).copy_thread("t", "copy"),
    ):
        with pytest.raises(CorruptThreadError, match=f"{path.name}.*backup"):
            await call()
    path.write_bytes(good)
    assert len(texts(talk(saver, "t", "b"))) == 6


@pytest.mark.parametrize("keyed", ["writer", "sweeper", "reader"])
def test_nothing_is_in_the_clear_once_a_key_has_had_it(make_saver, folder, files, client, keyed):
    serde = EncryptedSerializer(KeyRing(b"k" * 32))
    writer, sweeper, reader = (
        make_saver(archive=folder, serde=serde if role in (keyed, "reader") else None)
        for role in ("writer", "sweeper", "reader")
    )
    chain(writer).invoke({**say("a"), "note": "a secret"}, config())
    sweep(sweeper)
    assert (b"a secret" in files()[0].read_bytes()) == (keyed == "reader")
    assert chain(reader).get_state(config()).values["note"] == "a secret"
    assert b"a secret" not in b"".join(client.hvals(keys_of(reader, "t").data))
    audit(client, reader, "t")


def test_a_full_server_is_relieved_and_says_why_a_thread_cannot_come_back(folder):
    with RedisServer() as server, RedisSaver(server.url, archive=folder) as saver:
        talk(saver), talk(saver, "u")
        server.call("CONFIG", "SET", "maxmemory", 1)
        assert set(sweep(saver).archived) == {"t", "u"}
        with pytest.raises(StorageUnavailableError, match=r"archived.*is a write.*maxmemory"):
            history(saver)
        assert export_threads(saver, io.BytesIO()) == 2
        saver.delete_thread("u")
        server.call("CONFIG", "SET", "maxmemory", 0)
        assert history(saver)


def test_a_cluster_archives_too(folder, files):
    with Cluster() as cluster, RedisSaver(cluster.url, archive=folder, ttl=100) as saver:
        for thread_id in "abcdef":
            talk(saver, thread_id)
        assert len(sweep(saver).archived) == 6
        assert len(texts(talk(saver, "a", "more"))) == 4
        for thread_id in "abcdef":
            saver.delete_threads(thread_id)
    assert not files()


def test_a_pickled_saver_keeps_its_archive(saver):
    talk(saver), sweep(saver)
    with cloudpickle.loads(cloudpickle.dumps(saver)) as copy:
        assert history(copy)


def test_both_moves_are_audited(saver, caplog):
    talk(saver)
    with caplog.at_level(logging.INFO, "redis_saver.audit"):
        sweep(saver), history(saver)
    records = [r for r in caplog.records if r.name == "redis_saver.audit"]
    assert [(r.action, r.thread_id, r.outcome) for r in records] == [
        ("archive", "t", "ok"),
        ("restore", "t", "ok"),
    ]
