"""Names every key and field. docs/storage-format.md describes them."""

import hashlib
import os
import re
import zlib
from binascii import b2a_base64
from functools import lru_cache
from typing import Any, NamedTuple

from redis_saver._entropy import random_bits
from redis_saver.errors import LimitExceededError

BUCKETS = 128
MAX_ID_BYTES = 1024

# As text, these would name another thread than their sender means, or a new one each time.
_NO_IDS = (bool, bytes, bytearray, list, set, dict)
_UNSAFE = re.compile(r"[%\x00-\x1f\ud800-\udfff]")
_ESCAPED = re.compile(r"%([0-9a-f]{4})")


def escape(text: str) -> str:
    """Makes any string valid UTF-8. Different strings stay different, and a prefix stays one."""
    if text.isprintable() and "%" not in text:
        return text
    return _UNSAFE.sub(lambda found: f"%{ord(found[0]):04x}", text)


def unescape(text: str) -> str:
    return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), text) if "%" in text else text


def thread_name(thread_id: object) -> str:
    """Checks a caller's thread id and makes it text, as LangGraph does."""
    kind: Any = type(thread_id)
    has_no_text = kind.__str__ is object.__str__ and kind.__repr__ is object.__repr__
    if has_no_text or isinstance(thread_id, _NO_IDS):
        raise TypeError(
            f"thread_id must be a str, or an id such as an int or a UUID, not {kind.__name__}"
        )
    name = "" if thread_id is None else str(thread_id)
    if not name:
        raise ValueError(
            "A thread_id is required and must not be empty. "
            'Pass a config such as {"configurable": {"thread_id": "user-1:chat-7"}}.'
        )
    if is_too_long(name):
        raise LimitExceededError(
            f"the id is longer than {MAX_ID_BYTES} bytes. Use a shorter one, such as a hash.", name
        )
    return name


def is_too_long(name: str) -> bool:
    start = name[: MAX_ID_BYTES + 1]
    return len(name) * 4 > MAX_ID_BYTES and len(start.encode(errors="surrogatepass")) > MAX_ID_BYTES


def random_id() -> str:
    return _id_of(os.urandom(8))


def quick_id() -> str:
    """Makes an id for what a step stores. One that stands for a caller is a `random_id`."""
    return _id_of(random_bits(64).to_bytes(8))


def _id_of(eight_bytes: bytes) -> str:
    return b2a_base64(eight_bytes, newline=False)[:11].decode()


def _digest(*parts: str) -> str:
    # The lengths keep ("a:b", "c") apart from ("a", "b:c").
    text = "".join([f"{len(part)}:{part}" for part in parts]).encode(errors="surrogatepass")
    return b2a_base64(hashlib.blake2b(text, digest_size=12).digest(), newline=False).decode()


def namespace_key(ns: str) -> str:
    return _digest(ns) if ns else ""


@lru_cache(maxsize=1024)
def checkpoint_key(ns: str, checkpoint_id: str) -> str:
    return "c" + _digest(ns, checkpoint_id)


def task_key(checkpoint: str, task_id: str) -> str:
    return "w" + _digest(checkpoint, task_id)


def is_task_key(word: str) -> bool:
    return word.startswith("w")


def transcript_key(ns: str, transcript_id: str) -> str:
    return "t" + _digest(ns, transcript_id)


@lru_cache(maxsize=1024)
def run_tag(run_id: str) -> str:
    return _digest(run_id)


def keyed_call_key(idempotency_key: str) -> str:
    return "i" + _digest(idempotency_key)


@lru_cache(maxsize=1024)
def channel_tag(channel: str) -> str:
    """Marks a reference with its channel. If two tags collide, a value is only kept longer."""
    return "@" + _digest(channel)[:4]


class IndexKeys(NamedTuple):
    """Lists the keys that a bucket's threads share, in the order in which scripts take them."""

    recent: str
    expiry: str
    names: str
    begun: str


class ThreadKeys(NamedTuple):
    """Lists the keys of a thread's bucket, then its own, in the order that scripts take them."""

    recent: str
    expiry: str
    names: str
    begun: str
    data: str
    order: str
    lock: str
    queue: str
    run_queue: str


class RunKeys(NamedTuple):
    """Lists the keys that scripts on background runs take after those of the thread."""

    runs: str
    events: str
    kept: str
    open_runs: str
    ended_runs: str


def index_keys(prefix: str, bucket: int) -> IndexKeys:
    return IndexKeys(*[f"{prefix}:{{{bucket}}}:{name}" for name in IndexKeys._fields])


def run_index_keys(prefix: str, bucket: int) -> tuple[str, str]:
    return f"{prefix}:{{{bucket}}}:open_runs", f"{prefix}:{{{bucket}}}:ended_runs"


def archive_keys(prefix: str, bucket: int) -> tuple[str, str]:
    """Names the keys that scripts on the archive take last."""
    return f"{prefix}:{{{bucket}}}:deadlines", f"{prefix}:{{{bucket}}}:purges"


def served_key(prefix: str) -> str:
    return f"{prefix}:{{0}}:served"


@lru_cache(maxsize=1024)
def graph_tag(name: str) -> str:
    return _digest(name)


class Thread:
    """Holds a thread's id, the escaped `name` that stands for it in Redis, and its keys."""

    __slots__ = ("_base", "bucket", "id", "keys", "name", "run_keys")

    def __init__(self, prefix: str, thread_id: str) -> None:
        self.id = thread_id
        self.name = escape(self.id)
        bucket = self.bucket = zlib.crc32(self.name.encode()) % BUCKETS
        base = self._base = f"{prefix}:{{{bucket}}}"
        # The lock's keys can outlive a deleted thread, so they do not spell out its id.
        anonymous = _digest(self.id)
        self.keys = ThreadKeys(
            *index_keys(prefix, bucket),
            data=f"{base}:data:{self.name}",
            order=f"{base}:order:{self.name}",
            lock=f"{base}:lock:{anonymous}",
            queue=f"{base}:queue:{anonymous}",
            run_queue=f"{base}:line:{anonymous}",
        )
        runs, events, kept = (f"{base}:{kind}:{anonymous}" for kind in ("runs", "events", "kept"))
        self.run_keys = RunKeys(runs, events, kept, *run_index_keys(prefix, bucket))

    def scratch_keys(self, scratch: str) -> tuple[str, str]:
        """Names a pair of keys in the thread's slot, for a copy on its way in or out."""
        base = f"{self._base}:scratch:{scratch}"
        return f"{base}:data", f"{base}:order"
