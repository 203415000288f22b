"""Lists, stored so that they share their items with each other.

A leaf holds a slice of a list, and a list node the concatenation of its children. A list that
grew is its predecessor plus what it gained. Any other change builds a tree whose cuts depend on
the items alone, so the untouched parts come out as nodes that are stored already.
"""

from collections.abc import Hashable
from typing import Any

from langchain_core.messages import BaseMessage

from redis_saver._storage import messages
from redis_saver._storage.memory import Memory
from redis_saver._storage.nodes import LIST, Node, leaves_of, new_leaf, new_parent, open_leaf, walk
from redis_saver._storage.serializer import Serializer, Typed, print_of

# Below this, a leaf for each item would cost more than it saves.
_OWN_LEAF_BYTES = 128
_WIDEST_NODE = 16


class NotSplittableError(Exception):
    """An item needs the pickle fallback, under which the whole list must be one value."""


def holds_messages(value: Any) -> bool:
    return (
        type(value) is list
        and len(value) > 0
        and (isinstance(value[0], BaseMessage) or isinstance(value[-1], BaseMessage))
    )


class Lists:
    def __init__(self, serializer: Serializer, memory: Memory) -> None:
        self._serializer = serializer
        self._memory = memory

    def store_items(self, items: list[Any], previous: Node | None, *, note: bool) -> Node:
        """A leaf for each item. `note` offers the list as a prefix of later ones."""
        items = items[:]  # A node may be appending to it in another thread.
        fingerprint = messages.fingerprint
        prints: list[Hashable] = [fingerprint(item) or self._slow_print(item) for item in items]
        base = self._memory.longest_prefix(prints, previous)
        start = len(base.prints) if base else 0
        gained = [self._leaf([items[n]], prints[n]) for n in range(start, len(items))]
        root = self.join(base.root if base else None, gained)
        if note:
            # The leaves' own prints, so that equal bytes are not kept twice.
            kept = [*(base.prints if base else ()), *(leaf.print for leaf in gained)]
            self._memory.note_list(root, kept)
        return root

    def store(self, items: list[Any], plain: Typed, previous: Node | None, *, note: bool) -> Node:
        """A list of anything but messages, given its serialised form."""
        if len(plain[1]) >= _OWN_LEAF_BYTES * len(items):
            return self.store_items(items, previous, note=note)
        whole = (len(items), print_of(plain))
        if previous is not None and previous.whole == whole:
            return previous
        if previous is not None and previous.whole and self._continues(items, previous.whole):
            gained = items[previous.whole[0] :]
            root = self.join(previous, [self._leaf(gained, self._print(gained))])
        else:
            root = self._leaf(items, whole[1], plain)
        root.whole = whole
        return root

    def item_leaf(self, item: Any) -> Node:
        return self._leaf([item], messages.fingerprint(item) or self._print([item]))

    def join(self, base: Node | None, gained: list[Node]) -> Node:
        while len(gained) > _WIDEST_NODE:
            gained = self._group(gained)
        return self._concatenate([base, *gained] if base else gained)

    def load(self, root: Node, *, note: bool) -> list[Any]:
        """Fresh objects each time. `note` prepares for a run that will store the list again."""
        leaves = leaves_of(root)
        items: list[Any] = []
        rebuild = messages.rebuild
        for leaf in leaves:
            if leaf.is_recipe:
                items.append(rebuild(leaf.print))  # type: ignore[arg-type]
            else:
                items += self._load_leaf(leaf, note)
        if note and root.id not in self._memory.lists:
            self._learn(root, leaves, items)
        return items

    def _load_leaf(self, leaf: Node, note: bool) -> list[Any]:
        items: list[Any] = self._serializer.load(open_leaf(leaf))
        recipe = messages.fingerprint(items[0]) if len(items) == 1 else None
        if recipe is not None and self._serializer.is_standard:
            if recipe != leaf.print:
                self._memory.adopt(leaf, recipe)
            leaf.is_recipe = messages.can_rebuild(items[0])
        elif leaf.print is None:
            self._memory.adopt(leaf, self._print(items) if note else leaf.id)
        elif note and leaf.print == leaf.id:
            self._memory.adopt(leaf, self._print(items))
        return items

    def _learn(self, root: Node, leaves: list[Node], items: list[Any]) -> None:
        for node in walk([root]):
            if node.print not in self._memory.by_print:
                self._memory.adopt(node, node.print or tuple([part.id for part in node.children]))
        if len(leaves) == len(items):
            self._memory.note_list(root, [leaf.print for leaf in leaves])
        if root.whole is None and not holds_messages(items):
            root.whole = (len(items), self._print(items))

    def _continues(self, items: list[Any], whole: tuple[int, bytes]) -> bool:
        return whole[0] < len(items) and self._print(items[: whole[0]]) == whole[1]

    def _print(self, items: list[Any]) -> bytes:
        return print_of(self._serializer.plain(items))

    def _slow_print(self, item: Any) -> bytes:
        plain = self._serializer.plain([item])
        if plain[0] != "msgpack":
            raise NotSplittableError
        return print_of(plain)

    def _leaf(self, items: list[Any], print: Hashable, plain: Typed | None = None) -> Node:
        if known := self._memory.by_print.get(print):
            return known
        serializer = self._serializer
        tag, data = serializer.for_storage(items, plain) if plain else serializer.dump(items)
        return self._memory.adopt(new_leaf(tag, data, compress=not serializer.encrypts), print)

    def _concatenate(self, parts: list[Node]) -> Node:
        if len(parts) == 1:
            return parts[0]
        print = tuple([part.id for part in parts])
        return self._memory.by_print.get(print) or self._memory.adopt(
            new_parent(LIST, parts), print
        )

    def _group(self, parts: list[Node]) -> list[Node]:
        """Cuts after about every eighth part. Ids are random, so they can decide where."""
        groups, start = [], 0
        for end, part in enumerate(parts, 1):
            length = end - start
            if (length > 1 and ord(part.id[1]) % 8 == 0) or length == 64 or end == len(parts):
                groups.append(self._concatenate(parts[start:end]))
                start = end
        return groups
