"""The same random graph operations through our saver and InMemorySaver must look the same."""

import asyncio
import os
import uuid
from importlib.metadata import version

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, interrupt

from redis_saver import RedisSaver, RedisSaverError, exclusive
from tests.support.audit import audit
from tests.support.graphs import CHANNEL_KINDS, DURABILITIES, chain, config, schema, texts

# langgraph 1.2 replays an abandoned branch's delta writes, in the order of random task ids,
# so two runs differ even on one saver.
KINDS = [kind for kind in CHANNEL_KINDS if kind != "delta" or version("langgraph")[:4] != "1.2."]
ACTIONS = ["reply", "ask", "sub", "shared", "sub_ask", "edit", "drop", "clear", "many", "fail"]


def message(state, text):
    unique = f"{text}-{state['note'][1]}-{len(state['messages'])}"
    return AIMessage(f"{unique} " * 8, id=unique)


def act(state):
    action, messages = state["note"][0], state["messages"]
    if action == "fail":
        raise ZeroDivisionError
    if action == "edit":
        middle = messages[len(messages) // 2]
        return {"messages": [middle.model_copy(update={"content": f"{middle.content}!"})]}
    if action == "drop":
        return {"messages": [RemoveMessage(id=messages[0].id), message(state, "dropped")]}
    if action == "clear":
        return {"messages": [RemoveMessage(id=REMOVE_ALL_MESSAGES), message(state, "summary")]}
    if action == "many":
        return {"messages": [message(state, f"many{n}") for n in range(20)]}
    if action in ("ask", "sub_ask"):
        return {"messages": [message(state, f"{interrupt('first?')}{interrupt('second?')}")]}
    return {"messages": [message(state, "reply")]}


def build(checkpointer, kind):
    def before(state):
        return {"messages": [message(state, "inner")]}

    builder = StateGraph(schema(kind, snapshot_frequency=4))
    builder.add_node("act", act)
    builder.add_node("sub", chain(None, before, act))
    builder.add_node("shared", chain(True, before, kind=kind))
    routes = {"sub": "sub", "sub_ask": "sub", "shared": "shared"}
    builder.add_conditional_edges(START, lambda state: routes.get(state["note"][0], "act"))
    builder.add_edge("act", END)
    return builder.compile(checkpointer=checkpointer)


def view(snapshot):
    """All that does not depend on random ids or the clock."""
    return (
        texts(snapshot),
        snapshot.values.get("note"),
        snapshot.next,
        [question.value for question in snapshot.interrupts],
        {key: (snapshot.metadata or {}).get(key) for key in ("source", "step")},
    )


class TwoSavers(RuleBasedStateMachine):
    def __init__(self, server):
        super().__init__()
        self.client, self.url, self.prefix = server.client(), server.url, uuid.uuid4().hex
        self.savers, self.turn, self.thread = [], 0, "t"
        self.loop = asyncio.new_event_loop()
        self.is_pruned = False

    @initialize(
        kind=st.sampled_from(KINDS),
        keep_last=st.sampled_from([None, None, 1, 4]),
        locked=st.booleans(),
    )
    def start(self, kind, keep_last, locked):
        self.savers = [
            RedisSaver(self.url, prefix=self.prefix, keep_last=keep_last, cache_size=size)
            for size in (1 << 24, 1 << 24, 0)
        ]
        self.graphs = [build(saver, kind) for saver in self.savers]
        if locked:
            self.graphs = [exclusive(graph) for graph in self.graphs]
        self.model = build(InMemorySaver(), kind)
        self.is_pruned = keep_last is not None
        # Our checkpoints by id, each with the model's twin.
        self.twins, self.model_seen = {}, set()

    def teardown(self):
        for saver in self.savers:
            self.loop.run_until_complete(saver.aclose())
        self.loop.close()
        self.client.close()

    def both(self, method, worker, is_async, place, arguments, **options):
        outcomes = []
        ours = config(self.thread, **({"checkpoint_id": place} if place else {}))
        theirs = self.twins[place] if place else config()
        for graph, where in ((self.graphs[worker], ours), (self.model, theirs)):
            call = getattr(graph, f"a{method}" if is_async else method)
            args = (arguments(), where) if method == "invoke" else (where, arguments())
            try:
                result = call(*args, **options)
                result = self.loop.run_until_complete(result) if is_async else result
                outcomes.append(texts(result or {}) if method == "invoke" else None)
            except Exception as error:
                outcomes.append(error)
        if isinstance(outcomes[0], RedisSaverError):
            # The one refusal that is meant: a subgraph's earlier state has been pruned.
            assert self.is_pruned and place and "pruned" in str(outcomes[0]), outcomes[0]
            self.start_afresh()
            return
        assert [type(o) if isinstance(o, Exception) else o for o in outcomes[:1]] == [
            type(o) if isinstance(o, Exception) else o for o in outcomes[1:]
        ], outcomes
        self.pair_new_checkpoints()

    def start_afresh(self):
        self.savers[0].delete_thread(self.thread)
        self.model.checkpointer.delete_thread("t")
        self.twins.clear()

    def pair_new_checkpoints(self):
        ours = [t.config for t in self.savers[2].list(config(self.thread, checkpoint_ns=""))]
        theirs = [t.config for t in self.model.checkpointer.list(config(checkpoint_ns=""))]
        assert self.is_pruned or len(ours) == len(theirs)
        known = self.twins
        ids = [place["configurable"]["checkpoint_id"] for place in ours]
        self.twins = {id: known.get(id, twin) for id, twin in zip(ids, theirs, strict=False)}

    def place(self, pick):
        return None if pick is None or not self.twins else list(self.twins)[pick % len(self.twins)]

    workers, picks = st.integers(0, 2), st.one_of(st.none(), st.none(), st.integers(0, 30))

    @rule(
        action=st.sampled_from(ACTIONS),
        durability=st.sampled_from(DURABILITIES),
        worker=workers,
        is_async=st.booleans(),
        pick=picks,
    )
    def invoke(self, action, durability, worker, is_async, pick):
        self.turn += 1

        def input():
            said = HumanMessage(f"turn {self.turn}", id=f"h{self.turn}")
            return {"messages": [said], "note": [action, self.turn]}

        self.both("invoke", worker, is_async, self.place(pick), input, durability=durability)

    @precondition(lambda self: self.twins)
    @rule(durability=st.sampled_from(DURABILITIES), worker=workers, is_async=st.booleans())
    def resume(self, durability, worker, is_async):
        self.turn += 1
        answer = f"yes{self.turn}"
        self.both(
            "invoke", worker, is_async, None, lambda: Command(resume=answer), durability=durability
        )

    @precondition(lambda self: self.twins)
    @rule(durability=st.sampled_from(DURABILITIES), worker=workers, pick=picks)
    def replay(self, durability, worker, pick):
        self.both("invoke", worker, False, self.place(pick), lambda: None, durability=durability)

    @precondition(lambda self: self.twins)
    @rule(worker=workers, is_async=st.booleans(), pick=picks)
    def update(self, worker, is_async, pick):
        self.turn += 1

        def values():
            return {"messages": [HumanMessage("by hand", id=f"u{self.turn}")]}

        self.both("update_state", worker, is_async, self.place(pick), values, as_node="act")

    @precondition(lambda self: self.twins)
    @rule(worker=workers, pick=picks)
    def copy_checkpoint(self, worker, pick):
        self.both("update_state", worker, False, self.place(pick), lambda: None, as_node="__copy__")

    @precondition(lambda self: self.twins)
    @rule(worker=workers, keep_last=st.sampled_from([None, 1, 3]))
    def prune(self, worker, keep_last):
        self.savers[worker].prune([self.thread], keep_last=keep_last)
        self.is_pruned = True
        self.pair_new_checkpoints()

    @precondition(lambda self: self.twins)
    @rule(worker=workers)
    def move_to_a_copy(self, worker):
        original, self.thread = self.thread, uuid.uuid4().hex
        self.savers[worker].copy_thread(original, self.thread)
        self.savers[worker].delete_thread(original)

    @invariant()
    def every_kept_checkpoint_is_exact(self):
        graph = self.graphs[self.turn % 3]
        assert view(graph.get_state(config(self.thread))) == view(self.model.get_state(config()))
        for snapshot in graph.get_state_history(config(self.thread)):
            twin = self.twins[snapshot.config["configurable"]["checkpoint_id"]]
            assert view(snapshot) == view(self.model.get_state(twin))
        if not self.is_pruned:
            ours = list(self.savers[0].list(config(self.thread)))
            assert len(ours) == len(list(self.model.checkpointer.list(config())))

    @invariant()
    def nothing_unreachable_is_stored(self):
        assert audit(self.client, self.savers[0], self.thread)["g"] == 0


@pytest.mark.timeout(0 if "STATE_MACHINE_EXAMPLES" in os.environ else 120)
def test_our_saver_behaves_like_in_memory_saver(server):
    run_state_machine_as_test(
        lambda: TwoSavers(server),
        settings=settings(
            max_examples=int(os.environ.get("STATE_MACHINE_EXAMPLES", 40)),
            stateful_step_count=14,
            derandomize=True,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
