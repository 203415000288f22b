"""Sending commands on one connection, and accepting only the replies that prove to be theirs.

A proxy can add, repeat or lose a reply, and each later one would then go to the wrong caller. So
a script ends its reply with its call's nonce. An error or a plain command's reply has none, and
counts only once a later reply has come in its right place.
"""

from collections.abc import Generator, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from redis import exceptions

from redis_saver._entropy import random_bits
from redis_saver._io.effects import RedisCommand
from redis_saver._io.faults import is_server_fault

# For a client that has no socket timeout of its own.
REPLY_TIMEOUT = 10.0
CLOSE_TIMEOUT = 1.0
# The transports limit their own connections, as a Sentinel pool can count those it has dropped.
NO_LIMIT = 2**31
NONCE_BYTES = 8
LARGE = 32 * 1024
"""The size from which a request or a reply keeps out of the small calls' way."""
SLICE = 60 * 1024
"""It fits one segment on loopback."""
# Buffers and proxies take in part of a request at once, and pass it on out of our sight.
_HIDDEN_BYTES = 1024 * 1024
_SLOWEST_BYTES_A_SECOND = 128 * 1024
ERROR_REPLIES = (exceptions.ResponseError, exceptions.AuthenticationError)

T = TypeVar("T")
Steps = Generator[Any, Any, T]
"""Yields what each call of redis-py returns, and gets it back: awaited, if the client is async."""


def new_nonce() -> bytes:
    return random_bits(8 * NONCE_BYTES).to_bytes(NONCE_BYTES)


def as_it_is(step: T) -> T:
    """Serve a step: it is a blocking call's result already, or else is to be awaited."""
    return step


class Style(Protocol):
    """What differs between blocking and async connections. Each method's result is a step."""

    def borrow(self, pool: Any) -> Any: ...

    def talk(self, connection: Any, data: bytes, count: int, replies: list[Any]) -> Any:
        """Send `data`, and add `count` replies or error replies to `replies` as they come."""

    def has_unread(self, connection: Any) -> Any: ...

    def drop(self, connection: Any) -> Any: ...


class Conversation:
    """Carries a batch of requests, and the commands that check on the server or on the batch."""

    def __init__(
        self,
        style: Style,
        connection: Any,
        requests: Sequence[RedisCommand],
        replies: list[Any],
        *,
        is_own: bool,
    ) -> None:
        self.connection, self.key = connection, requests[-1].key
        self.unsent = requests
        self._style, self._replies, self._is_own = style, replies, is_own

    def send(self, *commands: tuple[Any, ...]) -> Steps[list[Any]]:
        """Send the batch if it is unsent, and then `commands`. Return the commands' replies."""
        batch, self.unsent = self.unsent, ()
        accepted: list[Any] = []
        further = [RedisCommand(args, self.key) for args in commands]
        try:
            yield from self._talk([*batch, *further], accepted)
        finally:
            self._replies += accepted[: len(batch)]
        return accepted[len(batch) :]

    def finish(self) -> Steps[None]:
        """Send the batch by itself."""
        return self._talk(list(self.unsent), self._replies)

    def ask_first(self, *command: Any) -> Steps[Any]:
        """Send one command ahead of the batch, and return its reply."""
        accepted: list[Any] = []
        yield from self._talk([RedisCommand(command, self.key)], accepted)
        return accepted[0]

    def _talk(self, requests: list[RedisCommand], accepted: list[Any]) -> Steps[None]:
        wanted = len(requests)
        got: list[Any] = []
        if requests[-1].nonce is None:
            requests.append(self._echo())
        try:
            data = b"".join([request.data for request in requests])
            yield self._style.talk(self.connection, data, len(requests), got)
            if len(got) == 1 and self._is_own and isinstance(got[0], exceptions.NoScriptError):
                accepted += got  # The call is sent again, and that reply has to prove itself.
                return
            if len(got) == wanted and isinstance(got[-1], Exception):
                requests.append(self._echo())
                yield self._style.talk(self.connection, requests[-1].data, 1, got)
        except (exceptions.ConnectionError, OSError):
            # A server that refuses a request for its size says so, and hangs up.
            if got and isinstance(got[-1], Exception) and "Protocol error" in str(got[-1]):
                raise self._interpret(got[-1]) from None
            raise
        finally:
            proven = _count_proven(requests, got)
            accepted += map(self._interpret, got[: min(proven, wanted)])
        if proven < len(requests):
            raise self._interpret(_why_unproven(got[proven:]))

    def _echo(self) -> RedisCommand:
        """Make a request that returns a nonce. ACL rules lack ECHO, and proxies need a key."""
        nonce = new_nonce()
        return RedisCommand(("EVAL", "return ARGV", 1, self.key, nonce), self.key, nonce)

    def _interpret(self, reply: Any) -> Any:
        """Return what a reply means. A provider may have a newer login than this connection."""
        if isinstance(reply, Exception) and self.connection.credential_provider:
            # redis-py 6 leaves a connection open, and not logged in, after its provider has failed.
            is_logged_out = "unauthenticated" in str(reply)
            if is_logged_out or isinstance(reply, exceptions.AuthenticationError):
                return exceptions.ConnectionError("the connection is not logged in any more")
        return reply


def _count_proven(requests: list[RedisCommand], replies: list[Any]) -> int:
    """Count the replies up to the last that has its request's nonce, and take the nonces off."""
    proven = 0
    for position, reply in enumerate(replies):
        if (nonce := requests[position].nonce) and not isinstance(reply, Exception):
            if type(reply) is not list or not reply or reply.pop() != nonce:
                break
            proven = position + 1
    return proven


def _why_unproven(replies: list[Any]) -> Exception:
    """Return the server's error if it refused a command and the echo alike."""
    *earlier, last = replies
    is_barred = isinstance(last, exceptions.AuthenticationError | exceptions.NoPermissionError)
    alike = [each for each in earlier if isinstance(each, Exception) and type(each) is type(last)]
    if alike and (is_barred or is_server_fault(last)):
        return alike[0]
    detail = f" ({last})" if isinstance(last, Exception) else ""
    return exceptions.InvalidResponse(f"a reply did not prove to be its request's{detail}")


def timeout_of(connection: Any) -> float:
    """Return the timeout that holds now. A maintenance notification changes it."""
    return connection.socket_timeout or REPLY_TIMEOUT


def grace_for(data: bytes) -> float:
    """Return how much longer than the timeout the silence after this request may be."""
    return min(len(data), _HIDDEN_BYTES) / _SLOWEST_BYTES_A_SECOND if len(data) > LARGE else 0.0


def slices_of(data: bytes) -> Iterator[bytes]:
    """Cut a large request from its end, so that the short commands there travel together.

    Valkey can leave a command unanswered whose last bytes arrive while a WAIT before it blocks.
    """
    for end in range(len(data) % SLICE or SLICE, len(data) + 1, SLICE):
        yield data[max(0, end - SLICE) : end]


def explain_redirect(reply: Any) -> Any:
    """Make a redirect final: for a client that is not a cluster's, it will never pass."""
    if isinstance(reply, exceptions.AskError):
        return exceptions.ResponseError("the server is a cluster node: use a redis+cluster:// URL")
    return reply
