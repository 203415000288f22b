import os

import pytest

from redis_saver._io.wire import SLICE, slices_of


@pytest.mark.parametrize("size", [100, SLICE - 1, SLICE, SLICE + 2, 3 * SLICE, 3 * SLICE + 1])
def test_the_end_of_a_request_is_never_sent_apart(size):
    parts = list(slices_of(data := os.urandom(size)))
    assert b"".join(parts) == data and all(0 < len(part) <= SLICE for part in parts)
    assert len(parts[-1]) == min(size, SLICE)
