"""A saver that does no work, so that a run on it costs only what LangGraph itself costs."""

from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)


class FloorSaver(BaseCheckpointSaver[int]):
    """Keeps a reference to each thread's latest checkpoint, and drops everything else."""

    def __init__(self) -> None:
        super().__init__()
        self._latest: dict[str, CheckpointTuple] = {}

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._latest.get(config["configurable"]["thread_id"])

    def put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata, *_: Any
    ) -> RunnableConfig:
        thread_id = config["configurable"]["thread_id"]
        address = {"thread_id": thread_id, "checkpoint_ns": "", "checkpoint_id": checkpoint["id"]}
        stored: RunnableConfig = {"configurable": address}
        self._latest[thread_id] = CheckpointTuple(stored, checkpoint, metadata, None, [])
        return stored

    def put_writes(self, *_: Any, **__: Any) -> None:
        pass

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self.get_tuple(config)

    async def aput(self, *args: Any) -> RunnableConfig:
        return self.put(*args)

    async def aput_writes(self, *_: Any, **__: Any) -> None:
        pass
