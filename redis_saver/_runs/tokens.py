"""A short way through `serde` for a model's tokens, which take it longer than they take the model.

A token is stored as its message's plain fields, and a head that all tokens of that message share.
Each batch can be read alone. In it, a token leaves out the head if the event before it has that.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import ormsgpack
from langchain_core.messages import AIMessageChunk

from redis_saver._format.messages import PLAIN_DATA_ONLY, construct
from redis_saver._format.serializer import Serializer, Typed
from redis_saver._langgraph import chunks
from redis_saver._runs.marking import Marker
from redis_saver._runs.serializing import deserialize, serialize

Namespace = tuple[str, ...]

_MOST_HEADS = 256
# In the head, so that the reader's `serde` decides whether to build that class.
_BLANK = AIMessageChunk(content="")


def is_token(event: Sequence[Any]) -> bool:
    return len(event) == 4


def without_repeated_heads(events: Iterable[Sequence[Any]]) -> Iterator[Sequence[Any]]:
    head = None
    for event in events:
        earlier, head = head, event[3] if is_token(event) else None
        yield (event[0], event[1], "", b"") if head and head is earlier else event


class TokenPacker:
    def __init__(self, marker: Marker, own_metadata: Collection[str]) -> None:
        self._marker, self._own_metadata = marker, own_metadata
        self._heads: dict[tuple[int, Namespace], tuple[Typed, object]] = {}
        """By the id of the metadata, which is kept so that no other can get that id."""

    def pack(self, data: Any, ns: Namespace) -> tuple[str, bytes, str, bytes] | None:
        """Return the event for a `messages` chunk, or `None` unless that is a plain token."""
        (message, metadata), serializer = data, self._marker.serializer
        if type(message) is not AIMessageChunk or message.model_extra or not serializer.is_standard:
            return None
        try:
            fields = ormsgpack.packb(vars(message), option=PLAIN_DATA_ONLY)
        except TypeError:
            return None
        if not (known := self._heads.get((id(metadata), ns))):
            if len(self._heads) >= _MOST_HEADS:
                self._heads.clear()
            _, shown = chunks.with_plain_settings("messages", data, self._own_metadata)
            head = serialize(self._marker, "A 'messages' event", [list(ns), _BLANK, shown])
            known = self._heads[id(metadata), ns] = head, metadata
        return *serializer.encrypt(("msgpack", fields)), *known[0]


class TokenReader:
    def __init__(self, serializer: Serializer) -> None:
        self._serializer = serializer
        self._heads: dict[bytes, Any] = {}
        self._head: Any = None

    def read(self, event: Sequence[Any]) -> tuple[Any, Namespace]:
        """Return a token's chunk. Its message was valid in the worker, and is not checked again."""
        if event[3]:
            self._head = self._heads.get(event[3]) or self._read_head(event)
        (ns, blank, metadata), message = self._head, self._serializer.load(event)
        if type(blank) is AIMessageChunk:
            # The worker's LangChain may have fewer fields.
            message = construct(AIMessageChunk, vars(blank) | message)
        return (message, dict(metadata)), tuple(ns)

    def _read_head(self, event: Sequence[Any]) -> Any:
        if len(self._heads) >= _MOST_HEADS:
            self._heads.clear()
        head = self._heads[event[3]] = deserialize(self._serializer, event[2:])
        return head
