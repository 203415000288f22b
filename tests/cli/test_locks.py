import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from redis_saver import RunCancelledError, exclusive
from tests.support.graphs import Gate, chain, config, reply, say, texts
from tests.support.waiting import wait_for


@pytest.fixture
def running(saver):
    """Holds a run on thread "t" in its first node. Afterwards gives the run's error, if any."""

    @contextlib.contextmanager
    def running():
        gate = Gate()
        graph = exclusive(chain(saver, gate.node, reply))
        with ThreadPoolExecutor(1) as pool:
            run = pool.submit(graph.invoke, say("slow"), config(), durability="sync")
            try:
                wait_for(lambda: gate.arrivals)
                yield run
            finally:
                gate.open()

    return running


@pytest.mark.parametrize(
    ("command", "left"),
    [(["cancel"], ["slow"]), (["unlock"], ["slow"]), (["cancel", "--rollback"], [])],
)
def test_a_run_is_stopped(cli, saver, talk, running, command, left):
    talk("t")
    with running() as run:
        assert f"process {os.getpid()} on" in cli(*command, "t", answer="y").out
        assert saver.lock_info("t") is None
    assert isinstance(run.exception(), RunCancelledError)
    assert texts(chain(saver).get_state(config())) == ["hi", "re:hi", *left]


@pytest.mark.parametrize("command", ["cancel", "unlock"])
def test_without_consent_the_run_goes_on(cli, running, command):
    with running() as run:
        assert cli(command, "t", "--dry-run", "--json").json["holder"]["pid"] == os.getpid()
        assert "--yes" in cli(command, "t").error
        assert cli(command, "t", answer="n").status == 1
        assert "Locked by" in cli("show", "t").out
    assert run.exception() is None


def test_consent_does_not_pass_to_the_next_holder(cli, saver):
    with contextlib.ExitStack() as held:

        def answer_late():
            held.close()
            held.enter_context(saver.lock("t"))
            return "y"

        held.enter_context(saver.lock("t"))
        assert "has since gone to" in cli("unlock", "t", answer=answer_late).err
        assert saver.lock_info("t")


def test_nothing_to_stop(cli, talk):
    assert "no thread" in cli("cancel", "t", "--yes").error
    talk("t")
    result = cli("unlock", "t")
    assert result.status == 0 and "not locked" in result.out
