"""The private names of LangGraph that this package needs. No other module imports one."""

# mypy: implicit-reexport
# ruff: noqa: F401

from typing import TYPE_CHECKING, Any

try:
    from langgraph._internal._config import ensure_config, merge_configs, recast_checkpoint_ns
    from langgraph._internal._constants import CONFIG_KEY_CHECKPOINTER as CHECKPOINTER
    from langgraph._internal._constants import CONFIG_KEY_RESUMING as RESUMING
    from langgraph._internal._constants import CONFIG_KEY_RUNTIME as RUNTIME
    from langgraph._internal._constants import CONFIG_KEY_STREAM_MESSAGES_V2 as IS_EVENT_STREAM
    from langgraph._internal._constants import CONFIG_KEY_TASK_ID as TASK_ID
    from langgraph._internal._constants import ERROR_SOURCE_NODE, NULL_TASK_ID, PULL, PUSH, RETURN
    from langgraph.checkpoint.serde.jsonplus import _msgpack_default as msgpack_default
    from langgraph.checkpoint.serde.jsonplus import _option as MSGPACK_OPTIONS
    from langgraph.checkpoint.serde.types import _DeltaSnapshot as DeltaSnapshot
    from langgraph.pregel._algo import _xxhash_str as hash_task_id
    from langgraph.pregel._loop import PregelLoop, SyncPregelLoop
except ImportError as error:
    # Guessing would let a run pass for a direct call, whose writes are not checked.
    raise ImportError(
        f"This langgraph has renamed something that redis-saver relies on ({error}). "
        "Upgrade redis-saver, or pin langgraph to an earlier version."
    ) from error

if TYPE_CHECKING:
    from langgraph.checkpoint.base import TranscriptConflictError
    from langgraph.checkpoint.serde.types import _Transcript as Transcript
    from langgraph.checkpoint.serde.types import _TranscriptEntry as TranscriptEntry
    from langgraph.checkpoint.serde.types import _TranscriptRef as TranscriptRef
    from langgraph.checkpoint.serde.types import _TranscriptWrite as TranscriptWrite
else:
    # Transcripts came after the oldest supported langgraph.
    from langgraph.checkpoint import base
    from langgraph.checkpoint.serde import types

    class _NeedsNewerLangGraph(Exception):
        def __init__(self, *args: Any) -> None:
            raise NotImplementedError("This thread has a transcript. Upgrade langgraph to read it.")

    TranscriptConflictError = getattr(base, "TranscriptConflictError", _NeedsNewerLangGraph)
    Transcript = getattr(types, "_Transcript", _NeedsNewerLangGraph)
    TranscriptEntry = getattr(types, "_TranscriptEntry", _NeedsNewerLangGraph)
    TranscriptRef = getattr(types, "_TranscriptRef", _NeedsNewerLangGraph)
    TranscriptWrite = getattr(types, "_TranscriptWrite", _NeedsNewerLangGraph)
