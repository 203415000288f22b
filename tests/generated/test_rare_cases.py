"""Small cases that seeds seldom make, each of which a simpler design gets wrong."""

from dataclasses import replace

import pytest

from redis_saver._threads import task_writes
from tests.generated.comparing import Case, judge
from tests.generated.kit import IS_OLD_LANGGRAPH
from tests.generated.programs import Action, Entrypoint, Graph, Node, Program, Stage
from tests.generated.stories import Step
from tests.generated.threads import RedisThread
from tests.generated.ways import Way

ASK, SAY, ANSWER, REPLAY = Action("ask"), Step(), Step("answer"), Step("replay")
DELTA = "reducer" if IS_OLD_LANGGRAPH else "delta"


def chain(*nodes, checkpointer=None):
    return Graph((Stage(nodes),), checkpointer)


def call(graph):
    return Action("call", graph=graph)


def task(action):
    return Action("tasks", bodies=((action,),))


ONE_STEP, PAUSING = chain(Node("a")), chain(Node("b", stops_after=True))
SHARED = chain(Node("b"), checkpointer=True)
ASKING_SHARED = chain(Node("b", (ASK,)), checkpointer=True)
ASKS = Node("x", (ASK,))
LATE_SHARED = Program(chain(Node("x"), Node("y"), Node("a", (call(SHARED),))))
LONG_SHARED = chain(Node("d"), Node("e"), Node("f"), checkpointer=True)
REPLAYED = Node("x", graph=chain(Node("b"), Node("c", (ASK,)), checkpointer=True))
ASKING_BESIDE_TOPIC = Stage((Node("a", (ASK,)), Node("b", writes="topic"), Node("c")), "parallel")
CASES = {
    "topics that follow each other closely": Case(
        Program(chain(*(Node(name, writes="topic") for name in "abc"))),
        (SAY,),
        Way("plain", "async", "async"),
    ),
    "join of a question beside an earlier result": Case(
        Program(Entrypoint((ASK,))), (SAY, ANSWER, SAY), Way("runner")
    ),
    "join of a call that writes no output": Case(
        Program(ONE_STEP, returns_value=True), (SAY, SAY), Way("runner")
    ),
    "join of a breakpoint after an answer": Case(
        Program(chain(Node("a", (ASK, call(PAUSING))))),
        (SAY, ANSWER),
        Way("runner", durability="exit"),
    ),
    "join of a replay at a fork that is not the latest": Case(
        Program(ONE_STEP), (SAY, REPLAY, Step("update"), Step("replay", 1)), Way("runner")
    ),
    "join of a question that a replay asks at a fork, where it was answered": Case(
        Program(chain(Node("a", (ASK,)))), (SAY, REPLAY, ANSWER, Step("replay", 1)), Way("runner")
    ),
    "replaying a fork whose subgraph is trimmed": Case(
        Program(Entrypoint((call(chain(Node("a"), Node("b", (ASK,)))),))),
        (SAY, REPLAY, REPLAY, REPLAY),
        Way(keep_last=4),
    ),
    "a shared subgraph that was ahead of the subgraph around it": Case(
        Program(chain(Node("a", graph=chain(Node("c", graph=SHARED))))),
        (SAY, Step(modes=("checkpoints",))),
        Way("exclusive", "async", "async", lost_at=((0, 5),)),
    ),
    "a refused replay in a task whose sibling asks": Case(
        Program(Entrypoint((Action("tasks", bodies=((ASK,), (call(SHARED),))),))),
        (SAY, REPLAY, REPLAY),
        Way("exclusive", keep_last=1),
    ),
    "join of a breakpoint that hides another task's question": Case(
        Program(
            chain(Node("a", (Action("tasks", bodies=((call(PAUSING),), (ASK,))),))),
            returns_value=True,
        ),
        (SAY, SAY),
        Way("runner"),
    ),
    "trimmed history behind a wrapper": Case(
        Program(ONE_STEP, channel=DELTA), (SAY,), Way(keep_last=1, is_wrapped=True)
    ),
    "a new answer after one on which its node raised": Case(
        Program(chain(Node("a", (ASK, ASK, Action("fail"))))),
        (SAY, ANSWER, Step("answer", is_broken=True), ANSWER),
        Way("exclusive"),
    ),
    "an answer after the failed run that discarded its question is deleted": Case(
        Program(chain(Node("a", (Action("fail"),)), Node("b", (ASK,)))),
        (SAY, Step("roll_back", is_broken=True), ANSWER),
        Way("exclusive"),
    ),
    **{
        f"an answer sent again at a subgraph's next breakpoint, {durability}": Case(
            Program(chain(Node("x", graph=chain(Node("a", (ASK,)), Node("b", stops_before=True))))),
            (SAY, Step("answer_one"), Step("answer_closed")),
            Way("exclusive", durability=durability),
        )
        for durability in ("sync", "exit")
    },
    **{
        f"an answer to a question that an update of its subgraph has closed, {name}": Case(
            Program(chain(Node("x", graph=chain(Node("a", (ASK,)), checkpointer=checkpointer)))),
            (SAY, Step("update_subgraph", pick), Step("answer_closed"), Step("go_on")),
            way,
        )
        for name, checkpointer, pick, way in [
            ("there", None, 0, Way("exclusive", between="export")),
            ("by a fork", True, 1, Way("runner")),
        ]
    },
    "an answer to a shared subgraph after an update of the graph around it": Case(
        Program(chain(Node("x", graph=chain(Node("m"), Node("y", graph=ASKING_SHARED))))),
        (SAY, Step("update_subgraph", 2), Step("answer_one")),
        Way("runner", between="export"),
    ),
    **{
        f"an answer sent again to a task that only a retry called, at a {name}": Case(
            Program(Entrypoint((task(ASK), Action("fail_once"), task(then)))),
            (SAY, Step("answer_one"), Step("answer_one"), Step("answer_closed")),
            Way(calls, durability=durability),
        )
        for name, then, calls, durability in [
            ("question", call(chain(Node("a", (ASK,)))), "exclusive", "sync"),
            ("breakpoint", call(PAUSING), "runner", "exit"),
        ]
    },
    "a replay in exit mode that is lost after its shared subgraph has stored": Case(
        Program(Graph((Stage((Node("a", graph=SHARED), ASKS, Node("z")), kind="parallel"),))),
        (SAY, Step("replay")),
        Way("exclusive", durability="exit", lost_at=((1, 2),)),
    ),
    "a correction that comes to a subgraph's breakpoint": Case(
        Program(Entrypoint((ASK, task(Action("fail")), task(call(PAUSING))))),
        (SAY, Step("answer_one", is_broken=True), Step("answer_one"), Step("go_on")),
        Way("runner"),
    ),
    **{
        f"a correction of an answer to a question that came back, {name}": Case(
            Program(chain(Node("a", (ASK, Action("fail"))))),
            (SAY, Step("roll_back"), Step("answer", is_broken=True), Step("answer_all")),
            Way(name),
        )
        for name in ("exclusive", "runner")
    },
    "an answer to a question that new input has discarded in exit mode": Case(
        Program(Entrypoint((task(ASK),))),
        (SAY, SAY, Step("answer_closed")),
        Way("exclusive", durability="exit"),
    ),
    "a topic that is written beside a question": Case(
        Program(Graph((Stage((Node("x", writes="topic"),)), ASKING_BESIDE_TOPIC))),
        (SAY, Step("answer_one"), SAY),
        Way("runner", "async", "exit"),
    ),
    "deleting a trimmed first run": Case(Program(ONE_STEP), (Step("roll_back"),), Way(keep_last=1)),
}
#: The worker of each one's last call is lost, at one write after another.
REPEATS = {
    "unset fields": (Program(ONE_STEP, "pydantic"), (SAY, Step("say_object")), "sync"),
    "no output": (Program(ONE_STEP, returns_value=True), (SAY, SAY), "sync"),
    "a shared subgraph's delta channel": (
        Program(chain(Node("a", (call(SHARED),))), channel=DELTA),
        (SAY,),
        "exit",
    ),
    "a retry that resumes a shared subgraph": (
        Program(chain(Node("a", (Action("fail_once"), call(SHARED))))),
        (SAY, SAY),
        "sync",
    ),
    "new input at an earlier checkpoint": (LATE_SHARED, (SAY, Step("fork", 2)), "sync"),
    "a replay of an update": (LATE_SHARED, (SAY, Step("update_earlier", 3), REPLAY), "sync"),
    "a replay inside a shared subgraph": (
        Program(chain(Node("a", graph=chain(REPLAYED, checkpointer=True)))),
        (SAY, Step("replay_subgraph")),
        "sync",
    ),
    "a replay beside a shared subgraph": (
        Program(Graph((Stage((REPLAYED, Node("a", graph=LONG_SHARED), Node("y")), "parallel"),))),
        (SAY, Step("replay_subgraph")),
        "sync",
    ),
}
CASES |= {
    f"{name}, lost at write {write}": Case(
        program, story, Way("exclusive", durability=durability, lost_at=((len(story) - 1, write),))
    )
    for name, (program, story, durability) in REPEATS.items()
    for write in range(1, 8)
}


@pytest.mark.parametrize("name", CASES)
def test_a_rare_case_gives_what_in_memory_saver_gives(site, name):
    assert judge(site, CASES[name]).difference is None


def test_a_lost_worker_may_store_the_checkpoint_after_a_resumed_step_first(site, monkeypatch):
    put_writes, attempts = task_writes.put_writes, []

    def lose_first_result(writer, serializer, config, writes, *task, **options):
        """The lost worker's checkpoint overtakes the result of the node that had asked."""
        if {"__resume__", "log"} <= {channel for channel, _ in writes}:
            attempts.append(writes)
            writes = () if len(attempts) == 1 else writes
        return put_writes(writer, serializer, config, writes, *task, **options)

    monkeypatch.setattr(task_writes, "put_writes", lose_first_result)
    program = Program(chain(Node("a", (ASK,)), Node("b"), Node("c")))
    way = Way("exclusive", durability="sync", lost_at=((1, 3),))
    verdict = judge(site, Case(program, (SAY, ANSWER), way))
    assert (verdict.was_lost, len(attempts)) == (True, 1)
    assert verdict.difference is None


def test_a_replay_finds_nothing_that_a_lost_workers_shared_subgraph_left(site, monkeypatch):
    run_on, attempts = RedisThread.run_on, []

    def run_ahead_once(thread, graph, call, config):
        """The lost worker stores its subgraph, but not the step around it."""
        way = thread.way
        attempts.append(call.number)
        thread.way = replace(way, durability="exit") if attempts == [0, 1] else way
        try:
            return run_on(thread, graph, call, config)
        finally:
            thread.way = way

    monkeypatch.setattr(RedisThread, "run_on", run_ahead_once)
    way = Way("exclusive", durability="async", lost_at=((1, 2),))
    verdict = judge(site, Case(LATE_SHARED, (SAY, SAY, Step("replay", 1)), way))
    assert verdict.was_lost
    assert verdict.difference is None
