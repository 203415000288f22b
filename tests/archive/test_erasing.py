"""An object goes with its thread, and for no other reason."""

import io
import shutil

import pytest

from redis_saver import (
    CorruptThreadError,
    RedisSaver,
    StorageUnavailableError,
    exclusive,
    import_threads,
)
from redis_saver._files.archives import Directory
from redis_saver._threads import purging
from tests.archive.helpers import expire, is_archived, let_time_pass, sweep
from tests.connections.helpers import RestrictedServer
from tests.support.graphs import chain, config, say, texts
from tests.support.keys import keys_of
from tests.support.servers import RedisServer
from tests.support.waiting import wait_for
from tests.transfer.helpers import history, ids, talk


def archive_twice(saver, thread_id="t"):
    for text in "ab":
        talk(saver, thread_id, text)
        sweep(saver, prefix=thread_id)


@pytest.mark.parametrize("is_back", [False, True])
@pytest.mark.parametrize("how", ["one", "prefix", "prune"])
async def test_a_delete_erases_every_object_at_once(saver, style, files, remains, is_back, how):
    archive_twice(saver, "user:1")
    assert len(files()) == 2 and (not is_back or history(saver, "user:1"))
    if how == "one":
        await style(saver).delete_thread("user:1")
    elif how == "prefix":
        assert await style(saver).delete_threads("user:") == 1
    else:
        await style(saver).prune(["user:1"], strategy="delete")
    assert not files() and not remains()


async def test_the_next_pass_erases_for_a_saver_without_the_archive(saver, plain, api, files):
    archive_twice(saver)
    plain.delete_thread("t")
    talk(plain, "t", "anew")
    result = await api.archive(saver, idle_for=0)
    assert result.erased == 2 and files() == [result.archived["t"]]
    assert texts(chain(saver).get_state(config())) == ["anew", "re:anew"]


@pytest.mark.parametrize("is_back", [False, True])
async def test_the_next_pass_erases_an_expired_thread(saver, plain, api, files, remains, is_back):
    archive_twice(saver)
    is_back and history(saver)
    expire(plain)
    assert not ids(saver) and not history(plain) and plain.version("t") == "0"
    assert (await api.archive(saver, idle_for=60)).erased == 2
    assert not files() and not remains()


def test_an_expired_stub_makes_way_for_a_new_thread(saver, plain, files, client):
    archive_twice(saver), saver.set_metadata("t", {"title": "Old"}), expire(saver)
    assert texts(talk(plain, "t", "anew")) == ["anew", "re:anew"]
    assert plain.thread_info("t").metadata == {}
    result = sweep(saver)
    assert files() == [result.archived["t"]] and len(history(saver)) == 3


def test_a_deadline_that_a_turn_has_moved_erases_nothing(make_saver, saver, folder, files):
    talk(saver), sweep(saver), history(saver)
    talk(make_saver(ttl=0.3), "t", "b"), talk(saver, "clock"), saver.set_ttl("clock", 0.3)
    talk(make_saver(ttl=100), "t", "c")
    wait_for(lambda: not saver.thread_info("clock"))
    assert sweep(saver, prefix="none").erased == 0 and len(files()) == 1
    assert len(history(saver)) == 9


def test_an_evicted_thread_keeps_its_objects_until_its_last_deadline(
    make_saver, saver, client, files
):
    talk(saver), sweep(saver), history(saver)
    talk(make_saver(ttl=0.5), "t", "b"), talk(make_saver(ttl=100), "t", "c")
    client.delete(keys_of(saver, "t").data, keys_of(saver, "t").order)
    let_time_pass(client, 500)
    assert sweep(saver).erased == 0 and len(files()) == 1


@pytest.mark.parametrize("clock_went_back", [False, True])
def test_a_delete_spares_the_objects_of_a_later_import(
    saver, plain, client, prefix, files, clock_went_back
):
    talk(saver)
    backup = io.BytesIO(sweep(saver).archived["t"].read_bytes())
    plain.delete_thread("t")
    [key] = client.keys(f"{prefix}:*:purges")
    [(record, _)] = client.zpopmin(key)
    import_threads(saver, backup)
    later = sweep(saver).archived["t"]
    if not clock_went_back:
        history(saver)
    client.zadd(key, {record[:-13] + b"f" * 13 if clock_went_back else record: 0})
    assert sweep(saver, prefix="other").erased == 1 and files() == [later]


@pytest.mark.parametrize("case", ["alone", "beside a pass", "before the noted deadline"])
def test_a_thread_expires_and_is_imported_during_a_pass(
    saver, client, prefix, files, monkeypatch, case
):
    talk(saver)
    before = history(saver)
    backup = io.BytesIO(sweep(saver).archived["t"].read_bytes())

    def note_deadline(deadline):
        for key in client.keys(f"{prefix}:*:deadlines"):
            client.zadd(key, dict.fromkeys(client.zrange(key, 0, -1), deadline))

    def import_then_purge(session, archive, **options):
        monkeypatch.undo()
        expire(saver)
        if case == "before the noted deadline":
            note_deadline(2**50)
        import_threads(saver, backup)
        let_time_pass(client)
        if case != "alone":
            monkeypatch.setattr(Directory, "put", put_then_pass)
        return purging.purge_all(session, archive, **options)

    def put_then_pass(*arguments):
        monkeypatch.undo()
        Directory.put(*arguments)
        note_deadline(1)
        sweep(saver, prefix="other")

    # By then the pass has looked for expired threads.
    monkeypatch.setattr(purging, "purge_all", import_then_purge)
    new = sweep(saver).archived["t"]
    assert history(saver) == before
    if case != "before the noted deadline":
        assert files() == [new]
    saver.delete_thread("t")
    assert not files()


def test_a_thread_that_an_import_overwrites_is_erased(saver, client, files):
    talk(saver)
    backup = io.BytesIO(sweep(saver).archived["t"].read_bytes())
    saver.delete_thread("t"), let_time_pass(client), archive_twice(saver)
    import_threads(saver, backup, overwrite=True)
    assert sweep(saver, prefix="other").erased == 2 and not files()


def test_a_lease_does_not_hold_off_the_erasure(make_saver, saver, folder, files):
    talk(saver), sweep(saver)
    exclusive(chain(make_saver(ttl=0.2, archive=folder))).invoke(say("b"), config())
    wait_for(lambda: not saver.thread_info("t"))
    assert sweep(saver).erased == 1 and not files()


def test_a_delete_erases_the_objects_of_a_thread_that_redis_no_longer_has(
    saver, make_saver, folder, files
):
    talk(saver), sweep(saver)
    exclusive(chain(make_saver(archive=folder, ttl=0.05))).invoke(say("b"), config())
    wait_for(lambda: saver.thread_info("t") is None)
    assert files()
    saver.delete_thread("t")
    assert not files()


def test_a_replaced_object_stays_for_its_time(saver, files):
    archive_twice(saver)
    assert sweep(saver).erased == 0
    assert sweep(saver, keep_replaced=0).erased == 1
    assert len(files()) == 1 and len(history(saver)) == 6


def test_savers_that_share_an_archive_keep_apart(saver, make_saver, prefix, folder, files):
    with RedisServer() as server, RedisSaver(server.url, prefix=prefix, archive=folder) as remote:
        others = remote, make_saver(prefix=f"{prefix}:other", archive=folder)
        for each in (saver, *others):
            talk(each), sweep(each)
        for _ in range(2):
            saver.delete_thread("t"), sweep(saver)
            assert len(files()) == 2
        assert all(history(other) for other in others)


def test_a_delete_says_if_the_archive_is_down_and_can_be_repeated(saver, folder, files, caplog):
    talk(saver), sweep(saver), talk(saver, "hot")
    folder.rename(aside := folder.with_name("aside"))
    folder.touch()
    with pytest.raises(StorageUnavailableError, match="it is archived, and stays so"):
        history(saver)
    for _ in range(2):
        with pytest.raises(StorageUnavailableError, match="not yet from the archive"):
            saver.delete_thread("t")
    saver.delete_thread("hot")
    assert not ids(saver) and "next pass" in caplog.text
    folder.unlink(), aside.rename(folder)
    saver.delete_thread("t")
    assert not files()


def test_an_erasure_that_an_outage_meets_halfway_is_not_taken_for_done(
    saver, folder, files, monkeypatch
):
    talk(saver), sweep(saver)
    directory, aside = saver._session.archive, folder.with_name("aside")
    erase = directory.erase
    with monkeypatch.context() as patch, pytest.raises(StorageUnavailableError, match="not yet"):
        patch.setattr(directory, "erase", lambda name: (folder.rename(aside), erase(name)))
        saver.delete_thread("t")
    aside.rename(folder)
    assert sweep(saver).erased == 1 and not files()


@pytest.mark.parametrize("rival", ["delete", "pass"])
def test_a_pass_goes_on_when_a_file_that_it_is_writing_is_erased(saver, files, monkeypatch, rival):
    talk(saver)
    rivals = [(lambda: saver.delete_thread("t")) if rival == "delete" else lambda: sweep(saver)]
    copy = shutil.copyfileobj

    def copy_slowly(*arguments):
        copy(*arguments)
        if rivals and files():
            rivals.pop()()

    monkeypatch.setattr(shutil, "copyfileobj", copy_slowly)
    assert not sweep(saver).archived and not rivals
    assert len(files()) == len(ids(saver)) == (rival == "pass")


@pytest.mark.parametrize("end", ["import", "delete", "deadline"])
def test_a_lost_stub_erases_nothing(saver, plain, client, files, remains, end):
    talk(saver)
    before = history(saver)
    sweep(saver)
    if end == "deadline":
        saver.set_ttl("t", 0.5)
    client.delete(keys_of(saver, "t").data)
    with pytest.raises(CorruptThreadError, match="evicted"):
        talk(saver)
    if end == "deadline":
        wait_for(lambda: sweep(saver).erased, interval=0.1)
    else:
        assert sweep(saver, keep_replaced=0).erased == 0
    if end == "import":
        import_threads(saver, files()[0], overwrite=True)
        assert history(saver) == before
    if end != "deadline":
        plain.delete_thread("t"), sweep(saver)
    assert not files() and not remains()


def test_the_documented_rights_are_enough(folder, files, prefix):
    with (
        RestrictedServer() as server,
        RedisSaver(server.url, prefix=prefix, archive=folder) as saver,
    ):
        archive_twice(saver), archive_twice(saver, "u")
        saver.delete_thread("t"), expire(saver, "u"), sweep(saver)
    assert not files()


def test_redis_evicts_no_stub_for_its_deadline(folder):
    with RedisServer() as server, RedisSaver(server.url, archive=folder, ttl=1000) as saver:
        server.call("CONFIG", "SET", "maxmemory-policy", "volatile-lru")
        talk(saver), sweep(saver), talk(saver, "hot")
        server.call("CONFIG", "SET", "maxmemory", 1)
        wait_for(lambda: not server.call("EXISTS", keys_of(saver, "hot").data))
        server.call("CONFIG", "SET", "maxmemory", 0)
        assert is_archived(saver) and history(saver)


@pytest.mark.parametrize("was_archived", [False, True])
def test_an_older_snapshot_finds_its_objects_and_orphans_none(folder, files, was_archived):
    with RedisServer() as server, RedisSaver(server.url, archive=folder) as saver:
        talk(saver)
        before = history(saver)
        was_archived and sweep(saver)
        server.call("SAVE")
        snapshot = shutil.copy(server.directory / "dump.rdb", folder.parent)
        archive_twice(saver), sweep(saver)
        server.kill()
        shutil.copy(snapshot, server.directory)
        server.start()
        assert history(saver) == before
        saver.delete_thread("t")
        assert not files()
