"""The user's serializer, and what may safely be assumed about it."""

import hashlib
from collections.abc import Sequence
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

_LONGEST_PRINT = 256

Typed = tuple[str, bytes]


class Serializer:
    def __init__(self, serde: SerializerProtocol) -> None:
        self.serde = serde
        self._inner = serde.serde if type(serde) is EncryptedSerializer else serde
        self.encrypts = isinstance(serde, EncryptedSerializer)
        self.is_standard = type(self._inner) is JsonPlusSerializer and not getattr(
            self._inner, "_custom_unpack_ext_hook", False
        )
        """A list comes back item for item, so it can be stored in pieces."""
        self.reader: object = (
            getattr(serde, "cipher", JsonPlusSerializer) if self.is_standard else serde
        )
        """The same for serializers that differ at most in their allowlist."""

    def load(self, stored: Sequence[Any]) -> Any:
        return self.serde.loads_typed((stored[0], stored[1]))

    def dump(self, value: Any) -> Typed:
        tag, data = self.serde.dumps_typed(value)
        return tag, bytes(data)

    def plain(self, value: Any) -> Typed:
        """The value before encryption, which is the same each time. Never store it."""
        tag, data = self._inner.dumps_typed(value)
        return tag, bytes(data)

    def for_storage(self, value: Any, plain: Typed) -> Typed:
        return plain if self._inner is self.serde else self.dump(value)


def print_of(plain: Typed) -> bytes:
    tag, data = plain
    if len(data) <= _LONGEST_PRINT:
        return b"=%s %s" % (tag.encode(), data)
    return b"#%s %s" % (tag.encode(), hashlib.sha256(data).digest())
