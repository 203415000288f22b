"""Which fault strikes when. Time is counted in acknowledged turns, so it fits any machine."""

import random
import threading
from collections import Counter
from collections.abc import Sequence

from chaos import journal
from chaos.faults import Fault, Scene


def plan(
    rng: random.Random, kinds: Sequence[Fault], faults: int, turns: int
) -> list[tuple[int, Fault]]:
    """Every kind strikes once before any strikes again."""
    order: list[Fault] = []
    while len(order) < faults:
        order += rng.sample(kinds, len(kinds))
    gap = turns / (faults + 1)
    return [(int(gap * (n + rng.uniform(0.5, 1.5))), order[n]) for n in range(faults)]


class Schedule(threading.Thread):
    """Strikes beside the traffic, one fault at a time."""

    def __init__(self, scene: Scene, faults: list[tuple[int, Fault]]) -> None:
        super().__init__(daemon=True)
        self.struck: Counter[str] = Counter()
        self.failure: str | None = None
        self._scene, self._faults = scene, faults
        self._cancelled = threading.Event()

    def run(self) -> None:
        acknowledged = self._scene.traffic.acknowledged
        for due, fault in self._faults:
            # Also after a slow fault, the next one is to meet traffic that flows.
            due = max(due, len(acknowledged) + 5)
            while len(acknowledged) < due and not self._cancelled.wait(0.005):
                pass
            if self._cancelled.is_set():
                return
            journal.append(self._scene.fleet.journal, {"event": "fault", "kind": fault.__name__})
            try:
                fault(self._scene)
            except Exception as error:
                self.failure = f"{fault.__name__} did not complete: {error!r}"
                return
            self.struck[fault.__name__] += 1

    def cancel(self) -> None:
        """Waits for a fault in progress, which could otherwise start a server after clean-up."""
        self._cancelled.set()
        self.join()
