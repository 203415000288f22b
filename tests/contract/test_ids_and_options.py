import inspect
import pickle
import uuid
from datetime import timedelta

import pytest
from langgraph.checkpoint.base import empty_checkpoint

import redis_saver
from redis_saver import AsyncRedisSaver, LimitExceededError, RedisSaver, exclusive
from tests.support.graphs import chain, config, say, texts

IDS = ["bob", "Bob", "*", "{x}", "}x", "{}", "用户", "a\0b", "a%0000b", "\ud800", " ", "a:b", "a"]


async def test_no_two_ids_meet(make_saver, prefix, style):
    saver, neighbour = make_saver(), make_saver(prefix=f"{prefix}:x")
    for target in (saver, neighbour):
        for position, thread_id in enumerate(IDS):
            for ns in ("", "c", "b:c", "\ud800{"):
                place = config(thread_id, checkpoint_ns=ns)
                metadata = {"who": [position, len(ns), target is saver]}
                await style(target).put(place, {**empty_checkpoint(), "id": "same"}, metadata, {})
    assert sorted(info.thread_id for info in saver.list_threads()) == sorted(IDS)
    for position, thread_id in enumerate(IDS):
        for ns in ("", "c", "b:c", "\ud800{"):
            saved = await style(saver).get_tuple(config(thread_id, checkpoint_ns=ns))
            assert saved.metadata == {"who": [position, len(ns), True]}
            assert saved.config == config(thread_id, checkpoint_ns=ns, checkpoint_id="same")
        await style(saver).delete_thread(thread_id)
        assert len(list(saver.list_threads())) == len(IDS) - position - 1
    assert len(list(neighbour.list_threads())) == len(IDS)


@pytest.mark.parametrize("thread_id", [7, 0, uuid.UUID(int=5)])
async def test_ints_and_uuids_mean_their_text(saver, style, thread_id):
    graph = exclusive(chain(saver, chain(None)))
    await style(graph).invoke(say("hi"), config(thread_id))
    assert texts(graph.get_state(config(str(thread_id)))) == ["hi", "re:hi"]


@pytest.mark.parametrize("place", [{"configurable": {"user": "u"}}, config(""), config(None)])
async def test_a_missing_id_shows_the_config_to_pass(saver, style, place):
    for graph in (chain(saver), exclusive(chain(saver))):
        with pytest.raises(ValueError, match=r'"configurable": \{"thread_id"'):
            await style(graph).invoke(say("hi"), place)


async def test_an_id_over_the_limit(saver, style, stored_keys):
    with pytest.raises(LimitExceededError, match="1024 bytes"):
        await style(chain(saver)).invoke(say("hi"), config("é" * 513))
    assert stored_keys() == []


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"ttl": 0}, ValueError),
        ({"ttl": float("nan")}, ValueError),
        ({"ttl": "30d"}, TypeError),
        ({"ttl": {"minutes": 5}}, ValueError),
        ({"keep_last": 0}, ValueError),
        ({"keep_last": True}, TypeError),
        ({"prefix": "{app}"}, ValueError),
        ({"refresh_on_read": "yes"}, TypeError),
        ({"time_to_live": 5}, TypeError),
    ],
)
def test_wrong_options_are_named(server, options, error):
    with pytest.raises(error, match=next(iter(options))):
        RedisSaver.from_conn_string(server.url, **options)


def test_the_arguments_of_langgraph_checkpoint_redis(server, client, prefix):
    ttl = {"default_ttl": 60, "refresh_on_read": True}
    for source in ({"redis_url": server.url}, {"redis_client": client}):
        for build in (RedisSaver, RedisSaver.from_conn_string):
            with build(**source, ttl=ttl, prefix=prefix) as saver:
                saver.setup()
                chain(saver).invoke(say("hi"), config())
                assert timedelta(minutes=50) < saver.thread_info("t").ttl <= timedelta(hours=1)


@pytest.mark.parametrize("saver_class", [RedisSaver, AsyncRedisSaver])
def test_construction_does_no_io(proxy, saver_class):
    saver_class.from_conn_string(proxy.url).close()
    assert (proxy.open_connections, proxy.commands) == (0, 0)


def test_every_method_has_a_twin_with_the_same_arguments():
    names = {name for name in vars(RedisSaver.__base__) if not name.startswith("_")}
    names -= {"from_conn_string", "get_next_version"}
    for name in names - {f"a{name}" for name in names}:
        blocking, awaiting = getattr(RedisSaver, name), getattr(RedisSaver, f"a{name}")
        assert inspect.signature(blocking).parameters == inspect.signature(awaiting).parameters


def test_errors_survive_pickling():
    error = pickle.loads(pickle.dumps(redis_saver.ConflictError("it moved", "t")))
    assert (error.thread_id, str(error)) == ("t", "Thread 't': it moved")


async def test_embedded_data_survives_a_restart(tmp_path):
    with RedisSaver.embedded(tmp_path) as saver:
        chain(saver).invoke(say("one"), config())
    async with await AsyncRedisSaver.aembedded(tmp_path) as saver:
        assert texts(await chain(saver).ainvoke(say("two"), config()))[::2] == ["one", "two"]
