import asyncio
import gzip
import io
import itertools
import os
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.types import Command

from redis_saver import (
    ConflictError,
    CorruptThreadError,
    ThreadNotFoundError,
    aexport_threads,
    aimport_threads,
    ascan_export,
    export_threads,
    scan_export,
)
from tests.support.audit import audit
from tests.support.graphs import CHANNEL_KINDS, ask, chain, config, reply, say, texts
from tests.support.keys import keys_of
from tests.support.styles import in_thread
from tests.support.waiting import await_for
from tests.transfer.helpers import before_each, calls, fill, history, ids, talk


@pytest.fixture
def path(tmp_path):
    return tmp_path / "backup.threads"


@pytest.mark.parametrize("kind", CHANNEL_KINDS)
async def test_a_paused_thread_resumes_after_a_round_trip(saver, other, api, client, path, kind):
    chain(saver, reply, chain(None, ask, kind=kind), kind=kind).invoke(say("a"), config())
    saver.pin("t")
    assert await api.export_threads(saver, path) == await api.import_threads(other, str(path)) == 1
    assert history(other) == history(saver)
    assert (other.thread_info("t").status, other.thread_info("t").pinned) == ("waiting", True)
    assert path.stat().st_mode & 0o777 == 0o600
    graph = chain(other, reply, chain(None, ask, kind=kind), kind=kind)
    assert texts(graph.invoke(Command(resume="yes"), config())) == ["a", "re:a", "got:yes"]
    audit(client, other, "t")


async def test_threads_are_chosen_by_id_or_prefix(saver, api, path):
    odd = "u:../\0%0041\udc80{é}"
    for thread_id in ("u:1", odd, "7"):
        talk(saver, thread_id)
    done = []
    assert await api.export_threads(saver, path, prefix="u:", progress=done.append) == 2
    assert done == list(scan_export(path)) and set(done) == {"u:1", odd}
    assert await api.export_threads(saver, path, [7, "7", odd]) == 2
    assert [thread_id async for thread_id in ascan_export(path)] == ["7", odd]
    assert await api.export_threads(saver, path, []) == await api.import_threads(saver, path) == 0


async def test_encrypted_state_moves_without_its_key(make_saver, saver, other, api, prefix):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)
    talk(make_saver(serde=serde), "t", "the-secret")
    file = io.BytesIO()
    await api.export_threads(saver, file)
    assert b"the-secret" not in file.getvalue()
    await api.import_threads(other, io.BytesIO(file.getvalue()))
    with_key = make_saver(serde=serde, prefix=f"{prefix}:other")
    assert texts(chain(with_key).get_state(config())) == ["the-secret", "re:the-secret"]


async def test_a_busy_thread_is_exported_in_one_state(saver, proxied, proxy, other, api, client):
    fill(saver)
    turns, file = map(str, itertools.count(1)), io.BytesIO()
    await before_each(
        proxy,
        calls("dump"),
        lambda: talk(saver, "t", next(turns)),
        lambda: api.export_threads(proxied, file),
    )
    await api.import_threads(other, io.BytesIO(file.getvalue()))
    # Three readings end at their second page, and the seventh call copies the thread.
    assert texts(chain(other).get_state(config()))[-2:] == ["7", "re:7"]
    audit(client, other, "t")


async def test_threads_written_meanwhile_are_not_missed(saver, api, path):
    def write(*thread_ids):
        for thread_id in thread_ids:
            saver.put(config(thread_id), empty_checkpoint(), {}, {})

    # More than a page of one bucket's index.
    names = (f"{number:06}" for number in itertools.count())
    crowd = list(itertools.islice((n for n in names if zlib.crc32(n.encode()) % 128 == 0), 300))
    write(*crowd)
    assert len({keys_of(saver, thread_id).names for thread_id in crowd}) == 1
    done = []

    def write_first_and_last(thread_id):
        done.append(thread_id)
        if len(done) % 100 == 1:
            with ThreadPoolExecutor(1) as pool:  # Not on the event loop.
                pool.submit(write, crowd[0], crowd[-1]).result()

    await api.export_threads(saver, path, progress=write_first_and_last)
    assert sorted(scan_export(path)) == crowd


async def test_a_failed_export_leaves_the_old_file(saver, api, path):
    talk(saver, "t")
    path.write_bytes(b"earlier")
    with pytest.raises(ThreadNotFoundError, match="'typo'"):
        await api.export_threads(saver, path, ["t", "typo"])
    assert path.read_bytes() == b"earlier" and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("named", [None, ["evicted", "a", "broken", "z"]])
async def test_damaged_threads_cost_no_other_its_backup(saver, api, client, path, caplog, named):
    for thread_id in ("a", "broken", "evicted", "z"):
        talk(saver, thread_id)
    await api.export_threads(saver, path)
    earlier, evicted = path.read_bytes(), keys_of(saver, "evicted")
    client.delete(keys_of(saver, "broken").order, evicted.data, evicted.order)
    done, stream, rest = [], io.BytesIO(), path.with_name("backup.threads.incomplete")
    with pytest.raises(CorruptThreadError, match=rf"is damaged.*logged: 2\..*{rest.name}: 2\."):
        await api.export_threads(saver, path, named, progress=done.append)
    assert sorted(scan_export(rest)) == sorted(done) == ["a", "z"]
    assert "'broken'" in caplog.text and "'evicted'" in caplog.text
    assert path.read_bytes() == earlier and set(path.parent.iterdir()) == {path, rest}
    with pytest.raises(CorruptThreadError, match="the stream: 2"):
        await api.export_threads(saver, stream, named)
    assert sorted(scan_export(io.BytesIO(stream.getvalue()))) == ["a", "z"]


async def test_cancelling_leaves_nothing_behind(saver, make_saver, proxy, path, leftovers):
    async def cancel_at(call, work):
        fault = proxy.hold_request(call)
        task = asyncio.create_task(work)
        await await_for(fault.triggered.is_set)
        task.cancel()
        fault.release()
        with pytest.raises(asyncio.CancelledError):
            await task

    fill(saver)
    remote = make_saver(proxy.url)
    await cancel_at(calls("dump"), aexport_threads(remote, path))
    assert not list(path.parent.iterdir())
    export_threads(saver, path)
    saver.delete_thread("t")
    await cancel_at(calls("restore", b"page\x02"), aimport_threads(remote, path))
    assert not ids(saver) and not leftovers()


async def test_a_slow_file_does_not_block_the_loop(saver):
    talk(saver)
    writing, go_on = threading.Event(), threading.Event()

    class Slow(io.BytesIO):
        def write(self, data):
            writing.set()
            assert go_on.wait(10)

    exporting = asyncio.create_task(aexport_threads(saver, Slow()))
    await await_for(writing.is_set)
    go_on.set()
    assert await exporting == 1


async def test_pipes_links_and_compressed_files(saver, other, api, tmp_path, path):
    fill(saver)
    os.mkfifo(pipe := tmp_path / "pipe")
    moving = [in_thread(export_threads, saver, pipe), api.import_threads(other, pipe)]
    assert await asyncio.gather(*moving) == [1, 1] and pipe.is_fifo()
    (link := tmp_path / "link").symlink_to(path)
    await api.export_threads(saver, link)
    assert link.is_symlink() and list(scan_export(path)) == ["t"]
    with gzip.open(path, "wb") as file:
        await api.export_threads(saver, file)
    with gzip.open(path) as file:
        assert await api.import_threads(other, file, overwrite=True) == 1
    path.write_bytes(path.read_bytes()[:-100])
    with gzip.open(path) as file, pytest.raises(CorruptThreadError, match="cut short"):
        list(scan_export(file))


async def test_import_overwrites_only_when_asked(saver, make_saver, api, path, prefix, leftovers):
    target = make_saver(prefix=f"{prefix}:other", ttl=100)
    for thread_id in "abc":
        talk(saver, thread_id)
    talk(target, "b", "mine")
    mine = history(target, "b")
    await api.export_threads(saver, path, ["a", "b", "c"])
    with pytest.raises(ConflictError, match=r"'b'.* byte \d+.* before it: 1, the last being 'a'"):
        await api.import_threads(target, path)
    assert ids(target) == ["a", "b"]
    done = []
    assert await api.import_threads(target, path, skip_existing=True, progress=done.append) == 1
    assert done == ids(target) == list("abc") and history(target, "b") == mine
    assert await api.import_threads(target, path, overwrite=True) == 3
    assert history(target, "b") == history(saver, "b")
    assert 90 < target.thread_info("b").ttl.total_seconds() <= 100
    assert not leftovers()


async def test_an_import_names_a_delete_that_stopped_it(saver, make_saver, proxy, api, path):
    talk(saver)
    await api.export_threads(saver, path)
    with pytest.raises(ConflictError, match=r"deleted meanwhile.* byte \d+.* again\."):
        await before_each(
            proxy,
            calls("restore", b"page"),
            lambda: saver.delete_thread("t"),
            lambda: api.import_threads(make_saver(proxy.url), path, overwrite=True),
        )
    assert not ids(saver)


async def test_a_thread_that_is_skipped_is_not_sent(saver, make_saver, proxy, api, path):
    for thread_id in "ab":
        fill(saver, thread_id)
    await api.export_threads(saver, path, ["a", "b"])
    target = make_saver(proxy.url)
    assert await api.import_threads(target, path, skip_existing=True) == 0
    proxy.reset_counts()
    assert await api.import_threads(target, path, skip_existing=True) == 0
    assert proxy.bytes_sent < path.stat().st_size / 10


@pytest.mark.parametrize("rival", ["turn", "delete"])
async def test_an_import_skips_a_thread_that_a_rival_takes_halfway(
    saver, make_saver, proxy, api, path, leftovers, rival
):
    for thread_id in "ab":
        fill(saver, thread_id)
    await api.export_threads(saver, path, ["a", "b"])
    before = history(saver, "b")
    saver.prune(["a", "b"], strategy="delete")
    rivals = [(lambda: talk(saver, "a")) if rival == "turn" else lambda: saver.delete_thread("a")]
    imported = await before_each(
        proxy,
        calls("restore", b"page"),
        lambda: rivals and rivals.pop()(),
        lambda: api.import_threads(make_saver(proxy.url), path, skip_existing=True),
    )
    assert imported == 1 and history(saver, "b") == before
    assert ids(saver) == (["a", "b"] if rival == "turn" else ["b"])
    assert not leftovers()


async def test_wrong_arguments(saver, api, path):
    for error, words, call in [
        (TypeError, "list of ids", api.export_threads(saver, path, "t")),
        (ValueError, "not both", api.export_threads(saver, path, ["t"], prefix="t")),
        (TypeError, "prefix", api.export_threads(saver, path, prefix=None)),
        (TypeError, "'wb'", api.export_threads(saver, io.StringIO())),
        (TypeError, "progress", api.export_threads(saver, path, progress=True)),
        (TypeError, "RedisSaver", api.export_threads(path, saver)),
        (FileNotFoundError, "backup.threads/x'", api.export_threads(saver, path / "x")),
        (IsADirectoryError, None, api.export_threads(saver, path.parent)),
        (TypeError, "'rb'", api.import_threads(saver, b"data")),
        (TypeError, "True or False", api.import_threads(saver, path, overwrite="no")),
        (ValueError, "both", api.import_threads(saver, path, overwrite=True, skip_existing=True)),
        (FileNotFoundError, None, api.import_threads(saver, path)),
    ]:
        with pytest.raises(error, match=words):
            await call
    assert not list(path.parent.iterdir())
