"""One server that forgets, restarts, loads, is demoted, fills up or is gone."""

import asyncio
import io
import time

import pytest
import redis

import redis_saver
from redis_saver import CorruptThreadError, RedisSaver, Runner, StorageUnavailableError, exclusive
from redis_saver._io import nodes
from tests.support.audit import audit
from tests.support.graphs import Gate, chain, config, reply, say, texts
from tests.support.keys import keys_of
from tests.support.servers import DURABLE
from tests.support.styles import in_thread
from tests.support.waiting import await_for

from .helpers import STYLES, retrying, turns, users_client, with_settings


@pytest.mark.parametrize(
    "harm", [("SCRIPT", "FLUSH"), ("CLIENT", "KILL", "TYPE", "normal")], ids=["flush", "kill"]
)
async def test_harm_in_every_step(harm, own_server, style, make_saver):
    server = own_server()

    def do_harm(state):
        server.call(*harm)
        server.call("CLIENT", "KILL", "TYPE", "pubsub")

    graph = style(exclusive(chain(make_saver(server.url), do_harm, do_harm, reply, do_harm)))
    await asyncio.gather(*(graph.invoke(say(text), config()) for text in "123"))
    assert sorted(texts(await graph.get_state(config()))) == sorted(turns(*"123"))


async def test_a_connection_that_was_closed_while_idle_costs_no_retry(
    own_server, style, make_saver
):
    server = own_server()
    saver = style(make_saver(server.url, retry_timeout=0))
    await saver.version("t")
    assert server.call("CLIENT", "KILL", "TYPE", "normal")
    await asyncio.sleep(0.01)  # The idle time itself, in which the loop sees the close.
    assert await saver.version("t") == "0"


async def test_a_close_right_after_a_reply_is_ridden_out(
    own_server, style, make_saver, monkeypatch
):
    monkeypatch.setattr(nodes, "_TRUST_FOR", 60)
    server = own_server()
    graph = style(exclusive(chain(make_saver(server.url))))
    for text in "12":
        await graph.invoke(say(text), config())
        assert server.call("CLIENT", "KILL", "TYPE", "normal")
    assert texts(await graph.get_state(config())) == turns("1", "2")


async def test_a_restart_with_an_append_only_file(own_server, open_saver, caplog):
    server, gate = own_server(*DURABLE), Gate()
    saver = open_saver(server.url)
    graph = exclusive(chain(saver, gate.node, reply))
    for style in STYLES:
        await style(graph).invoke(say("1"), config(style.name))
    runs = [style(graph).invoke(say("slow"), config(style.name)) for style in STYLES]
    await gate.reached(2)
    holders = [saver.lock_info(style.name).fencing_token for style in STYLES]
    server.kill()
    # The length of the outage is the input here.
    await asyncio.sleep(1.5)
    await in_thread(server.start)
    assert [saver.lock_info(style.name).fencing_token for style in STYLES] == holders
    server.kill()
    gate.open()
    await retrying(caplog, "put")
    await in_thread(server.start)
    await asyncio.gather(*runs)
    for style in STYLES:
        assert texts(await style(graph).get_state(config(style.name))) == turns("1", "slow")


async def test_a_server_that_is_loading(own_server, open_saver, caplog):
    server = own_server("--rdbcompression", "no")
    if server.info("server")["redis_version"].startswith("6."):
        pytest.skip("Redis 6 cannot be made to load slowly and still answer")
    graph = exclusive(chain(open_saver(server.url)))
    for style in STYLES:
        await style(graph).invoke(say("1"), config(style.name))
    server.call("EVAL", "for n = 1, 30000 do redis.call('SET', n, string.rep('x', 100)) end", 0)
    server.call("SAVE")
    server.kill()
    server.extra_args += ["--key-load-delay", "1000"]
    server.extra_args += ["--loading-process-events-interval-bytes", "1024"]
    started = in_thread(server.start)
    await await_for(lambda: server.info("persistence")["loading"], 30, ignore=redis.ConnectionError)
    # A new saver, so that the first errors are not those of the old connections.
    graph = exclusive(chain(open_saver(server.url)))
    runs = [style(graph).invoke(say("2"), config(style.name)) for style in STYLES]
    await await_for(lambda: caplog.text.count("loading the dataset") >= 2, 30)
    server.call("CONFIG", "SET", "key-load-delay", 0)
    await started
    assert [texts(state) for state in await asyncio.gather(*runs)] == [turns("1", "2")] * 2


async def test_a_primary_that_became_a_replica(pair, style, make_saver, caplog):
    gate = Gate()
    graph = style(exclusive(chain(make_saver(pair.url), gate.node, reply)))
    run = graph.invoke(say("slow"), config(), durability="sync")
    await gate.reached()
    pair.stop_replicating()
    pair.primary.call("REPLICAOF", pair.replica.host, pair.replica.port)
    gate.open()
    await retrying(caplog, "read only")
    # The old connections stay open, as they do when only a DNS name changes.
    pair.endpoint.server = pair.replica
    assert texts(await run) == turns("slow")
    stored = await style(chain(make_saver(pair.replica.url))).get_state(config())
    assert texts(stored) == turns("slow")


async def test_a_server_that_stays_away(own_server, style, make_saver):
    server = own_server()
    graph = style(exclusive(chain(make_saver(server.url, retry_timeout=0.3))))
    server.kill()
    started = time.monotonic()
    with pytest.raises(StorageUnavailableError, match=r"Thread 't'.*retry_timeout") as raised:
        await graph.invoke(say("1"), config())
    assert time.monotonic() - started >= 0.3
    assert isinstance(raised.value.__cause__, redis.ConnectionError)
    server.start()
    assert texts(await graph.invoke(say("2"), config())) == turns("2")


@pytest.mark.parametrize("lock", [exclusive, lambda graph: graph], ids=["exclusive", "plain"])
async def test_a_full_server(lock, own_server, style, make_saver):
    server, gate = own_server(), Gate()
    saver = make_saver(server.url, ttl=600, refresh_on_read=True, retry_timeout=3600)
    calls, graph = style(saver), style(lock(chain(saver, gate.node, reply)))
    await graph.invoke(say("1"), config())
    caught = graph.invoke(say("slow"), config("caught"), durability="sync")
    await gate.reached()
    versions = [saver.version(name) for name in ("t", "caught", "new")]
    server.call("CONFIG", "SET", "maxmemory", 1)
    gate.open()
    for run in (caught, *(graph.invoke(say("2"), config(name)) for name in ("t", "new"))):
        with pytest.raises(StorageUnavailableError, match="maxmemory"):
            await run
    assert [saver.version(name) for name in ("t", "caught", "new")] == versions
    assert saver.lock_info("caught") is None
    assert texts(await graph.get_state(config())) == turns("1")
    assert len(await calls.list_threads()) == 2
    await calls.prune(["caught"])
    await calls.delete_thread("t")
    assert await calls.get_tuple(config()) is None
    server.call("CONFIG", "SET", "maxmemory", 0)
    with server.client() as client:
        audit(client, saver, "caught")
    assert texts(await graph.invoke(None, config("caught"))) == turns("slow")


@pytest.mark.parametrize("evicted", [["data"], ["order"], ["data", "order"]], ids="+".join)
async def test_an_evicted_key(evicted, saver, style, client):
    graph = style(exclusive(chain(saver)))
    await graph.invoke(say("1"), config())
    assert client.delete(*(key for key in keys_of(saver, "t") if key.split(":")[2] in evicted))
    for call in (graph.get_state(config()), graph.invoke(say("2"), config())):
        with pytest.raises(CorruptThreadError, match="delete_thread"):
            await call
    await style(saver).delete_thread("t")
    assert texts(await graph.invoke(say("3"), config())) == turns("3")


@pytest.mark.parametrize("source", ["URL", "client"])
async def test_a_server_that_is_full_of_clients(source, own_server, style, open_saver, prefix):
    server, gate = own_server(), Gate()
    async with users_client(server, style.is_async, retry=None) as client:
        saver = open_saver(server.url if source == "URL" else client, retry_timeout=5)
        await style(saver).version("t")
        with server.client() as operator, RedisSaver(operator, prefix=prefix) as observer:
            operator.config_set("maxclients", 1)
            graph = style(exclusive(chain(saver, gate.node, reply), lease=1.5))
            run = graph.invoke(say("slow"), config(), durability="sync")
            await gate.reached()
            for _ in range(2):
                before = observer.lock_info("t").expires_at
                await await_for(lambda at=before: observer.lock_info("t").expires_at > at)
            assert await asyncio.gather(*(style(saver).version(n) for n in range(9))) == ["0"] * 9
            gate.open()
            assert texts(await run) == turns("slow")


@pytest.mark.parametrize("why", ["too few replicas", "a failed save"])
async def test_a_server_that_refuses_writes_serves_reads(why, own_server, style, make_saver):
    server = own_server()
    if why == "too few replicas" and server.info("server")["redis_version"].startswith("6."):
        pytest.skip("Redis 6 lets scripts write all the same")
    saver = make_saver(server.url, ttl=600, refresh_on_read=True, retry_timeout=0)
    async with Runner({"chat": chain(saver)}) as worker:
        run = await worker.astart("chat", say("1"), config())
        await worker.ajoin("t", run.run_id)
    if why == "too few replicas":
        server.call("CONFIG", "SET", "min-replicas-to-write", 1)
    else:
        (server.directory / "dump.rdb").mkdir()
        server.call("CONFIG", "SET", "save", "3600 1")
        server.call("BGSAVE")
        await await_for(lambda: server.info("persistence")["rdb_last_bgsave_status"] == "err")
    reader = make_saver(f"{server.url}?client_name=new", ttl=600, refresh_on_read=True)
    assert texts(await style(chain(reader)).get_state(config())) == turns("1")
    assert texts(await style(Runner({"chat": chain(reader)})).join("t", run.run_id)) == turns("1")
    assert len(await style(reader).list_threads()) == 1
    assert await style(redis_saver).export_threads(reader, io.BytesIO()) == 1
    with pytest.raises(StorageUnavailableError, match=r"NOREPLICAS|MISCONF"):
        await style(saver).delete_thread("t")


async def test_the_wrong_scheme_is_named(topology, style, make_saver):
    plain = topology("tls").url.replace("rediss:", "redis:").partition("?")[0]
    with pytest.raises(StorageUnavailableError, match="Use rediss://"):
        await style(make_saver(plain, retry_timeout=3600)).version("t")
    url = topology("standalone").url.replace("redis:", "rediss:")
    secure = with_settings(url, socket_timeout=0.3, socket_connect_timeout=0.3)
    with pytest.raises(StorageUnavailableError, match="Use redis://"):
        await style(make_saver(secure, retry_timeout=3600)).version("t")
