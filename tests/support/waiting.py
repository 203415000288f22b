"""Wait for a condition instead of sleeping."""

import asyncio
import inspect
import time


def wait_for(condition, timeout=10.0, *, interval=0.01, ignore=()):
    """Return the first truthy result of `condition()`. Errors in `ignore` mean "not yet"."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if last := condition():
                return last
        except ignore as error:
            last = error
        _check_deadline(deadline, condition, timeout, last)
        time.sleep(interval)


async def await_for(condition, timeout=10.0, *, interval=0.01, ignore=()):
    """Like `wait_for`, without blocking the loop. `condition` may be sync or async."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            last = condition()
            if inspect.isawaitable(last):
                last = await last
            if last:
                return last
        except ignore as error:
            last = error
        _check_deadline(deadline, condition, timeout, last)
        await asyncio.sleep(interval)


def _check_deadline(deadline, condition, timeout, last):
    # Not TimeoutError, which a test might be expecting from the code under test.
    if time.monotonic() > deadline:
        name = getattr(condition, "__qualname__", condition)
        raise AssertionError(f"{name} did not hold within {timeout} s; last result: {last!r}")
