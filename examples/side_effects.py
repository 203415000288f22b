"""Charge an order once and mail its receipt at most once. docs/side-effects.md explains how.

    REDIS_URL=... python examples/side_effects.py

It keeps its ledger in `shop.db` in the working directory.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, Literal, TypedDict

from langchain_core.runnables import RunnableConfig
from langgraph.graph import START, StateGraph

from redis_saver import RedisSaver, exclusive, fencing_token

SCHEMA = """
CREATE TABLE IF NOT EXISTS fences (thread_id TEXT PRIMARY KEY, token BIGINT NOT NULL);
CREATE TABLE IF NOT EXISTS charges (key TEXT PRIMARY KEY, cents INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS emails (key TEXT PRIMARY KEY, status TEXT NOT NULL);
"""


class StaleHolderError(Exception):
    """A later run on this thread has already been to the database."""


@contextmanager
def transaction() -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect("shop.db")) as db, db:
        db.executescript(SCHEMA)
        yield db


@contextmanager
def fenced(config: RunnableConfig) -> Iterator[sqlite3.Connection]:
    """A transaction that shuts out every earlier holder of the thread's lock."""
    thread_id = str(config["configurable"]["thread_id"])
    with transaction() as db:
        accepted = db.execute(
            "INSERT INTO fences VALUES (?, ?) ON CONFLICT (thread_id) "
            "DO UPDATE SET token = excluded.token WHERE excluded.token >= fences.token",
            (thread_id, fencing_token(config)),
        ).rowcount
        if not accepted:
            raise StaleHolderError(thread_id)
        yield db


class Order(TypedDict, total=False):
    action: Literal["charge", "cancel"]
    order_id: str
    cents: int
    outcome: str
    email: str


def charge(state: Order, config: RunnableConfig) -> Order:
    key = f"charge:{state['order_id']}"
    with fenced(config) as db:
        db.execute(
            "INSERT INTO charges VALUES (?, ?) ON CONFLICT DO NOTHING", (key, state["cents"])
        )
        (cents,) = db.execute("SELECT cents FROM charges WHERE key = ?", (key,)).fetchone()
    if cents != state["cents"]:
        raise ValueError(f"{key} was already made, for another amount")
    return {"outcome": "paid"}


def cancel(state: Order, config: RunnableConfig) -> Order:
    key = f"charge:{state['order_id']}"
    # Fenced though it only reads: no earlier run can charge after this has said "cancelled".
    with fenced(config) as db:
        paid = db.execute("SELECT 1 FROM charges WHERE key = ?", (key,)).fetchone()
    return {"outcome": "paid" if paid else "cancelled"}


def deliver(text: str) -> None:
    print(text)  # Stands for a mail server, which knows neither keys nor tokens.


def mail_receipt(state: Order, config: RunnableConfig) -> Order:
    key = f"receipt:{state['order_id']}"
    with fenced(config) as db:
        if claim := db.execute("SELECT status FROM emails WHERE key = ?", (key,)).fetchone():
            return {"email": claim[0]}
        db.execute("INSERT INTO emails VALUES (?, 'unknown')", (key,))
    deliver(f"Receipt for {state['order_id']}")
    with transaction() as db:  # Not fenced: it is true whoever holds the lock by now.
        db.execute("UPDATE emails SET status = 'sent' WHERE key = ?", (key,))
    return {"email": "sent"}


def build(saver: RedisSaver, lease: float = 15) -> Any:
    builder = StateGraph(Order).add_sequence([charge, mail_receipt]).add_node(cancel)
    builder.add_conditional_edges(START, lambda state: state["action"])
    return exclusive(builder.compile(checkpointer=saver), lease=lease)


if __name__ == "__main__":
    with RedisSaver.from_conn_string(os.environ["REDIS_URL"]) as saver:
        graph = build(saver)
        config = {"configurable": {"thread_id": "user-1:checkout"}}
        order = {"action": "charge", "order_id": "order-7", "cents": 1200}
        for _ in range(2):  # The second run charges nothing and sends nothing.
            print(graph.invoke(order, config))
