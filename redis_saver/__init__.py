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
from redis_saver.transfer import (
    ArchiveResult,
    MigrationResult,
    aarchive,
    aexport_threads,
    aimport_threads,
    amigrate,
    archive,
    ascan_export,
    export_threads,
    import_threads,
    migrate,
    scan_export,
)

__all__ = [
    "AlreadyCompletedError",
    "ArchiveResult",
    "AsyncRedisSaver",
    "ConflictError",
    "CorruptThreadError",
    "IdempotencyKeyReusedError",
    "LeaseLostError",
    "LimitExceededError",
    "LockInfo",
    "MigrationResult",
    "RedisSaver",
    "RedisSaverError",
    "RunCancelledError",
    "StorageUnavailableError",
    "ThreadBusyError",
    "ThreadInfo",
    "ThreadNotFoundError",
    "aarchive",
    "aexport_threads",
    "aimport_threads",
    "amigrate",
    "archive",
    "ascan_export",
    "exclusive",
    "export_threads",
    "fencing_token",
    "import_threads",
    "migrate",
    "scan_export",
]
