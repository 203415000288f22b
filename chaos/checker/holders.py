"""No two holders of a thread's lock write side by side."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from chaos.graph import Entry
from chaos.journal import Record


def check(
    records: Sequence[Record], final: list[Entry], written: Iterable[Entry]
) -> Iterator[tuple[str, str]]:
    holders = [record for record in records if record.token]
    for token, count in Counter(holder.token for holder in holders).items():
        if count > 1:
            yield "interleaved", f"{count} runs had the fencing token {token}"
    for earlier, later in pairwise(entry for entry in final if entry.token):
        if later.token < earlier.token:
            yield "interleaved", f"{later.request} follows {earlier.request} with a lower token"
    # An entry is written after it is made. If a later holder ran by then, the write came too late.
    for entry in written:
        for holder in holders:
            if 0 < entry.token < holder.token and holder.running_at < entry.made_at:
                what = f"{entry.request}#{entry.attempt} stored its step {entry.step}"
                yield "interleaved", f"{what} after the lock had gone to {holder.request.name}"
                break
