"""Stores any serialised value as parts of its bytes, which it shares with other values.

The serializer gets back the very bytes that it made, so this is exact for every type. It needs
format 2, and so begins only once a thread holds a value that resembles an earlier one. Each part is
encrypted by itself.
"""

from collections.abc import Sequence

from redis_saver._format.cache import ThreadCache
from redis_saver._format.cutting import cut
from redis_saver._format.lists import Lists
from redis_saver._format.pieces import Part, Piece, leaves_of, open_leaf, walk
from redis_saver._format.serializer import Serializer
from redis_saver._format.trees import join, learn_parents

SMALLEST_VALUE = 1024
_TAG = "bytes"
_SAMPLED_LEAVES, _SAMPLE_BYTES = 4, 48
# Uneven, or they would all fall on the seams of a value with equal sections.
_SAMPLED_FRACTIONS = (0.118, 0.236, 0.382, 0.618, 0.736, 0.854)


class Parts:
    """Turns bytes into trees of pieces and back, reusing the parts that the cache knows."""

    def __init__(self, serializer: Serializer, cached: ThreadCache, lists: Lists) -> None:
        self._serializer = serializer
        self._cached = cached
        self._lists = lists

    def store(self, stretches: Sequence[bytes]) -> Piece:
        """Stores the bytes that `stretches` add up to. Each may recur as a value of its own."""
        with self._cached.cutting():
            roots = {stretch: self._store(stretch) for stretch in dict.fromkeys(stretches)}
            root = join(self._cached, None, [roots[stretch] for stretch in stretches])
        root.size, root.is_in_parts = sum(map(len, stretches)), True
        return root

    def load(self, root: Piece) -> bytes:
        data = b"".join([self._open(leaf) for leaf in leaves_of(root)])
        if not root.is_in_parts:
            self.learn(root)
            root.size = len(data)
        return data

    def learn(self, root: Piece) -> None:
        """Tells the cache of a fetched value, so that others can share its parts."""
        for piece in walk([root]):
            if not piece.children:
                self._open(piece)
        learn_parents(self._cached, root)
        root.is_in_parts = True

    def is_current(self, root: Piece) -> bool:
        """Tells, without decrypting it, whether all of a value is under today's cipher."""
        tag = _TAG + self._serializer.cipher_suffix
        unopened = [p for p in walk([root]) if not p.children and type(p.fingerprint) is not Part]
        return all(open_leaf(leaf)[0] == tag for leaf in unopened)

    def resembled(self, data: bytes) -> Piece | None:
        """Finds a value of the thread's state that recurs in `data`, going by a few samples."""
        for root in self._cached.state():
            if SMALLEST_VALUE // 2 <= root.size <= 4 * len(data):
                samples = self._samples(root)
                if samples and 3 * sum([sample in data for sample in samples]) >= len(samples):
                    return root
        return None

    def note_input(self, root: Piece) -> None:
        """Makes a spare of a graph's input that repeats the state, as the next turn's will too."""
        if self.resembled(self.load(root)):
            self._cached.note_spare(root)

    def _store(self, data: bytes) -> Piece:
        cached = self._cached
        roots = sorted(cached.in_parts(), key=lambda root: abs(root.size - len(data)))
        parts = cut(data, map(_known_parts, roots))
        root = join(cached, None, [self._lists.leaf((_TAG, part), Part(part)) for part in parts])
        root.size, root.is_in_parts = len(data), True
        cached.just_cut.append(root)
        return root

    def _samples(self, root: Piece) -> list[bytes]:
        leaves, samples = [leaf for leaf in leaves_of(root) if leaf.size > 2 * _SAMPLE_BYTES], []
        for leaf in leaves[:: len(leaves) // _SAMPLED_LEAVES + 1]:
            if self._serializer.is_current(stored := open_leaf(leaf)):
                data = self._serializer.decrypt(stored)[1]
                starts = [int((len(data) - _SAMPLE_BYTES) * at) for at in _SAMPLED_FRACTIONS]
                samples += [data[start : start + _SAMPLE_BYTES] for start in starts]
        return samples

    def _open(self, leaf: Piece) -> bytes:
        if type(leaf.fingerprint) is Part:
            return leaf.fingerprint.data
        serializer, stored = self._serializer, open_leaf(leaf)
        plain = serializer.decrypt(stored)
        # A serializer that hides its cipher has to decrypt for itself.
        data: bytes = plain[1] if plain[0] == _TAG else serializer.load(plain)
        if serializer.is_current(stored):
            self._cached.adopt(leaf, Part(data))
        return data


def _known_parts(root: Piece) -> list[bytes]:
    return [leaf.fingerprint.data for leaf in walk([root]) if type(leaf.fingerprint) is Part]
