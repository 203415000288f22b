"""An answer counts or is refused, and one on which its node raised can be corrected."""

import threading
import uuid
from functools import partial

import pytest
from langchain_core.runnables import RunnableLambda
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Command, RetryPolicy, interrupt

from redis_saver import ConflictError, RunCancelledError, ThreadWaitingError, exclusive
from redis_saver._scripts import writing
from tests.support.graphs import (
    DURABILITIES,
    Gate,
    answer,
    ask,
    chain,
    config,
    reply,
    say,
    schema,
    texts,
)
from tests.support.waiting import await_for, wait_for


def checked(question):
    if (given := interrupt(question)).startswith("wrong"):
        raise ValueError(given)
    return given


def in_one_node(saver):
    return chain(saver, lambda _: answer(checked("first?") + checked("second?")))


def around_a_subgraph(saver):
    inner = chain(None, lambda _: answer(checked("second?")))
    return chain(saver, lambda state: answer(checked("first?") + texts(inner.invoke(state))[-1]))


def around_a_task(saver):
    @task
    def second():
        return checked("second?")

    @entrypoint(checkpointer=saver)
    def flow(_):
        return answer(checked("first?") + second().result())

    return flow


@pytest.mark.parametrize("durability", DURABILITIES)
@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("corrects", [False, True])
def test_an_answer_outlasts_a_subgraphs_breakpoint(blocking_saver, corrects, by_id, durability):
    inner = chain(None).builder.compile(interrupt_before=["n0"])

    def node(state):
        given = checked("first?")
        inner.invoke(state)
        return answer(given)

    graph = exclusive(chain(blocking_saver, node))
    invoke = partial(graph.invoke, config=config(), durability=durability)
    (question,) = invoke(say("a"))["__interrupt__"]
    if corrects:
        with pytest.raises(ValueError, match="wrong"):
            invoke(Command(resume={question.id: "wrong"} if by_id else "wrong"))
    assert texts(invoke(Command(resume={question.id: "right"} if by_id else "right"))) == ["a"]
    assert texts(invoke(None)) == ["a", "right"]


@pytest.mark.parametrize("durability", DURABILITIES)
def test_an_answer_outlasts_a_breakpoint_beside_a_failure(blocking_saver, durability):
    inner, has_paused = chain(None).builder.compile(interrupt_before=["n0"]), threading.Event()

    def node(state):
        given = interrupt("first?")
        try:
            inner.invoke(state)
        finally:
            has_paused.set()
        return answer(given)

    def sibling(_):
        given = interrupt("second?")
        assert has_paused.wait(10)
        if given == "wrong":
            raise ValueError(given)
        return answer(given)

    builder = StateGraph(schema()).add_node(node).add_node(sibling)
    builder.add_edge(START, "node").add_edge(START, "sibling")
    graph = exclusive(builder.compile(checkpointer=blocking_saver))
    invoke = partial(graph.invoke, config=config(), durability=durability)
    ids = {question.value: question.id for question in invoke(say("a"))["__interrupt__"]}
    with pytest.raises(ValueError, match="wrong"):
        invoke(Command(resume={ids["first?"]: "1", ids["second?"]: "wrong"}))
    assert texts(invoke(Command(resume={ids["second?"]: "2"}))) == ["a", "1", "2"]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("late", [None, say("b")], ids=["approval", "input"])
async def test_a_breakpoint_behind_an_answered_question_is_not_passed_unseen(
    saver, style, late, nested
):
    gate = Gate()
    nodes = [ask, gate.node, reply] if nested else [gate.node, reply]
    inner = chain(None, *nodes).builder.compile(interrupt_before=[f"n{len(nodes) - 1}"])
    node = inner if nested else RunnableLambda(lambda state: ask(state) and state) | inner
    graph = style(exclusive(chain(saver, node)))
    await graph.invoke(say("slow"), config())
    first = graph.invoke(Command(resume="yes"), config())
    await gate.reached()
    second = graph.invoke(late, config())
    await await_for(lambda: saver.lock_info("t").waiting)
    gate.open()
    await first
    with pytest.raises(ThreadWaitingError if late else ConflictError):
        await second
    assert texts(await graph.invoke(None, config()))[-1].startswith("re:")


@pytest.mark.parametrize("durability", DURABILITIES)
@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("build", [in_one_node, around_a_subgraph, around_a_task])
def test_a_new_answer_replaces_one_that_raised(blocking_saver, build, by_id, durability):
    graph = exclusive(build(blocking_saver), on_waiting="reject")
    result = graph.invoke(say("a"), config(), durability=durability)
    for right in "12":
        question = result["__interrupt__"][0].id

        def give(value, question=question):
            command = Command(resume={question: value} if by_id else value)
            return graph.invoke(command, config(), durability=durability)

        for wrong in ("wrong", "wrong again"):
            with pytest.raises(ValueError, match=f"^{wrong}"):
                give(wrong)
        with pytest.raises(ValueError, match=r"^wrong again"):
            graph.invoke(None, config(), durability=durability)
        result = give(right)
    assert texts(result)[-1] == "12"


def fail_on_boom(state):
    if texts(state)[-1] == "boom":
        raise RuntimeError("boom")
    return ask(state) if texts(state)[-1].startswith("ask") else reply(state)


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("message", ["hello", "boom"])
async def test_an_answer_to_a_discarded_question_is_refused(saver, style, message, by_id):
    graph = style(exclusive(chain(saver, fail_on_boom)))
    (question,) = (await graph.invoke(say("ask"), config()))["__interrupt__"]
    try:
        await graph.invoke(say(message), config())
    except RuntimeError:
        assert message == "boom"
    before = (await style(saver).thread_info("t")).version
    with pytest.raises(ConflictError, match="is not open"):
        await graph.invoke(Command(resume={question.id: "yes"} if by_id else "yes"), config())
    assert (await style(saver).thread_info("t")).version == before


@pytest.mark.parametrize("durability", DURABILITIES)
@pytest.mark.parametrize("nested", [False, True])
def test_a_discarded_question_takes_no_answer_after_a_failure(blocking_saver, nested, durability):
    failures = [ValueError("once")]

    def fail_once(_):
        if failures:
            raise failures.pop()

    nodes = [chain(None, ask, fail_once)] if nested else [ask, fail_once]
    graph = exclusive(chain(blocking_saver, *nodes))
    invoke = partial(graph.invoke, config=config(), durability=durability)
    discarded, asked = (invoke(say(text))["__interrupt__"][0].id for text in "ab")
    with pytest.raises(ValueError, match="once"):
        invoke(Command(resume={asked: "yes"}))
    with pytest.raises(ConflictError, match="not open"):
        invoke(Command(resume={discarded: "no"}))
    assert texts(invoke(Command(resume={asked: "yes"}))) == ["a", "b", "got:yes"]


def test_an_answer_by_id_is_refused_at_another_question_and_forks_at_its_own(blocking_saver):
    graph = exclusive(chain(blocking_saver, fail_on_boom))
    (question,) = graph.invoke(say("ask"), config())["__interrupt__"]
    asked_at = graph.get_state(config()).config
    graph.invoke(say("ask again"), config())
    with pytest.raises(ConflictError, match="is not open"):
        graph.invoke(Command(resume={question.id: "yes"}), config())
    assert texts(graph.invoke(Command(resume={question.id: "yes"}), asked_at)) == ["ask", "got:yes"]


@pytest.mark.parametrize("input", [Command(resume="yes"), None])
async def test_a_renamed_node_is_named_and_nothing_is_stored(saver, style, input):
    old = style(exclusive(chain(saver, ask)))
    builder = StateGraph(schema()).add_node("renamed", ask).add_edge(START, "renamed")
    new = style(exclusive(builder.compile(checkpointer=saver)))
    await old.invoke(say("a"), config())
    before = (await style(saver).thread_info("t")).version
    with pytest.raises(ConflictError, match="'n0'"):
        await new.invoke(input, config())
    assert (await style(saver).thread_info("t")).version == before
    assert texts(await old.invoke(Command(resume="yes"), config())) == ["a", "got:yes"]


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_another_answer_is_refused_once_the_graph_has_acted_on_one(blocking_saver, nested, by_id):
    payments = []

    def pay(state):
        payments.append(texts(state)[-1])
        if len(payments) == 1:
            raise OSError("the bank is down")

    nodes = [chain(None, ask, pay)] if nested else [ask, pay]
    graph = exclusive(chain(blocking_saver, *nodes))
    (question,) = graph.invoke(say("a"), config())["__interrupt__"]
    yes, no = (Command(resume={question.id: each} if by_id else each) for each in ("yes", "no"))
    with pytest.raises(OSError, match="bank"):
        graph.invoke(yes, config())
    with pytest.raises(ConflictError):
        graph.invoke(no, config())
    assert payments == ["got:yes"]
    assert texts(graph.invoke(None if by_id else yes, config())) == ["a", "got:yes"]


@pytest.mark.parametrize("durability", DURABILITIES)
@pytest.mark.parametrize("nested", [False, True])
def test_a_corrected_answer_that_was_acted_on_cannot_be_changed(blocking_saver, nested, durability):
    nodes = lambda _: answer(checked("pay?")), fail_on_boom
    graph = exclusive(chain(blocking_saver, *([chain(None, *nodes)] if nested else nodes)))
    graph.invoke(say("a"), config(), durability=durability)
    for given, error in ("wrong", ValueError), ("boom", RuntimeError), ("no", ConflictError):
        with pytest.raises(error):
            graph.invoke(Command(resume=given), config(), durability=durability)


@pytest.mark.parametrize("is_stopped", [False, True])
def test_an_answer_that_a_resume_acted_on_cannot_be_changed(blocking_saver, is_stopped):
    outages = [OSError("once")]

    def approve(state):
        given = interrupt("pay?")
        if outages and is_stopped:
            wait_for(lambda: blocking_saver.version("t") != asked_at)
            blocking_saver.cancel("t")
        if outages:
            raise outages.pop()
        return answer(given)

    graph = exclusive(chain(blocking_saver, approve, fail_on_boom))
    graph.invoke(say("a"), config())
    asked_at = blocking_saver.version("t")
    boom, no = Command(resume="boom"), Command(resume="no")
    cut_short = OSError, RunCancelledError
    for input, error in (boom, cut_short), (None, RuntimeError), (no, ConflictError):
        with pytest.raises(error):
            graph.invoke(input, config())


@pytest.mark.parametrize("undoing", ["delete_for_runs", "rollback"])
def test_a_used_answer_stays_used_when_later_input_is_undone(blocking_saver, undoing):
    saver, failing, run_id = blocking_saver, {"inner"}, str(uuid.uuid4())

    def outer(state):
        if texts(state)[-1] == "more":
            if undoing == "rollback":
                saver.cancel("t", rollback=True)
            raise RuntimeError("boom")
        return {}

    def inner(_):
        return fail_on_boom(say("boom")) if failing else {}

    graph = exclusive(chain(saver, outer, chain(None, ask, inner, ask)))
    graph.invoke(say("a"), config())
    with pytest.raises(RuntimeError, match="boom"):
        graph.invoke(Command(resume="yes"), config())
    with pytest.raises((RuntimeError, RunCancelledError)):
        graph.invoke(say("more"), {**config(), "metadata": {"run_id": run_id}}, durability="sync")
    if undoing == "delete_for_runs":
        saver.delete_for_runs([run_id])
    failing.clear()
    assert "__interrupt__" in graph.invoke(None, config())


def test_deleting_a_run_takes_back_only_its_own_answer(blocking_saver):
    builder = StateGraph(schema())
    for name in "ab":
        builder.add_node(name, lambda _, name=name: answer(checked(name))).add_edge(START, name)
    graph, run_id = exclusive(builder.compile(blocking_saver)), str(uuid.uuid4())
    ids = {each.value: each.id for each in graph.invoke(say("hi"), config())["__interrupt__"]}
    for name, metadata in ("a", {}), ("b", {"run_id": run_id}):
        with pytest.raises(ValueError, match="wrong"):
            graph.invoke(Command(resume={ids[name]: "wrong"}), {**config(), "metadata": metadata})
    blocking_saver.delete_for_runs([run_id])
    result = graph.invoke(Command(resume={ids["a"]: "1", ids["b"]: "2"}), config())
    assert texts(result) == ["hi", "1", "2"]


def test_an_answer_at_an_earlier_end_is_refused_and_one_at_a_breakpoint_goes_on(blocking_saver):
    graph = exclusive(chain(blocking_saver))
    graph.invoke(say("a"), config())
    ended_at = graph.get_state(config()).config
    graph.invoke(say("b"), config(), interrupt_before=["n0"])
    with pytest.raises(ConflictError, match="is not open"):
        graph.invoke(Command(resume="yes"), ended_at)
    assert texts(graph.invoke(Command(resume="yes"), config()))[-1] == "re:b"


@pytest.mark.parametrize("durability", DURABILITIES)
def test_a_question_that_only_its_subgraph_stored_takes_its_answer_and_no_other(
    blocking_saver, monkeypatch, durability
):
    put_writes = writing.put_writes

    def crash_at_a_question(input, *, only_the_roots):
        def put_or_crash(args, *others):
            if args["asks"] and not (only_the_roots and args["ns"]):
                raise RuntimeError("crash")
            return put_writes(args, *others)

        with monkeypatch.context() as patch:
            patch.setattr(writing, "put_writes", put_or_crash)
            with pytest.raises(RuntimeError, match="crash"):
                invoke(input)

    graph = exclusive(chain(blocking_saver, chain(None, ask)))
    invoke = partial(graph.invoke, config=config(), durability=durability)
    (discarded,) = invoke(say("a"))["__interrupt__"]
    crash_at_a_question(say("b"), only_the_roots=True)
    (outer,) = graph.get_state(config(), subgraphs=True).tasks
    (question,) = outer.state.interrupts
    with pytest.raises(ConflictError, match="not open"):
        invoke(Command(resume={discarded.id: "no"}))
    crash_at_a_question(Command(update=say("c")), only_the_roots=False)
    assert texts(invoke(Command(resume={question.id: "yes"})))[-1] == "got:yes"


def test_all_questions_that_only_a_retry_reached_are_closed(blocking_saver):
    failures = [ConnectionError("once")]

    @task
    def question():
        return interrupt("Send?")

    @entrypoint(checkpointer=blocking_saver, retry_policy=RetryPolicy(0, jitter=False))
    def flow(_):
        # The retry numbers its tasks on from these.
        for _ in range(70):
            task(lambda: None)().result()
        if failures:
            raise failures.pop()
        return [each.result() for each in [question() for _ in range(70)]]

    graph = exclusive(flow)
    graph.invoke("a", config())
    writes = blocking_saver.get_tuple(config()).pending_writes
    asked = {
        each.id for _, channel, value in writes if channel == "__interrupt__" for each in value
    }
    assert len(asked) == 70
    graph.invoke(None, config())
    with pytest.raises(ConflictError, match="not open"):
        graph.invoke(Command(resume=dict.fromkeys(asked, "lost")), config())


@pytest.mark.parametrize("durability", DURABILITIES)
def test_a_fork_answers_anew_a_node_that_handed_over_to_its_parent(blocking_saver, durability):
    def hand_over(state):
        return Command(graph=Command.PARENT, update=ask(state), goto="n1")

    graph = exclusive(chain(blocking_saver, chain(None, hand_over), reply))
    invoke = partial(graph.invoke, durability=durability)
    invoke(say("a"), config())
    at_question = graph.get_state(config()).config
    assert texts(invoke(Command(resume="yes"), config()))[-1] == "re:got:yes"
    assert texts(invoke(Command(resume="no"), at_question))[-1] == "re:got:no"


@pytest.mark.parametrize("durability", DURABILITIES)
@pytest.mark.parametrize("as_node", ["n0", "n1"])
@pytest.mark.parametrize("by_id", [False, True])
def test_no_answer_vanishes_after_an_update_of_a_step_that_failed_on_one(
    blocking_saver, by_id, as_node, durability
):
    nodes = lambda _: {}, lambda _: answer(checked("sure?")), ask
    graph = exclusive(chain(blocking_saver, *nodes))
    invoke = partial(graph.invoke, config=config(), durability=durability)
    (question,) = invoke(say("a"))["__interrupt__"]
    with pytest.raises(ValueError, match="wrong"):
        invoke(Command(resume={question.id: "wrong"} if by_id else "wrong"))
    graph.update_state(config(), say("edit"), as_node=as_node)
    for lost in ("wrong", "other", {question.id: "other"}):
        with pytest.raises(ConflictError, match="not open"):
            invoke(Command(resume=lost))
    (again,) = invoke(None)["__interrupt__"]
    # A client may send all its answers each time.
    result = invoke(Command(resume={question.id: "wrong", again.id: "right"}))
    assert texts(result) == ["a", "edit", "right" if as_node == "n0" else "got:right"]


def test_a_subgraphs_update_closes_a_question_that_had_a_wrong_answer(blocking_saver):
    inner = chain(None, lambda _: {}, lambda _: answer(checked("sure?")))
    graph = exclusive(chain(blocking_saver, inner))
    (question,) = graph.invoke(say("a"), config())["__interrupt__"]
    with pytest.raises(ValueError, match="wrong"):
        graph.invoke(Command(resume="wrong"), config())
    (outer,) = graph.get_state(config(), subgraphs=True).tasks
    graph.update_state(outer.state.config, say("edit"), as_node="n0")
    for lost in ("wrong", {question.id: "lost", uuid.uuid4().hex: "stray"}):
        with pytest.raises(ConflictError, match="not open"):
            graph.invoke(Command(resume=lost), config())


def test_an_update_leaves_an_answer_to_be_corrected_in_a_subgraph_that_it_resumes(blocking_saver):
    inner = chain(True, lambda _: answer(checked("sure?")))
    graph = exclusive(chain(blocking_saver, lambda _: {}, inner))
    graph.invoke(say("a"), config())
    with pytest.raises(ValueError, match="wrong"):
        graph.invoke(Command(resume="wrong"), config())
    graph.update_state(config(), {"note": "edit"}, as_node="n0")
    assert texts(graph.invoke(Command(resume="right"), config())) == ["a", "right"]


def test_a_repeat_answers_no_question_that_an_update_has_skipped_to(blocking_saver):
    def crash(state):
        interrupt("sure?")
        raise KeyboardInterrupt

    graph = exclusive(chain(blocking_saver, crash, ask))
    graph.invoke(say("a"), config())
    approve = partial(graph.invoke, Command(resume="yes"), config(idempotency_key="click"))
    with pytest.raises(KeyboardInterrupt):
        approve()
    graph.update_state(config(), say("edit"), as_node="n0")
    with pytest.raises(ConflictError, match="moved on"):
        approve()
    assert graph.get_state(config()).next == ("n1",)
