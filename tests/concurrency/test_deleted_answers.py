"""After `delete_for_runs`, a thread takes answers as if those runs had never come."""

import io
import uuid

import pytest
from langgraph.func import task
from langgraph.types import Command, interrupt

from redis_saver import ConflictError, exclusive, export_threads, import_threads
from tests.support.graphs import answer, chain, config, say, texts


def checked(question):
    if (given := interrupt(question)) == "wrong":
        raise ValueError(given)
    return f"{question}={given}"


def asking(question):
    return lambda _: answer(checked(question))


SHAPES = {
    "node": lambda _: answer(f"{checked('a')} {checked('b')}"),
    "tasks": lambda _: answer(" ".join(task(checked)(name).result() for name in "ab")),
    "subgraph": chain(None, asking("a"), asking("b")),
}


class Thread:
    def __init__(self, graph, name, durability):
        self.graph, self.name, self.durability, self.ids = graph, name, durability, {}
        self.send("say")

    def send(self, step, run_id=None):
        """Send input, an answer, or `question:answer`. Return all that a client could see."""
        question, _, given = step.rpartition(":")
        resume = {self.ids[question]: given} if question else given
        settings = {**config(self.name), "metadata": {"run_id": run_id or str(uuid.uuid4())}}
        error = None
        try:
            input = say("hi") if step == "say" else Command(resume=resume)
            self.graph.invoke(input, settings, durability=self.durability)
        except (ValueError, ConflictError) as raised:
            error = type(raised)
        state = self.graph.get_state(config(self.name))
        if not run_id:
            self.ids |= {each.value: each.id for each in state.interrupts}
        return error, texts(state), [each.value for each in state.interrupts]


@pytest.mark.parametrize("order", ["together", "oldest first", "newest first"])
@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("before", "deleted", "after"),
    [
        ("1", "say", "a:1 2"),
        ("1", "2", "a:3 4"),
        ("wrong", "1", "2 3"),
        ("wrong", "say", "a:2 3"),
        ("", "1 2", "a:3 4"),
        ("", "wrong 1", "2 3"),
        ("", "1 say", "a:2 3"),
        ("", "wrong wrong", "1 2"),
    ],
)
def test_a_thread_goes_on_as_one_without_the_deleted_runs(
    blocking_saver, shape, before, deleted, after, durability, order
):
    graph = exclusive(chain(blocking_saver, SHAPES[shape], asking("z")))
    thread, twin = Thread(graph, "t", durability), Thread(graph, "twin", durability)
    for step in before.split():
        assert thread.send(step) == twin.send(step)
    runs = {str(uuid.uuid4()): step for step in deleted.split()}
    for run_id, step in runs.items():
        thread.send(step, run_id)
    groups = [runs] if order == "together" else [[run_id] for run_id in runs]
    for group in groups[:: -1 if order == "newest first" else 1]:
        blocking_saver.delete_for_runs(group)
    for step in after.split():
        assert thread.send(step) == twin.send(step)


@pytest.mark.parametrize("between", ["delete", "import"])
def test_deleting_the_runs_around_a_call_without_a_run_id_leaves_its_writes(
    blocking_saver, between
):
    saver = blocking_saver
    graph = chain(saver, lambda state: asking("a")(state) if texts(state)[-1] == "ask" else {})

    def run(input, run_id):
        graph.invoke(input, {**config(), "metadata": {"run_id": run_id}})

    run(say("1"), "first")
    run(say("2"), "before")
    if between == "delete":
        saver.delete_for_runs(["first"])
    graph.invoke(say("ask"), config())
    run(say("3"), "after")
    if between == "import":
        export_threads(saver, file := io.BytesIO(), ["t"])
        saver.delete_thread("t")
        import_threads(saver, io.BytesIO(file.getvalue()))
    saver.delete_for_runs(["before", "after"])
    assert [each.value for each in graph.get_state(config()).interrupts] == ["a"]
