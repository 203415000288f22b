"""Fault tests prove nothing unless the faults really happen."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from tests.support.proxy import Proxy
from tests.support.servers import DURABLE, RedisServer, TlsRedisServer, UnixRedisServer


@pytest.fixture
def proxied():
    with (
        RedisServer() as server,
        Proxy(server) as proxy,
        redis.Redis.from_url(proxy.url, socket_timeout=1) as client,
    ):
        client.ping()
        yield server, proxy, client


@pytest.mark.parametrize("kind", [RedisServer, TlsRedisServer, UnixRedisServer])
def test_a_durable_server_survives_a_kill(kind):
    with kind(*DURABLE, password="p@ss") as server:
        server.call("SET", "key", "value")
        server.kill()
        with pytest.raises(redis.ConnectionError):
            server.call("PING")
        assert server.restart().call("GET", "key") == "value"


def test_a_paused_server_is_silent(proxied):
    server, _, client = proxied
    server.pause()
    with pytest.raises(redis.TimeoutError):
        client.ping()
    server.resume()
    assert client.ping()


@pytest.mark.parametrize(
    ("disconnect", "error"), [(True, redis.ConnectionError), (False, redis.TimeoutError)]
)
def test_a_reply_is_dropped_only_after_the_command_applied(proxied, disconnect, error):
    _, proxy, client = proxied
    fault = proxy.drop_reply(b"EVAL", disconnect=disconnect)
    with pytest.raises(error):
        client.register_script("return redis.call('INCR', KEYS[1])")(["count"])
    assert fault.triggered.is_set()
    assert client.get("count") == b"1"


def test_a_held_request_arrives_after_its_client_gave_up(proxied):
    _, proxy, client = proxied
    fault = proxy.hold_request(lambda command: b"late" in command)
    with pytest.raises(redis.TimeoutError):
        client.set("key", "late")
    client.set("key", "prompt")
    fault.release()
    assert fault.answered.wait(10)
    assert client.get("key") == b"late"


def test_killing_connections_fails_a_call_in_flight(proxied):
    _, proxy, client = proxied
    fault = proxy.hold_request()
    with ThreadPoolExecutor() as pool:
        call = pool.submit(client.ping)
        assert fault.triggered.wait(10)
        proxy.kill_connections()
        assert isinstance(call.exception(), redis.ConnectionError)


def test_a_black_hole_delivers_nothing(proxied):
    _, proxy, client = proxied
    proxy.black_hole()
    with pytest.raises(redis.TimeoutError):
        client.set("key", "value")
    proxy.heal()
    assert client.get("key") is None


def test_a_pipeline_counts_as_one_round_trip(proxied):
    _, proxy, client = proxied
    proxy.reset_counts()
    client.pipeline(transaction=False).incr("a").incr("b").execute()
    client.set("large", b"\r\n" * 500_000)
    assert (proxy.round_trips, proxy.commands, proxy.bytes_received) == (2, 3, 13)
    assert proxy.bytes_sent > 1_000_000
