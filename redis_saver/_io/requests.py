"""What an operation may yield to its driver."""

import enum
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Lane(enum.Enum):
    """Each lane has connections of its own, so that none can hold up another."""

    PLAIN = enum.auto()
    DURABLE = enum.auto()
    """Writes that wait for replicas or the disk."""
    URGENT = enum.auto()
    """Renewing and releasing leases."""


class Command(NamedTuple):
    args: tuple[str | bytes | int, ...]
    key: str
    """Picks the node in a cluster."""


class Signal:
    """Wakes a paused operation, from any thread. A signal that comes early is kept."""

    def __init__(self) -> None:
        self.is_set = False
        self.on_set: Callable[[], object] | None = None

    def set(self) -> None:
        self.is_set = True
        if on_set := self.on_set:
            on_set()


@dataclass(slots=True)
class Send:
    """Answered with one reply or exception for each command."""

    commands: list[Command]
    lane: Lane = Lane.PLAIN


@dataclass(slots=True)
class Pause:
    seconds: float
    signal: Signal | None = None


@dataclass(slots=True)
class Listen:
    """Start receiving wake-ups, if the user may. Does not wait for the subscription."""


@dataclass(slots=True)
class Spawn:
    """Run `op` in the background, in a thread or a task."""

    op: "Op[None]"


@dataclass(slots=True)
class Shield:
    """Run `op` to its end even if the caller is cancelled. Answered with its result."""

    op: "Op[Any]"


@dataclass(slots=True)
class Emit:
    """Hand items to a caller that iterates over the operation."""

    items: Iterable[Any]


Request = Send | Pause | Listen | Spawn | Shield | Emit
Op = Generator[Request, Any, T]
