"""One subscription that wakes every waiter and holder of a saver.

A wake-up only shortens a pause. One that is lost costs time, never correctness.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

from redis.exceptions import NoPermissionError

from redis_saver._io.faults import FAULTS
from redis_saver._io.requests import Signal
from redis_saver._telemetry import logger

_IDLE_SECONDS = 5.0
_TICK_SECONDS = 0.25


class Wakeups:
    def __init__(self, channel: str) -> None:
        self.channel = channel
        self.signals: dict[str, Signal] = {}
        self.is_live = False
        self._allowed = True
        self._listening = threading.Lock()
        self._last_needed = 0.0
        self._task: asyncio.Task[None] | None = None

    def listen_in_thread(self, pubsub: Callable[[], Any]) -> None:
        if self._claim():
            name = "redis-saver-wakeups"
            threading.Thread(target=self._listen, args=(pubsub,), name=name, daemon=True).start()

    def listen_in_task(self, pubsub: Callable[[], Any]) -> None:
        if self._claim():
            self._task = asyncio.create_task(self._alisten(pubsub))
            self._task.add_done_callback(lambda _: self._listening.release())

    def stop(self) -> None:
        self._last_needed = -_IDLE_SECONDS

    async def astop(self) -> None:
        self.stop()
        if self._task and self._task.get_loop() is asyncio.get_running_loop():
            self._task.cancel()
            await asyncio.wait([self._task])

    def _claim(self) -> bool:
        self._last_needed = time.monotonic()
        return self._allowed and self._listening.acquire(blocking=False)

    def _is_needed(self) -> bool:
        if self.signals:
            self._last_needed = time.monotonic()
        return self._allowed and time.monotonic() - self._last_needed < _IDLE_SECONDS

    def _receive(self, message: dict[str, Any] | None) -> None:
        if message is None:
            return
        if message["type"] == "subscribe":
            self.is_live = True
            self._wake_all()
        elif message["type"] == "message":
            data = message["data"]
            token = data.decode(errors="replace") if isinstance(data, bytes) else data
            if signal := self.signals.get(token):
                signal.set()

    def _wake_all(self) -> None:
        for signal in list(self.signals.values()):
            signal.set()

    def _end(self, error: Exception | None) -> None:
        if isinstance(error, NoPermissionError):
            self._allowed = False
        if error is not None:
            logger.info("Polling for locks, as wake-ups are unavailable: %s", error)
        if self.is_live:
            self.is_live = False
            self._wake_all()

    def _listen(self, pubsub: Callable[[], Any]) -> None:
        problem = None
        try:
            with pubsub() as subscription:
                subscription.subscribe(self.channel)
                while self._is_needed():
                    self._receive(subscription.get_message(timeout=_TICK_SECONDS))
        except Exception as error:
            # Closing the client under a reader raises more than Redis errors.
            problem = error
        self._end(problem)
        if problem:
            time.sleep(_TICK_SECONDS)
        self._listening.release()

    async def _alisten(self, pubsub: Callable[[], Any]) -> None:
        subscription = pubsub()
        try:
            await subscription.subscribe(self.channel)
            while self._is_needed():
                self._receive(await subscription.get_message(timeout=_TICK_SECONDS))
        except Exception as error:
            self._end(error)
            await asyncio.sleep(_TICK_SECONDS)
        finally:
            self._end(None)
            with contextlib.suppress(*FAULTS):
                await subscription.aclose()
