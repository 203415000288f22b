"""Prints results as Markdown tables, and keeps them for the JSON file."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

Row = dict[str, Any]


@dataclass(frozen=True)
class Target:
    measure: str
    measured: float
    at_most: float

    @property
    def met(self) -> bool:
        return self.measured <= self.at_most


@dataclass
class Report:
    tables: dict[str, list[Row]] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)

    def table(self, title: str, rows: Sequence[Row]) -> None:
        if rows:
            self.tables[title] = list(rows)
            _print_table(title, rows)

    def target(self, measure: str, measured: float, *, at_most: float) -> None:
        self.targets.append(Target(measure, measured, at_most))

    def print_targets(self) -> None:
        rows = [{**asdict(t), "result": "met" if t.met else "MISSED"} for t in self.targets]
        if rows:
            _print_table("Targets", rows)

    def write_json(self, path: Path) -> None:
        targets = [{**asdict(target), "met": target.met} for target in self.targets]
        path.write_text(json.dumps({"tables": self.tables, "targets": targets}, indent=2) + "\n")


def progress(message: str) -> None:
    print(f"... {message}", file=sys.stderr, flush=True)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _print_table(title: str, rows: Sequence[Row]) -> None:
    columns = []
    for name in dict.fromkeys(name for row in rows for name in row):
        cells = [name.replace("_", " "), *(_cell(row.get(name, "")) for row in rows)]
        width = max(map(len, cells))
        if any(isinstance(row.get(name), str) for row in rows):
            padded, rule = [cell.ljust(width) for cell in cells], "-" * width
        else:
            padded, rule = [cell.rjust(width) for cell in cells], "-" * (width - 1) + ":"
        columns.append([padded[0], rule, *padded[1:]])
    lines = (f"| {' | '.join(cells)} |" for cells in zip(*columns, strict=True))
    print(f"\n### {title}\n", *lines, "", sep="\n", flush=True)
