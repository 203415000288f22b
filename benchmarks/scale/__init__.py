"""How costs grow with history, with the store, with the state and with parallel tasks."""

from ..bench import Bench
from . import history, scripts, sizes

PARTS = {
    "history": history.run,
    "scripts": scripts.run,
    "states": sizes.run_states,
    "tasks": sizes.run_tasks,
}


async def run(bench: Bench) -> None:
    for name in bench.chosen(PARTS):
        await PARTS[name](bench)
