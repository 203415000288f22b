"""Two pieces with one id would give a thread another's content."""

import os
import random
import time

import pytest

from redis_saver import _entropy
from redis_saver._format.keys import quick_id
from redis_saver._format.pieces import new_leaf


def ids():
    return {new_leaf("bytes", b"", compress=False).id for _ in range(100)}


@pytest.fixture
def stopped_clock(monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: 0)


def test_an_application_that_seeds_its_generator_gets_new_ids(stopped_clock):
    def seeded():
        random.seed(1)
        return ids()

    state = random.getstate()
    try:
        assert len(seeded() | seeded()) == 200
    finally:
        random.setstate(state)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_process_gets_other_ids(stopped_clock):
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writing, quick_id().encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        theirs = pipe.read()
    os.waitpid(child, 0)
    assert theirs not in ("", quick_id())


def test_a_process_that_is_restored_from_a_snapshot_twice_gets_other_ids():
    snapshot = _entropy._generator.getstate()
    first = ids()
    _entropy._generator.setstate(snapshot)
    assert len(first | ids()) == 200
