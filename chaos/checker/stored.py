"""Loading all that Redis holds of a thread."""

import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

from chaos.graph import Entry
from tests.support.audit import audit


class Stored(NamedTuple):
    states: list[list[Entry]]
    """The root graph's history, oldest first, starting from the empty state."""
    written: set[Entry]
    """Every entry anywhere: also in subgraphs, and in writes that no checkpoint took up."""
    checkpoints: int


def load(reader: Any, thread: str) -> Stored:
    config = {"configurable": {"thread_id": thread}}
    entries: dict[str | None, Entry] = {}

    def entries_in(value: Any) -> list[Entry]:
        items = value if isinstance(value, list) else []
        messages = [item for item in items if isinstance(item, BaseMessage)]
        entries.update({m.id: Entry.of(m) for m in messages if m.id not in entries})
        return [entries[message.id] for message in messages]

    checkpoints = 0
    for found in reader.checkpointer.list(config):
        checkpoints += 1
        for value in found.checkpoint["channel_values"].values():
            entries_in(value)
        for _, _, value in found.pending_writes:
            entries_in(value)
    # Only a graph can rebuild delta and transcript channels.
    history = [entries_in(s.values.get("messages")) for s in reader.get_state_history(config)]
    return Stored([[], *reversed(history)], set(entries.values()), checkpoints)


def check_counts(client: Any, saver: Any, thread: str) -> Iterator[tuple[str, str]]:
    try:
        audit(client, saver, thread)
    except AssertionError as error:
        yield "miscounted", traceback.extract_tb(error.__traceback__)[-1].line or ""
