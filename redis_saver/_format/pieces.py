"""Builds and checks pieces, the immutable, reference-counted parts that values are made of.

A list that grew is its predecessor plus the new leaves. Readers must accept any shape of tree.
Only the writer compares content, so no digest of state reaches Redis.

An id is random and never names other content, so a piece that is known is never out of date: a
read names what the process has, and Redis sends the rest.
"""

import zlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from redis_saver._format import packing
from redis_saver._format.keys import quick_id
from redis_saver._format.packing import DamageError

LEAF, LIST, LINK = "v", "l", "k"
_MOST_UPPER_PIECES, _WORTH_NAMING = 256, 16 * 1024
_WIDEST_LINK, _LONGEST_CHAIN = 17, 48


class Content(NamedTuple):
    """Sums up a list's serialised items, to recognise a longer list that starts with them."""

    length: int
    size: int
    digest: bytes


class Part(NamedTuple):
    """Identifies a leaf that holds some of a value's bytes, by those bytes."""

    data: bytes


@dataclass(slots=True, eq=False, repr=False)
class Piece:
    """Holds one stored field: a leaf with data, or a parent that names its children."""

    id: str
    payload: bytes
    children: Sequence["Piece"]
    size: int
    """Serialised bytes of all that is under it."""
    stored: bool
    """Redis had it when we last heard. Pruning may have freed it since."""
    fingerprint: Hashable = None
    """Identifies the content within this process. It is never stored."""
    can_rebuild: bool = False
    """`fingerprint` was taken from a message that the serializer built, and can rebuild it."""
    is_in_parts: bool = False
    """The piece is the root of a value's bytes. Each leaf's fingerprint is its `Part`."""
    content: Content | None = None
    """For the root of a list that is not one of messages."""


def _checksum(piece_id: str, content: bytes | memoryview) -> bytes:
    return b"%08x" % zlib.crc32(content, zlib.crc32(piece_id.encode()))


def is_intact(name: bytes, value: bytes) -> bool:
    """Checks a raw field of a thread, for code that moves it without reading it."""
    if name == b"format" or name.startswith(b"+"):
        return value.isdigit()
    if not (field := name.decode(errors="replace")).startswith((LEAF, LIST, LINK)):
        return True  # Lua has checked its own records.
    return value[-8:] == _checksum(field, memoryview(value)[:-8])


def new_leaf(tag: str, data: bytes, *, compress: bool, piece_id: str = "") -> Piece:
    piece_id = piece_id or LEAF + quick_id()
    content = packing.pack([tag, data], compress=compress)
    return Piece(piece_id, content + _checksum(piece_id, content), (), len(data), stored=False)


def new_parent(kind: str, children: Sequence[Piece]) -> Piece:
    piece_id = kind + quick_id()
    content = " ".join([child.id for child in children]).encode() + b"."
    size = sum([child.size for child in children])
    return Piece(piece_id, content + _checksum(piece_id, content), children, size, stored=False)


def reference(field: str) -> Piece:
    """Makes a piece that stands for a stored field that cannot be resent, such as a checkpoint."""
    return Piece(field, b"", (), 0, stored=True)


def open_leaf(leaf: Piece) -> tuple[str, bytes]:
    tag, data = packing.unpack(memoryview(leaf.payload)[:-8])
    return tag, data


def assemble(root_id: str, payloads: Mapping[str, bytes], known: dict[str, Piece]) -> Piece:
    """Builds a piece from a reply, checking each payload, and adds what it built to `known`."""
    stack = [root_id]
    opened: dict[str, list[str]] = {}
    while stack:
        piece_id = stack.pop()
        if piece_id in known:
            continue
        payload = payloads.get(piece_id)
        if payload is None:
            raise DamageError("a value is missing")
        if (child_ids := opened.get(piece_id)) is not None:
            children = [known[child] for child in child_ids if child in known]
            if len(children) != len(child_ids):
                raise DamageError("a list contains itself")
            size = sum([child.size for child in children])
            known[piece_id] = Piece(piece_id, payload, children, size, stored=True)
        elif payload[-8:] != _checksum(piece_id, content := payload[:-8]):
            raise DamageError("a value fails its checksum")
        elif piece_id[0] == LEAF:
            size = packing.unpacked_size(content)
            known[piece_id] = Piece(piece_id, payload, (), size, True)
        else:
            opened[piece_id] = child_ids = content[:-1].decode(errors="replace").split()
            stack += piece_id, *child_ids
    return known[root_id]


def leaves_of(root: Piece) -> list[Piece]:
    leaves, stack = [], [root]
    while stack:
        piece = stack.pop()
        if piece.children:
            stack += piece.children[::-1]
        else:
            leaves.append(piece)
    return leaves


def open_end(root: Piece) -> list[Piece]:
    """Unrolls the chain of short parents at the top of a tree: its base, then what it gained."""
    gained: list[Piece] = []
    while 0 < len(root.children) <= _WIDEST_LINK and len(gained) < _LONGEST_CHAIN:
        gained += root.children[:0:-1]
        root = root.children[0]
    return [root, *reversed(gained)]


def likely_to_stay(roots: Iterable[Piece]) -> dict[str, Piece]:
    """Picks the few pieces that the successors of some values are likely to be built on."""
    picked = {root.id: root for root in roots}
    for root in list(picked.values()):
        if root.is_in_parts:
            picked.update(upper_pieces([root]))
        elif root.size > _WORTH_NAMING:
            picked.update({piece.id: piece for piece in open_end(root)})
    return picked


def upper_pieces(roots: Iterable[Piece]) -> dict[str, Piece]:
    """Picks the top of some trees, by which a read can say briefly what it need not be sent."""
    pieces = list(roots)
    for piece in pieces:
        if len(pieces) >= _MOST_UPPER_PIECES:
            break
        pieces += piece.children
    return {piece.id: piece for piece in pieces}


def walk(roots: Iterable[Piece], *, unstored_only: bool = False) -> Iterator[Piece]:
    """Yields the roots and all that is under them, in order and each piece once."""
    seen, stack = set(), list(roots)
    while stack:
        piece = stack.pop()
        if not (unstored_only and piece.stored) and piece.id not in seen:
            seen.add(piece.id)
            stack += piece.children[::-1]
            yield piece
