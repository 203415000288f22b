"""Telling the faults that pass from those that will not."""

import re
import ssl
from collections.abc import Iterator

from redis import exceptions

from redis_saver.errors import CorruptThreadError, RedisSaverError, StorageUnavailableError

FAULTS = (exceptions.RedisError, exceptions.RedisClusterException, OSError)

_PASSING_TYPES = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.InvalidResponse,
    exceptions.ReadOnlyError,
    exceptions.AskError,
    exceptions.TryAgainError,
    exceptions.ClusterError,
    exceptions.RedisClusterException,
    OSError,
)
# Redis 6.2 wraps an error that a script meets, so redis-py cannot give it its class.
_PASSING_WORDS = re.compile(r"\b(READONLY|LOADING|BUSY|NOREPLICAS|MASTERDOWN|UNBLOCKED)\b")
_FROM_SCRIPT = re.compile(r"REDIS_SAVER_(CORRUPT|FORMAT) ([^;]*);")


class NotDurableError(exceptions.TimeoutError):
    """Redis applied a write, but too few replicas or disks confirmed it in time."""


def damaged(thread_id: str | None, what: str) -> CorruptThreadError:
    return CorruptThreadError(
        f"its stored data is damaged ({what}). Restore it from a backup or clear it with "
        "delete_thread, and check that maxmemory-policy is noeviction.",
        thread_id,
    )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _is_refused_login(error: BaseException) -> bool:
    # Sentinel discovery keeps only the text of the errors that it met.
    return isinstance(error, exceptions.AuthenticationError) or "AuthenticationError" in str(error)


def is_server_fault(error: BaseException) -> bool:
    """Whether the connection, or the node that it leads to, may be the wrong one now."""
    return isinstance(error, _PASSING_TYPES) or bool(_PASSING_WORDS.search(str(error)))


def lasting(error: Exception, thread_id: str | None) -> RedisSaverError | None:
    """The error to raise at once, or `None` if trying again may help."""
    text = str(error)
    if found := _FROM_SCRIPT.search(text):
        if found[1] == "CORRUPT":
            return damaged(thread_id, found[2])
        return CorruptThreadError(
            f"it is stored in format {found[2]}, which this release cannot read. "
            "Upgrade redis-saver.",
            thread_id,
        )
    if "WRONGTYPE" in text:
        return damaged(thread_id, "a key has the wrong type")
    if any(map(_is_refused_login, _chain(error))):
        advice = "Redis refused the login. Check the user name and password."
    elif any(isinstance(cause, ssl.SSLCertVerificationError) for cause in _chain(error)):
        advice = f"the server's certificate was not accepted ({text}). Check ssl_ca_certs."
    elif "Cluster mode is not enabled" in text:
        advice = "the server is not part of a cluster. Use a redis:// URL."
    elif isinstance(error, exceptions.OutOfMemoryError) or "OOM command" in text:
        advice = (
            "Redis is at maxmemory and stored nothing of this call. "
            "Delete or prune threads, or raise maxmemory."
        )
    elif "WAITAOF" in text.upper() and not isinstance(error, NotDurableError):
        advice = (
            f"wait_aof needs Redis 7.2 or later with appendonly yes ({text}). "
            "The write was applied but is not known to be on disk."
        )
    elif is_server_fault(error):
        return None
    else:
        advice = f"Redis refused the call ({text}). Run `redis-saver doctor` to check the set-up."
    return StorageUnavailableError(advice, thread_id)
