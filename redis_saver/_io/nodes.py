"""One exchange with one primary, from borrowing a connection to giving it back, in either style."""

import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from redis import exceptions

from redis_saver._io import cluster, faults, private, sentinels
from redis_saver._io.effects import Lane, RedisCommand
from redis_saver._io.replicas import Replicas
from redis_saver._io.wire import Conversation, Steps, Style
from redis_saver._telemetry import logger

# Borrowing costs more than a small call. The pool renews logins and connections as they return.
_KEEP_FOR = 1.0
# Looking whether a connection was closed hands the GIL to another thread. A close this soon after
# a reply is met like one during a call.
_TRUST_FOR = 0.002


class Outcome(NamedTuple):
    """A reply or an error for each request, and the fault that ended the exchange, if one did."""

    replies: list[Any]
    fault: Exception | None

    def of(self, lane: Lane, start: int = 0, end: int | None = None) -> list[Any]:
        """Return some of the replies. A write that was not confirmed gets the fault."""
        replies = self.replies[start:end]
        if self.fault and lane is Lane.DURABLE:
            return [reply if isinstance(reply, Exception) else self.fault for reply in replies]
        return replies


class Node:
    """Talks on a pool's connections, as the client's own retries would outlast the saver's."""

    def __init__(
        self,
        style: Style,
        pool: Callable[[], Any],
        replicas: Replicas,
        watch: sentinels.Sentinels | None,
        *,
        is_own: bool,
    ) -> None:
        self.replicas = replicas
        self._style, self._pool, self._sentinels, self._is_own = style, pool, watch, is_own
        self._borrowed_at: dict[Any, float] = {}
        self._kept: list[tuple[Any, float]] = []
        """Idle connections not back in the pool yet, and since when. Never a user's pool's."""
        self._answered_at = 0.0
        self._last_silence: tuple[float, Exception] | None = None
        """When a call last timed out while no other was answered, and with which error."""
        self._checked: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """For each connection, `replicas.doubts` when it was first used since it connected."""

    def exchange(
        self, requests: Sequence[RedisCommand], *, queued_at: float, is_durable: bool
    ) -> Steps[Outcome]:
        if (silence := self._last_silence) and silence[0] > queued_at:
            # Or each queued call would wait out the same silence in turn.
            return Outcome([silence[1]] * len(requests), silence[1])
        replies: list[Any] = []
        sent_at = time.monotonic()
        try:
            if self._sentinels:
                yield from self._sentinels.follow()
            yield from self._use(self._pool(), requests, replies, is_durable)
        except Exception as error:
            fault = faults.fault_or_raise(error)
            self._note_fault(fault, sent_at)
            return Outcome(replies + [fault] * (len(requests) - len(replies)), fault)
        self._answered_at = time.monotonic()
        return Outcome(replies, None)

    def _note_fault(self, fault: Exception, sent_at: float) -> None:
        if self._sentinels:
            self._sentinels.note_fault()
        if isinstance(fault, faults.NotDurableError):
            self.replicas.doubts += 1
        elif (
            isinstance(fault, exceptions.TimeoutError | TimeoutError)
            and self._answered_at < sent_at
        ):
            self._last_silence = time.monotonic(), fault

    def _use(
        self, pool: Any, requests: Sequence[RedisCommand], replies: list[Any], is_durable: bool
    ) -> Steps[None]:
        lent = (yield from self._take_kept(pool)) or (yield from self._borrow(pool))
        connection = private.uncached(lent)
        try:
            talk = Conversation(self._style, connection, requests, replies, is_own=self._is_own)
            is_known = self._checked.get(connection) == self.replicas.doubts
            if not is_known or self._sentinels or connection.health_check_interval:
                yield from self._check_route(talk)
            if is_durable and self.replicas.is_wait_due():
                yield from self.replicas.send(talk, partial(self._check_primary, connection))
            if talk.unsent:
                yield from talk.finish()
            # The user's own commands do not check whose reply they get.
            is_usable = _is_usable(replies) and (
                self._is_own or not (yield self._style.has_unread(connection))
            )
        except GeneratorExit:
            raise
        except BaseException:
            yield from self._give_back(pool, lent, is_usable=False)
            raise
        if is_usable and self._is_own and not isinstance(pool, cluster.NodePool):
            self._kept.append((lent, time.monotonic()))
        else:
            yield from self._give_back(pool, lent, is_usable=is_usable)

    def _take_kept(self, pool: Any) -> Steps[Any]:
        """Return a kept connection that is fit for use, or `None`. The unfit go to the pool."""
        while True:
            try:
                lent, idle_since = self._kept.pop()
            except IndexError:  # Other threads take from the list too.
                return None
            now = time.monotonic()
            is_fit = now < self._borrowed_at[lent] + _KEEP_FOR and private.is_open(lent)
            is_trusted = now < idle_since + _TRUST_FOR
            try:
                if is_fit and (is_trusted or not (yield self._style.has_unread(lent))):
                    return lent
            except BaseException:
                self._kept.append((lent, idle_since))
                raise
            yield from self._give_back(pool, lent, is_usable=True)

    def _borrow(self, pool: Any, *, may_retry: bool = True) -> Steps[Any]:
        """Take a connection: if a new one is refused, one that is open already."""
        try:
            lent = yield self._style.borrow(pool)
        except Exception as error:
            has_idle = private.lend_open_first(pool)
            failure = faults.not_connected(error, has_others=has_idle or bool(self._borrowed_at))
        else:
            self._borrowed_at[lent] = time.monotonic()
            return lent
        if has_idle and may_retry:
            return (yield from self._borrow(pool, may_retry=False))
        raise failure

    def _check_route(self, talk: Conversation) -> Steps[None]:
        """Make sure that the connection leads to the present primary."""
        connection = talk.connection
        is_stale = self._checked.get(connection, self.replicas.doubts) != self.replicas.doubts
        if is_stale or (self._sentinels and not self._sentinels.names(connection)):
            yield self._style.drop(connection)
            yield connection.connect()
        if connection.health_check_interval:
            yield connection.check_health()
        if connection not in self._checked:
            connection.register_connect_callback(self._forget)
            if self._sentinels:
                yield from self._sentinels.check_role(talk)
            self._checked[connection] = self.replicas.doubts

    def _forget(self, connection: Any) -> None:
        self._checked.pop(connection, None)

    def _check_primary(self, connection: Any) -> Steps[None]:
        if self._sentinels:
            yield from self._sentinels.check_primary(connection)

    def _give_back(self, pool: Any, lent: Any, *, is_usable: bool) -> Steps[None]:
        del self._borrowed_at[lent]
        try:
            if not is_usable:
                yield self._style.drop(lent)
            yield pool.release(lent)
        except faults.FAULTS as error:
            # The calls have their answers, and the next call connects anew.
            logger.info("Could not give a connection back to its pool: %s", error)


def _is_usable(replies: Sequence[Any]) -> bool:
    """Tell whether to keep the connection. After a failover, only a new one finds the primary."""
    for reply in replies:
        if isinstance(reply, Exception) and faults.is_server_fault(reply):
            return False
    return True
