"""A chat API in which any worker can serve any request."""

import asyncio
import json
import logging
import os
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Annotated, Any, Literal

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Response
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from langchain_core.messages import AIMessageChunk
from langgraph.types import Command, Interrupt

import redis_saver as rs

from .agent import build_agent

USERS_BY_TOKEN: dict[str, str] = json.loads(os.environ["API_TOKENS"])
STATUSES: dict[type[Exception], int] = {  # A subclass comes before its base.
    rs.ThreadBusyError: 409,
    rs.RunCancelledError: 409,
    rs.AlreadyCompletedError: 410,
    rs.IdempotencyKeyReusedError: 422,
    rs.ConflictError: 412,
    rs.LimitExceededError: 429,
    rs.LeaseLostError: 503,
    rs.StorageUnavailableError: 503,
}

saver = rs.AsyncRedisSaver.from_conn_string(os.environ["REDIS_URL"])
agent = build_agent(saver)
turns: set[asyncio.Task[None]] = set()


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with saver:
        await saver.asetup()
        yield
        await asyncio.gather(*turns)  # Those whose clients have left.


app = FastAPI(lifespan=lifespan)


def describe(error: Exception) -> dict[str, Any]:
    """Names the error only: its text is for operators, and may hold a server's address."""
    status = next((code for kind, code in STATUSES.items() if isinstance(error, kind)), 500)
    if status >= 500:
        logging.getLogger(__name__).error("A request failed", exc_info=error)
    return {"status": status, "error": type(error).__name__}


@app.exception_handler(rs.RedisSaverError)
async def error_response(request: object, error: Exception) -> Response:
    body = describe(error)
    return JSONResponse(body, body["status"])


async def caller(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> str:
    """Put your own authentication here."""
    for token, user in USERS_BY_TOKEN.items():
        if secrets.compare_digest(token.encode(), bearer.credentials.encode()):
            return user
    raise HTTPException(401, headers={"WWW-Authenticate": "Bearer"})


async def own_thread(thread_id: str, user: Annotated[str, Depends(caller)]) -> str:
    """An id is not a permission. It is `<user>:<chat>`, and the user must be the caller."""
    if thread_id.rpartition(":")[0] != user:
        raise HTTPException(404)
    return thread_id


OwnThread = Annotated[str, Depends(own_thread)]


def view(values: dict[str, Any], interrupts: Sequence[Interrupt]) -> dict[str, Any]:
    return {
        "messages": [{"role": m.type, "text": m.text} for m in values.get("messages", [])],
        "pending": [action for i in interrupts for action in i.value["action_requests"]],
    }


async def read(thread_id: str) -> tuple[str, dict[str, Any]]:
    # The version first: a write in between then makes the ETag too old, which is safe.
    version = await saver.aversion(thread_id)
    state = await agent.aget_state({"configurable": {"thread_id": thread_id}})
    return f'"{version}"', view(state.values, state.interrupts)


async def stream_turn(input: Any, **configurable: str | None) -> Response:
    """Runs the turn as a task of its own, so that a slow or lost client cannot hold it up."""
    events: asyncio.Queue[tuple[str, Any]] = asyncio.Queue()

    async def run() -> None:
        try:
            async for part in agent.astream(
                input,
                {"configurable": configurable},
                stream_mode=["messages", "values"],
                durability="sync",  # A tool call is stored before the tool runs.
                version="v2",
            ):
                if part["type"] == "values":
                    result = view(part["data"], part["interrupts"])
                elif part["type"] == "messages":
                    chunk = part["data"][0]
                    if isinstance(chunk, AIMessageChunk) and chunk.text:
                        events.put_nowait(("token", chunk.text))
            events.put_nowait(("done", result))
        except Exception as error:
            events.put_nowait(("error", describe(error)))

    async def body(name: str, data: Any) -> AsyncIterator[str]:
        while True:
            yield f"event: {name}\ndata: {json.dumps(data)}\n\n"
            if name != "token":
                return
            name, data = await events.get()

    turns.add(task := asyncio.create_task(run()))
    task.add_done_callback(turns.discard)
    # The status line goes out with the first event, so until then an error can still set it.
    name, data = await events.get()
    if name == "error":
        return JSONResponse(data, data["status"])
    return StreamingResponse(body(name, data), media_type="text/event-stream")


@app.get("/threads/{thread_id}")
async def get_thread(thread_id: OwnThread) -> Response:
    etag, thread = await read(thread_id)
    return JSONResponse(thread, headers={"ETag": etag})


@app.post("/threads/{thread_id}/messages")
async def send(
    thread_id: OwnThread,
    text: Annotated[str, Body(min_length=1)],
    on_busy: Annotated[Literal["reject", "enqueue", "interrupt"], Body()] = "reject",
    idempotency_key: Annotated[str | None, Header(min_length=1)] = None,
) -> Response:
    input = {"messages": [{"role": "user", "content": text}]}
    return await stream_turn(
        input, thread_id=thread_id, on_busy=on_busy, idempotency_key=idempotency_key
    )


@app.post("/threads/{thread_id}/approve")
async def approve(
    thread_id: OwnThread,
    decision: Annotated[Literal["approve", "reject"], Body(embed=True)] = "approve",
    if_match: Annotated[str | None, Header()] = None,
) -> Response:
    if if_match is None:
        raise HTTPException(428, "Send the thread's ETag as If-Match.")
    etag, thread = await read(thread_id)
    if if_match != etag:
        raise HTTPException(412, "The thread has changed. Read it again.")
    if not thread["pending"]:
        raise HTTPException(409, "Nothing is waiting for approval.")
    answer = {"decisions": [{"type": decision} for _ in thread["pending"]]}
    # Two clicks can both get this far. `expected_version` is checked again under the lock.
    return await stream_turn(
        Command(resume=answer), thread_id=thread_id, expected_version=etag.strip('"')
    )


@app.post("/threads/{thread_id}/stop")
async def stop(thread_id: OwnThread) -> dict[str, bool]:
    return {"stopped": await saver.acancel(thread_id)}
