"""What this process knows of a thread's nodes, so that it neither sends nor fetches them twice.

Forgetting is always safe: it costs space or a longer reply. So nothing here waits for a lock.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from redis_saver._storage.nodes import Node, leaves_of, walk

_RECENT_LISTS = 8
_BYTES_PER_NODE = 400
_SLACK = 256 * 1024


class Listed(NamedTuple):
    root: Node
    prints: list[Hashable]


class Memory:
    def __init__(self) -> None:
        self.by_print: dict[Hashable, Node] = {}
        self.lists: dict[str, Listed] = {}
        self.other_lists: deque[Node] = deque(maxlen=_RECENT_LISTS)
        self.latest: dict[str, Node] = {}
        """The values of the root checkpoint last read or written."""
        self.transcripts: dict[str, Node] = {}
        self.replayed: dict[str, Node] = {}
        """The values of the delta history last read, which the next snapshot will contain."""
        self.pending: deque[list[Node]] = deque(maxlen=16)
        """The values of recent writes, which a checkpoint is about to absorb."""
        self.size = 0
        self._size_when_trimmed = 0

    def adopt(self, node: Node, print: Hashable) -> Node:
        """Registers a node, or returns the one that another thread made for the same content."""
        node.print = print
        known = self.by_print.setdefault(print, node)
        if known is node:
            self.size += _weight(node)
        return known

    def note_list(self, root: Node, prints: list[Hashable]) -> None:
        self.lists.pop(root.id, None)
        self.lists[root.id] = Listed(root, prints)
        for old in list(self.lists)[:-_RECENT_LISTS]:
            self.lists.pop(old, None)

    def longest_prefix(self, prints: list[Hashable], previous: Node | None) -> Listed | None:
        first = prints[0]
        candidates = [listed for listed in list(self.lists.values()) if listed.prints[0] == first]
        if previous is not None and previous.id not in self.lists:
            candidates.append(Listed(previous, [leaf.print for leaf in leaves_of(previous)]))
        candidates.sort(key=lambda listed: len(listed.prints), reverse=True)
        for listed in candidates:
            if listed.prints == prints[: len(listed.prints)]:
                return listed
        return None

    def note_checkpoint(self, roots: Iterable[Node], *, is_root: bool) -> None:
        current = {node.id: node for node in roots}
        if is_root:
            self.latest = current
        if self.size > 2 * self._size_when_trimmed + _SLACK:
            self._trim(current)

    def _trim(self, current: dict[str, Node]) -> None:
        """Forgets what the latest state does not contain."""
        roots = [*current.values(), *self.latest.values(), *self.replayed.values()]
        roots += list(self.transcripts.values())
        live = list(walk([*roots, *(node for nodes in list(self.pending) for node in nodes)]))
        live_ids = {node.id for node in live}
        self.lists = {id: known for id, known in list(self.lists.items()) if id in live_ids}
        others = [root for root in list(self.other_lists) if root.id in live_ids]
        self.other_lists = deque(others, _RECENT_LISTS)
        self.by_print = {node.print: node for node in live if node.print is not None}
        self.size = self._size_when_trimmed = sum(map(_weight, live))


def _weight(node: Node) -> int:
    return (
        len(node.payload) + (len(node.print) if type(node.print) is bytes else 0) + _BYTES_PER_NODE
    )


class Cache:
    """The memories of recent threads, within a budget of bytes."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._entries: OrderedDict[str, tuple[Memory, int, object]] = OrderedDict()
        self._size = 0
        self._changing = threading.Lock()

    def get(self, thread_id: str, reader: object) -> Memory:
        """`reader` stands for the key and the decoding, which a memory must not get around."""
        entry = self._entries.get(thread_id)
        return entry[0] if entry and entry[2] is reader else Memory()

    def keep(self, thread_id: str, reader: object, memory: Memory) -> None:
        if not self._changing.acquire(blocking=False):
            return
        try:
            if old := self._entries.pop(thread_id, None):
                self._size -= old[1]
            size = memory.size + 4 * _BYTES_PER_NODE
            if size <= self._budget:
                self._entries[thread_id] = (memory, size, reader)
                self._size += size
            while self._size > self._budget:
                self._size -= self._entries.popitem(last=False)[1][1]
        finally:
            self._changing.release()

    def forget(self, thread_id: str) -> None:
        if entry := self._entries.get(thread_id):
            self.keep(thread_id, entry[2], Memory())
