"""What every section is given: the servers, the user's choices and the report."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .report import Report
from .savers import CONTENDERS, Contender
from .stores import Store
from .workloads import MODES


@dataclass(frozen=True)
class Bench:
    stores: dict[str, Store]
    rounds: int
    only: frozenset[str]
    chart: Path | None
    report: Report = field(default_factory=Report)

    def chosen(self, names: Iterable[str]) -> list[str]:
        """Those of one kind of name that `--only` picks: all of them, if it names none."""
        names = list(names)
        return [name for name in names if name in self.only] or names

    @property
    def redis(self) -> Store:
        return self.stores["redis"]

    @property
    def modes(self) -> Sequence[str]:
        return self.chosen(MODES)

    @property
    def contenders(self) -> Sequence[Contender]:
        available = {c.name: c for c in CONTENDERS if c.store is None or c.store in self.stores}
        return [available[name] for name in self.chosen(available)]
