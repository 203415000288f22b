"""Find a server executable, or fetch one."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from redis_saver.errors import StorageUnavailableError

from . import filelock
from .sources import Installer, available_sources

_OLDEST = (6, 2)
_HOW_TO_INSTALL = (
    "Put redis-server (6.2 or newer) or valkey-server on PATH, for example with "
    "`apt-get install redis-server`, `brew install redis` or "
    "`conda install -c conda-forge redis-server`."
)


class ServerNotFoundError(StorageUnavailableError):
    """This machine has no usable server executable."""


def find_server() -> Path:
    """Return the server on PATH, or else the copy fetched earlier. Never downloads."""
    for candidate in (shutil.which("redis-server"), shutil.which("valkey-server"), _fetched()):
        if candidate and _is_usable(Path(candidate)):
            return Path(candidate).absolute()
    raise ServerNotFoundError(
        f"No Redis server was found. {_HOW_TO_INSTALL} "
        "Or run `redis-saver demo` once, which fetches a private copy if it has to."
    )


def fetch_server() -> Path:
    """Fetch a server into `servers_directory()`, unless one is there, and say so."""
    if os.name != "posix":
        raise ServerNotFoundError("Redis has no build for this system. Use WSL or Docker.")
    directory = servers_directory()
    directory.mkdir(parents=True, exist_ok=True)
    with filelock.locked(directory / "fetch.lock"):
        if _is_usable(_fetched()):
            return _fetched()
        for name, install in available_sources():
            _say(f"No Redis server on PATH: fetching one from {name} into {directory}")
            if server := _try_source(install, directory / name.lower()):
                _fetched().unlink(missing_ok=True)
                _fetched().symlink_to(server)
                return _fetched()
    raise ServerNotFoundError(
        f"No Redis server could be fetched from conda-forge, Debian or Homebrew. {_HOW_TO_INSTALL}"
    )


def servers_directory() -> Path:
    """Return where fetched servers go: into the checkout, or the user's cache if installed."""
    root = Path(__file__).resolve().parents[2]
    if (root / "pyproject.toml").is_file() and (root / "lua").is_dir():
        return root / ".servers"
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "redis-saver", "servers").absolute()


def _fetched() -> Path:
    # Linked last, so a fetch that was cut short is never taken for a server.
    return servers_directory() / "redis-server"


def _try_source(install: Installer, target: Path) -> Path | None:
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    try:
        server = install(target)
    except subprocess.CalledProcessError as error:
        problem = (error.stderr or str(error)).strip()[-500:]
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = str(error)
    else:
        if _is_usable(server):
            return server
        problem = "the server does not run here, or is older than 6.2"
    _say(f"That failed: {problem}")
    shutil.rmtree(target, ignore_errors=True)
    return None


def _is_usable(server: Path) -> bool:
    try:
        output = subprocess.run([server, "--version"], capture_output=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    version = re.search(rb"\bv=(\d+)\.(\d+)", output)
    return version is not None and (int(version[1]), int(version[2])) >= _OLDEST


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
