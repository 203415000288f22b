"""The LangGraph checkpointer for agents that run on more than one worker."""

from redis_saver.errors import (
    AlreadyCompletedError,
    ConflictError,
    CorruptThreadError,
    IdempotencyKeyReusedError,
    LeaseLostError,
    LimitExceededError,
    RedisSaverError,
    RunCancelledError,
    StorageUnavailableError,
    ThreadBusyError,
    ThreadNotFoundError,
)
from redis_saver.info import LockInfo, ThreadInfo
from redis_saver.locking import exclusive, fencing_token
from redis_saver.saver import AsyncRedisSaver, RedisSaver

__all__ = [
    "AlreadyCompletedError",
    "AsyncRedisSaver",
    "ConflictError",
    "CorruptThreadError",
    "IdempotencyKeyReusedError",
    "LeaseLostError",
    "LimitExceededError",
    "LockInfo",
    "RedisSaver",
    "RedisSaverError",
    "RunCancelledError",
    "StorageUnavailableError",
    "ThreadBusyError",
    "ThreadInfo",
    "ThreadNotFoundError",
    "exclusive",
    "fencing_token",
]
