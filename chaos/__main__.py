"""Run workers on shared threads under faults, and check that no acknowledged turn is lost."""

import argparse
import math
import os
import platform
import shutil
import signal
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from chaos import report
from chaos.faults import FAULTS
from chaos.run import run
from chaos.sabotage import SAFEGUARDS
from chaos.setups import SETUPS


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    add = parser.add_argument
    add("--short", action="store_true", help="450 turns, and each fault once on each set-up")
    add("--seed", type=int, default=1, help="of the requests and the faults (default: 1)")
    add("--turns", type=_count, help="least acknowledged turns, in all (default: 10000)")
    add("--faults", type=_count, help="least faults, in all (default: 100)")
    add("--setup", choices=SETUPS, action="append", help="may be repeated (default: all)")
    add("--without", choices=SAFEGUARDS, help="take a safeguard out, to see the checker fail")
    arguments = parser.parse_args()
    if arguments.turns == 0:
        parser.error("--turns must be at least 1")
    return arguments


def main() -> int:
    arguments = _arguments()
    # Unwinds like Ctrl-C, so that workers and servers are ended.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    names = list(dict.fromkeys(arguments.setup or SETUPS))
    turns = math.ceil((arguments.turns or (450 if arguments.short else 10_000)) / len(names))
    directory = Path(tempfile.mkdtemp(prefix="chaos-"))
    results = []
    for name in names:
        faults = math.ceil((100 if arguments.faults is None else arguments.faults) / len(names))
        if arguments.short and arguments.faults is None:
            faults = len(FAULTS[name])
        print(f"{name}: {turns} turns, {faults} faults, logs in {directory}", file=sys.stderr)
        settings = {"seed": arguments.seed, "without": arguments.without}
        results.append(run(name, directory / name, turns=turns, faults=faults, **settings))
        for line in report.problems(results[-1]):
            print(line, file=sys.stderr)
    print(
        f"Seed {arguments.seed}; {results[0].server}, langgraph {version('langgraph')}, "
        f"redis-py {version('redis')}, Python {platform.python_version()}; "
        f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}.\n"
    )
    print(report.table(results))
    if any(result.verdict.problems for result in results):
        print(f"\nFAILED. The logs are kept in {directory}", file=sys.stderr)
        return 1
    shutil.rmtree(directory)
    return 0


if __name__ == "__main__":
    sys.exit(main())
