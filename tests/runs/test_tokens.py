"""A model's tokens reach a follower as they would reach a direct reader."""

import asyncio
import os
from datetime import date

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph

from redis_saver import KeyRing, RunFailedError, Runner
from redis_saver._format import packing
from tests.runs.helpers import ids
from tests.support.graphs import chain, config, say, schema

CALL = {"name": "search", "id": "1", "index": 0}
TOKENS = [
    {"content": "private words"},
    {"content": [{"type": "text", "text": "blocks", "index": 0}]},
    {"content": "", "tool_call_chunks": [{**CALL, "args": '{"query": "pa'}]},
    {"content": "", "additional_kwargs": {"pair": (1, 2), "day": date(2020, 1, 1)}},
    {"content": "", "response_metadata": {"\0tuple": [1]}},
    {"content": "\ud83d"},
    {"content": "", "undeclared": 1},
    {"content": "", "usage_metadata": {"input_tokens": 1, "output_tokens": 2, "total_tokens": 3}},
]


class Model(BaseChatModel):
    tokens: list

    @property
    def _llm_type(self):
        return "test"

    def _generate(self, *args, **kwargs):
        raise NotImplementedError

    async def _astream(self, *args, **kwargs):
        for fields in self.tokens:
            await asyncio.sleep(0)
            yield ChatGenerationChunk(message=AIMessageChunk(**fields, id="said"))


def two_speakers(saver, tokens=TOKENS):
    async def speak(state):
        await Model(tokens=tokens).ainvoke("hi")

    builder = StateGraph(schema()).add_node("a", speak).add_node("b", speak)
    return builder.add_edge(START, "a").add_edge(START, "b").compile(saver)


def by_node(chunks):
    # The last chunk of each model has a random id.
    return [
        [
            (type(m), {**dict(m), "id": m.id == "said"})
            for m, about in chunks
            if node in about.values()
        ]
        for node in "ab"
    ]


class Reversing:
    """A serde of the user's own, which must see all that is stored."""

    def dumps_typed(self, value):
        tag, data = JsonPlusSerializer().dumps_typed(value)
        return tag, data[::-1]

    def loads_typed(self, stored):
        return JsonPlusSerializer().loads_typed((stored[0], stored[1][::-1]))


@pytest.mark.parametrize("kind", ["default", "encrypting", "own"])
async def test_tokens_of_parallel_models_arrive_as_they_were(make_saver, client, kind):
    serdes = {"encrypting": EncryptedSerializer(KeyRing(os.urandom(32))), "own": Reversing()}
    saver = make_saver(serde=serdes.get(kind))
    async with Runner({"chat": two_speakers(saver)}) as runner:
        run = await runner.astart("chat", say("hi"), config(), stream_mode="messages")
        events = [event async for event in runner.afollow(*ids(run))]
        later = [event async for event in runner.afollow(*ids(run), after=events[2].id)]
    direct = two_speakers(InMemorySaver()).astream(say("hi"), config(), stream_mode="messages")
    expected = by_node([chunk async for chunk in direct])
    assert by_node([event.data for event in events[:-1]]) == expected
    assert min(map(len, expected)) >= len(TOKENS)
    assert later == events[3:]
    batches = client.hvals(saver._session.thread("t").run_keys.events)
    stored = repr([packing.unpack(batch) for batch in batches if batch])
    assert ("private words" in stored, "langgraph_node" in stored) == (kind == "default",) * 2


async def test_a_token_that_is_too_large_fails_its_run(make_saver):
    graph = two_speakers(make_saver(max_value_size=5000), [{"content": "x" * 9000}])
    async with Runner({"chat": graph}) as runner:
        run = await runner.astart("chat", say("hi"), config(), stream_mode="messages")
        with pytest.raises(RunFailedError, match="a 'messages' event takes"):
            await runner.ajoin(*ids(run), timeout=10)


async def test_a_batch_holds_a_head_once_and_a_reader_can_join_behind_it(saver, client):
    async def speak(state):
        await Model(tokens=[{"content": f"{n} "} for n in range(30)]).ainvoke("hi")

    async with Runner({"chat": chain(saver, speak)}) as runner:
        run = await runner.astart("chat", say("hi"), config(), stream_mode="messages")
        events = [event async for event in runner.afollow(*ids(run))]
        for seen, event in enumerate(events, 1):
            assert [e async for e in runner.afollow(*ids(run), after=event.id)] == events[seen:]
    assert [event.data[1]["langgraph_node"] for event in events[:30]] == ["n0"] * 30
    batches = filter(None, client.hvals(saver._session.thread("t").run_keys.events))
    assert max(repr(packing.unpack(batch)).count("langgraph_node") for batch in batches) == 1
