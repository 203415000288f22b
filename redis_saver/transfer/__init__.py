"""Moving threads: to and from files, and in from other savers."""

from redis_saver.transfer.archiving import ArchiveResult, aarchive, archive
from redis_saver.transfer.exporting import aexport_threads, export_threads
from redis_saver.transfer.importing import (
    aimport_threads,
    ascan_export,
    import_threads,
    scan_export,
)
from redis_saver.transfer.migration import MigrationResult, amigrate, migrate

__all__ = [
    "ArchiveResult",
    "MigrationResult",
    "aarchive",
    "aexport_threads",
    "aimport_threads",
    "amigrate",
    "archive",
    "ascan_export",
    "export_threads",
    "import_threads",
    "migrate",
    "scan_export",
]
