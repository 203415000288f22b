"""Run by test_contexts.py: a saver that has been used goes on working on both sides of a fork."""

import asyncio
import logging
import multiprocessing
import sys
import warnings

import pytest
import redis
import redis.asyncio

from redis_saver import RedisSaver, RedisSaverError, exclusive
from tests.support.graphs import chain, config, say, texts


def fork(work):
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    return child


def join(child):
    child.join(60)
    assert child.exitcode == 0


def share_a_thread(saver):
    graph = exclusive(chain(saver))

    def take_turns(who):
        graph.invoke(say(f"{who} sync"), config())
        asyncio.run(graph.ainvoke(say(f"{who} async"), config()))

    take_turns("before")
    child = fork(lambda: take_turns("child"))
    take_turns("parent")
    join(child)
    assert len(texts(graph.get_state(config()))) == 12
    saver.close()


async def refuse_an_inherited_async_client(url, prefix):
    async with redis.asyncio.Redis.from_url(url) as client:
        saver = RedisSaver(client, prefix=prefix)
        await saver.asetup()

        def in_child():
            with pytest.raises(RedisSaverError, match="from_conn_string"):
                asyncio.run(saver.aversion("t"))

        join(fork(in_child))
        assert await saver.aversion("unused") == "0"


if __name__ == "__main__":
    logging.getLogger("redis_saver").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    prefix, *urls = sys.stdin.read().splitlines()
    for url in urls:
        share_a_thread(RedisSaver.from_conn_string(url, prefix=prefix))
    with redis.Redis.from_url(urls[0]) as client:
        share_a_thread(RedisSaver(client, prefix=f"{prefix}-own"))
    asyncio.run(refuse_an_inherited_async_client(urls[0], prefix))
