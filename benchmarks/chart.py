"""Draws stored bytes against turns."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path

PEER_COLOURS = ("#c2570c", "#8b5cb8", "#2f855a", "#b0397a")
HIGHLIGHT_COLOUR = "#1558c0"
REFERENCE_COLOUR = "#666666"


def draw_chart(
    path: Path,
    turns: Sequence[int],
    once: Sequence[int],
    curves: Mapping[str, Sequence[int]],
    highlight: str,
) -> None:
    """Write the chart to `path`, in the format that its suffix names."""
    # Imported here because it is slow to load and most runs draw nothing.
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, NullLocator

    figure = Figure(figsize=(9, 4.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(turns, once, color=REFERENCE_COLOUR, linestyle="--", linewidth=1.2)
    labels = [(once[-1], f"the conversation, serialised once\n{_size(once[-1])}", REFERENCE_COLOUR)]
    colours = cycle(PEER_COLOURS)
    for name, sizes in curves.items():
        colour = HIGHLIGHT_COLOUR if name == highlight else next(colours)
        axes.plot(turns, sizes, color=colour, linewidth=2.6 if name == highlight else 1.6)
        ratio = sizes[-1] / once[-1]
        times = f"{ratio:.{0 if ratio >= 10 else 1}f}\N{MULTIPLICATION SIGN}"
        labels.append((sizes[-1], f"{name}\n{_size(sizes[-1])}, {times}", colour))

    axes.set(yscale="log", xlim=(0, turns[-1]), xlabel="turns", ylabel="stored (log scale)")
    axes.set_title("Bytes stored for one thread, with full history", loc="left", weight="bold")
    axes.yaxis.set(major_formatter=EngFormatter(unit="B"), minor_locator=NullLocator())
    axes.grid(axis="y", color="#e4e4e4")
    axes.spines[["top", "right"]].set_visible(False)

    # Each label sits at its line's end, pushed down where it would cover the one above.
    low, high = map(math.log, axes.get_ylim())
    height = math.inf
    for size, text, colour in sorted(labels, reverse=True):
        height = min((math.log(size) - low) / (high - low), height - 0.1)
        axes.text(1.015, height, text, color=colour, va="center", transform=axes.transAxes)

    path.parent.mkdir(parents=True, exist_ok=True)
    with rc_context({"svg.hashsalt": "stored-bytes"}):  # same figures, same file
        figure.savefig(path, metadata={"Date": None})


def _size(size: int) -> str:
    return f"{size / 1e6:.0f} MB" if size >= 1e7 else f"{size / 1e3:,.0f} kB"
