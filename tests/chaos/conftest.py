from collections.abc import Iterator

import pytest

from tests.support.servers import RedisServer


@pytest.fixture
def own_server() -> Iterator[RedisServer]:
    """The checker takes any key that it does not know for a leak."""
    with RedisServer() as server:
        yield server
