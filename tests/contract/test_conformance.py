import uuid

import pytest
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from redis_saver import AsyncRedisSaver, RedisSaver


class ThroughBlockingMethods(RedisSaver):
    """The suite calls only async methods, so these lead it to the blocking ones."""

    async def alist(self, config, **arguments):
        for saved in self.list(config, **arguments):
            yield saved


def _through_blocking(name):
    async def method(self, *args, **kwargs):
        return getattr(self, name)(*args, **kwargs)

    return method


for _name in (
    *("get_tuple", "put", "put_writes", "delete_thread", "delete_for_runs"),
    *("copy_thread", "prune", "get_delta_channel_history"),
):
    setattr(ThroughBlockingMethods, f"a{_name}", _through_blocking(_name))


@pytest.mark.parametrize("encrypted", [False, True])
@pytest.mark.parametrize("saver_class", [RedisSaver, AsyncRedisSaver, ThroughBlockingMethods])
async def test_langgraphs_conformance_suite(server, saver_class, encrypted):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 32) if encrypted else None

    @checkpointer_test(name=saver_class.__name__)
    async def factory():
        options = {"prefix": uuid.uuid4().hex, "serde": serde}
        async with saver_class.from_conn_string(server.url, **options) as saver:
            yield saver

    results = (await validate(factory)).results
    assert {name: result.failures for name, result in results.items() if not result.passed} == {}
    assert all(result.detected and result.tests_passed for result in results.values())
    assert {"copy_thread", "delete_for_runs", "prune"} <= set(results)
