"""The same races pass the checker with the real scripts, and fail it without a safeguard."""

from pathlib import Path

import pytest

from chaos.checker import check
from chaos.fleet import Fleet
from chaos.setups import Setup
from chaos.workload import Request
from tests.support.servers import RedisServer
from tests.support.waiting import wait_for


def wait_until(fleet: Fleet, kind: str, request: Request) -> None:
    def happened() -> bool:
        return any(e["event"] == kind and e["name"] == request.name for e in fleet.poll(0.1))

    wait_for(happened, 60, interval=0)


def start(fleet: Fleet, request: Request) -> Request:
    fleet.send(fleet.workers[0], request)
    wait_until(fleet, "held" if request.hold_at else "ended", request)
    return request


def finish(fleet: Fleet, request: Request) -> None:
    fleet.workers[0].tell({"go_on": request.name})
    wait_until(fleet, "ended", request)


def overtake_an_unlocked_run(fleet: Fleet) -> None:
    slow = start(fleet, Request("slow", "race", "unlocked", hold_at="last"))
    start(fleet, Request("quick", "race", "unlocked"))
    finish(fleet, slow)


def let_a_stopped_holder_write(fleet: Fleet) -> None:
    """The new holder has stored nothing yet, so the version check has no objection."""
    old = start(fleet, Request("old", "takeover", hold_at="last"))
    new = start(fleet, Request("new", "takeover", "interrupt", durability="exit", hold_at="first"))
    finish(fleet, old)
    finish(fleet, new)


@pytest.mark.parametrize(
    ("without", "expected"),
    [(None, None), ("version-check", ("lost", "race")), ("fence", ("interleaved", "takeover"))],
)
def test_the_checker_fails_just_when_a_safeguard_is_out(
    own_server: RedisServer, tmp_path: Path, without: str | None, expected: tuple[str, str] | None
) -> None:
    with Fleet(Setup(own_server, [own_server]).worker_settings(1, without), tmp_path) as fleet:
        overtake_an_unlocked_run(fleet)
        let_a_stopped_holder_write(fleet)
        problems = check(fleet.journal, own_server, patience=5).problems
    if expected:
        assert expected in [(problem.kind, problem.thread) for problem in problems]
        assert {problem.thread for problem in problems} == {expected[1]}
    else:
        assert problems == []
