"""Turns a channel's value into what a record holds, and back."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage
from langgraph.types import Send

from redis_saver._format import objects
from redis_saver._format.cache import ThreadCache
from redis_saver._format.lists import Lists, NotSplittableError, holds_messages
from redis_saver._format.packing import DamageError
from redis_saver._format.parts import SMALLEST_VALUE, Parts
from redis_saver._format.pieces import Piece, leaves_of
from redis_saver._format.serializer import Serializer, Typed, fingerprint_of
from redis_saver._langgraph.private import DeltaSnapshot, TranscriptRef
from redis_saver._langgraph.steps import INPUT_CHANNELS

_INLINE_BYTES = 48
# A `Send` lasts for one step, so a small one, such as a tool call, gains nothing from a piece.
_INLINE_SEND_BYTES = 1000
# Deep enough for the conversation in `[Send("tools", {"state": {"messages": [...]}})]`.
_SEARCH_DEPTH = 4
_SEARCH_WIDTH = 64
_FEW_MESSAGES = 4
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


class Kind(enum.IntEnum):
    """Says how a value is stored. The numbers are part of the format."""

    INLINE = 0
    """data: the serializer's tag and bytes."""
    WHOLE = 1
    """pieces: a leaf with the value."""
    LIST = 2
    """pieces: the root of the list."""
    ITEM = 3
    """pieces: a leaf with a list of this one message."""
    NESTED = 4
    """data: paths, and the kind and data of the rest. pieces: a list for each path, the rest's."""
    SNAPSHOT = 5
    """data: the kind and data of a delta channel's value. pieces: the value's."""
    TRANSCRIPT = 6
    """data: a transcript's id and head."""
    PARTS = 7
    """data: the serializer's tag. pieces: the root of the value's bytes."""
    OBJECT = 8
    """As `NESTED`, with an extension code and offsets into the bytes of the rest for paths."""


WRAPPING = Kind.NESTED, Kind.SNAPSHOT, Kind.OBJECT
"""The kinds whose data ends with the kind and data of another value."""


class Value(NamedTuple):
    kind: int
    data: Any
    pieces: Sequence[Piece] = ()

    @property
    def size(self) -> int:
        if self.kind == Kind.INLINE:
            return len(self.data[1])
        return sum([piece.size for piece in self.pieces])

    @property
    def is_in_parts(self) -> bool:
        kind, data = self.kind, self.data
        while kind in WRAPPING:
            kind, data = data[-2:]
        return kind == Kind.PARTS

    @property
    def is_shared(self) -> bool:
        """Its successor can reuse some of it, once it has been loaded."""
        return self.kind in (Kind.LIST, Kind.OBJECT) or self.is_in_parts

    def to_record(self) -> list[Any]:
        return [self.kind, self.data, *[piece.id for piece in self.pieces]]

    @classmethod
    def from_record(cls, record: list[Any], piece: Callable[[str], Piece]) -> "Value":
        return cls(record[0], record[1], [piece(piece_id) for piece_id in record[2:]])


class Values:
    """Stores and loads values, each in the way that shares most."""

    def __init__(self, serializer: Serializer, cached: ThreadCache) -> None:
        self.serializer, self._cached = serializer, cached
        self.lists = Lists(serializer, cached)
        self.parts = Parts(serializer, cached, self.lists)

    def store_channel(self, channel: str, value: Any, previous: Value | None) -> Value:
        """Stores a checkpoint's value, and remembers it for the next checkpoint."""
        stored = self.store(value, previous, note=True)
        if channel in INPUT_CHANNELS and stored.is_in_parts:
            self.parts.note_input(stored.pieces[-1])
        return stored

    def spares(self, ns: str) -> Sequence[str]:
        """Lists the pieces that a checkpoint should name for the next turn to share."""
        return () if ns else list(self._cached.spares)

    def store(self, value: Any, previous: Value | None = None, *, note: bool = False) -> Value:
        """Breaks a value into pieces, reusing those of `previous`, its value in the parent."""
        if type(value) in _SCALARS or not self.serializer.is_standard:
            return self._whole(value)
        if type(value) is list:
            value = value[:]  # A node may be changing it in another thread.
        earlier = previous.pieces[0] if previous and previous.kind == Kind.LIST else None
        try:
            if self._rewrites_a_message(value):
                return self._in_parts(self.serializer.to_plain(value))
            if holds_messages(value):
                root = self.lists.store_messages(value, earlier, note=note)
                return Value(Kind.LIST, None, [root])
            if isinstance(value, BaseMessage):
                root = self.lists.store_messages([value], None, note=False)
                return Value(Kind.ITEM, None, [root])
            if type(value) is DeltaSnapshot:
                inner = self.store(value.value, note=note)
                return Value(Kind.SNAPSHOT, [inner.kind, inner.data], inner.pieces)
            shared = self._nested(value, note) or self._object(value, note)
            return shared or self._whole(value, earlier, split=True)
        except NotSplittableError:
            return self._whole(value)

    def load(self, value: Value, *, note: bool = False) -> Any:
        kind, data, pieces = value
        if kind == Kind.INLINE:
            return self.serializer.load(data)
        if kind == Kind.LIST:
            return self.lists.load(pieces[0], note=note)
        if kind == Kind.ITEM:
            return self.lists.load(pieces[0], note=False)[0]
        if kind == Kind.WHOLE:
            return self.lists.load_leaf(pieces[0], [])
        if kind == Kind.PARTS:
            # Not `from_plain`: a serializer that hides its cipher has its ciphertext cut.
            return self.serializer.load((data, self.parts.load(pieces[0])))
        if kind == Kind.SNAPSHOT:
            return DeltaSnapshot(self.load(Value(data[0], data[1], pieces), note=note))
        if kind == Kind.TRANSCRIPT:
            return TranscriptRef(*data)
        if kind not in (Kind.NESTED, Kind.OBJECT):
            raise DamageError("a value is of a kind that only a newer release can read")
        places, rest_kind, rest_data = data[-3:]
        rest = self.load(Value(rest_kind, rest_data, pieces[len(places) :]))
        lists = [self.lists.load(root, note=note) for root in pieces[: len(places)]]
        if kind == Kind.OBJECT:
            return self.serializer.load(objects.put_back(data[0], places, lists, rest))
        for path, items in zip(places, lists, strict=True):
            _put_back(rest, path, items)
        return rest

    def _whole(self, value: Any, earlier: Piece | None = None, *, split: bool = False) -> Value:
        tag, data = plain = self.serializer.to_plain(value)
        if len(data) <= (_INLINE_SEND_BYTES if _holds_sends(value) else _INLINE_BYTES):
            return Value(Kind.INLINE, self.serializer.encrypt(plain))
        if split and type(value) is list and tag == "msgpack":
            return self._list(value, plain, earlier)
        fingerprint = fingerprint_of(plain)
        is_new = len(data) >= SMALLEST_VALUE and fingerprint not in self._cached.by_fingerprint
        if is_new and (self._cached.in_parts() or self.parts.resembled(data)):
            return self._in_parts(plain)
        return Value(Kind.WHOLE, None, [self.lists.leaf(plain, fingerprint)])

    def _list(self, items: list[Any], plain: Typed, earlier: Piece | None) -> Value:
        """Stores a list by its items, unless that would send much of an earlier value again."""
        data = plain[1]
        base = self.lists.known_start(data, earlier)
        has_grown = base and 2 * base.size > len(data)
        may_cut = len(data) >= SMALLEST_VALUE and not has_grown
        like = self.parts.resembled(data) if may_cut else None
        if like and (like.is_in_parts or type(items[0]) is Send):
            return self._in_parts(plain, items)
        root = self.lists.store_others(items, data, base)
        if like:
            new = sum([leaf.size for leaf in leaves_of(root) if not leaf.stored])
            if new - max(0, len(data) - like.size) > max(SMALLEST_VALUE, len(data) // 32):
                return self._in_parts(plain, items)
        if root is not base:
            # Only now, or the next call would take a list that was passed over for a stored one.
            self._cached.other_lists.appendleft(root)
        return Value(Kind.LIST, None, [root])

    def _rewrites_a_message(self, value: Any) -> bool:
        """Tells whether a value is mostly one long message that extends an earlier one."""
        items = value if type(value) is list and len(value) <= _FEW_MESSAGES else [value]
        for item in items:
            text = item.content if isinstance(item, BaseMessage) else None
            is_long = type(text) is str and len(text) > 4 * SMALLEST_VALUE
            if is_long and not self.lists.knows(item):
                return self.parts.resembled(str(text).encode(errors="replace")) is not None
        return False

    def _in_parts(self, plain: Typed, items: Sequence[Any] = ()) -> Value:
        tag, data = plain
        stretches = [data]
        if items and type(items[0]) is Send and len(data) >= SMALLEST_VALUE * len(items):
            # Each is also a task's write.
            each = [self.serializer.to_plain(item)[1] for item in items]
            if data.endswith(joined := b"".join(each)):
                stretches = [data[: -len(joined)], *each]
        return Value(Kind.PARTS, tag, [self.parts.store(stretches)])

    def _nested(self, value: Any, note: bool) -> Value | None:
        """Shares the lists of messages in graph input and `Send`s, which can be the whole chat."""
        found: list[tuple[list[int], list[Any]]] = []
        rest = _take_out(value, [], found)
        if not found:
            return None
        roots = [self.lists.store_messages(items, None, note=note) for _, items in found]
        stored = self._whole(rest)
        paths = [path for path, _ in found]
        return Value(Kind.NESTED, [paths, stored.kind, stored.data], [*roots, *stored.pieces])

    def _object(self, value: Any, note: bool) -> Value | None:
        """Shares the lists of messages in a model or a dataclass."""
        found = objects.conversations_in(value)
        if not found or any(map(self._rewrites_a_message, found.values())):
            return None
        roots = [self.lists.store_messages(items, None, note=note) for items in found.values()]
        # Only what a reader will get from those pieces may be left out of the object.
        lists = [self.lists.load(root, note=False) for root in roots]
        cut = objects.cut_out(self.serializer.to_plain(value), zip(found, lists, strict=True))
        if not cut:
            return None
        code, offsets, rest = cut
        stored = self._whole(rest)
        data = [code, offsets, stored.kind, stored.data]
        return Value(Kind.OBJECT, data, [*roots, *stored.pieces])


def _holds_sends(value: Any) -> bool:
    return type(value[0] if type(value) is list and value else value) is Send


def _take_out(value: Any, path: list[int], found: list[tuple[list[int], list[Any]]]) -> Any:
    """Copies `value` with `None` for each list of messages, and adds those lists to `found`.

    A path holds positions, not keys.
    """
    kind = type(value)
    if holds_messages(value) and (items := value[:]):
        found.append((path, items))
        return None
    if len(path) == _SEARCH_DEPTH:
        return value
    if kind is dict and len(value) <= _SEARCH_WIDTH:
        entries = list(value.items())
        if all(type(key) is str for key, _ in entries):
            return {
                key: _take_out(item, [*path, n], found) for n, (key, item) in enumerate(entries)
            }
    if kind is list and _holds_sends(value):
        return [_take_out(item, [*path, n], found) for n, item in enumerate(value)]
    if kind is Send and type(value.arg) is dict and getattr(value, "timeout", None) is None:
        return Send(value.node, _take_out(value.arg, [*path, 0], found))
    return value


def _put_back(container: Any, path: list[int], items: list[Any]) -> None:
    for depth, position in enumerate(path, 1):
        if type(container) is Send:
            container = container.arg
            continue
        key = list(container)[position] if type(container) is dict else position
        if depth == len(path):
            container[key] = items
        container = container[key]
