import contextlib

import pytest

from redis_saver import RedisSaver
from tests.support.proxy import Proxy
from tests.support.servers import RedisServer, TlsRedisServer, UnixRedisServer
from tests.support.topologies import Cluster, SentinelGroup

from .helpers import PASSWORD, Pair, RestrictedServer


@pytest.fixture(scope="package")
def topology():
    """Starts each when it is first asked for. A test that harms one must mend it."""
    makers = {
        "standalone": lambda: RedisServer(password=PASSWORD),
        "tls": lambda: TlsRedisServer(password=PASSWORD),
        "unix": lambda: UnixRedisServer(password=PASSWORD),
        "acl": RestrictedServer,
        "sentinel": lambda: SentinelGroup(password=PASSWORD),
        "cluster": lambda: Cluster(password=PASSWORD),
    }
    started = {}
    with contextlib.ExitStack() as stack:

        def get(name):
            if name not in started:
                started[name] = stack.enter_context(makers[name]())
            return started[name]

        yield get


def _mended(group):
    yield group
    for node in group.nodes:
        if node.running:
            node.resume()
    for node in group.nodes:
        if not node.running:
            group.restart_node(node)
    group.wait_until_healthy()


@pytest.fixture
def cluster(topology):
    yield from _mended(topology("cluster"))


@pytest.fixture
def sentinels(topology):
    yield from _mended(topology("sentinel"))


@pytest.fixture
def own_server():
    """Starts a server that the test may harm."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(RedisServer(*arguments))


@pytest.fixture
def pair():
    with RedisServer() as primary, RedisServer() as replica, Proxy(primary) as endpoint:
        yield Pair(primary, replica, endpoint)


@pytest.fixture
async def open_saver(prefix):
    """A saver on a URL or a client, for a test that chooses its call styles by itself."""
    async with contextlib.AsyncExitStack() as stack:

        def make(source, **options):
            saver = RedisSaver(source, **{"prefix": prefix, **options})
            stack.push_async_callback(saver.aclose)
            return saver

        yield make
