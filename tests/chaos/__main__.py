"""python -m tests.chaos --seed 1 --seconds 120"""

import asyncio
import logging
import os
import shutil
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

import cyclopts

from tests.chaos import checker, effort, run


def main(*, seed: int = 1, seconds: float = 120, plant: tuple[str, ...] = ()) -> int:
    """Break a control plane under load, and check the history. Exits with 1 on a violation.

    Parameters
    ----------
    seed
        Chooses the requests, and the faults' order and targets.
    seconds
        Start rounds of faults for this long on Redis, and a tenth as long on a small disk.
    plant
        A bug to patch into the servers, from planted/sitecustomize.py. Repeatable.
    """
    # The workers would warn of each fault, and SIGTERM must clear up as Ctrl-C does.
    logging.getLogger("rewarm").setLevel(logging.ERROR)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    folder = Path(tempfile.mkdtemp(prefix="rewarm-chaos-"))
    print(f"Seed {seed}. Logs and histories stay in {folder} if it fails.", flush=True)
    passed = _judge("Redis", asyncio.run(run.on_redis(folder / "redis", seed, seconds, plant)))
    if os.geteuid():
        print("The full disk was NOT tried: its tmpfs needs root.")
        passed &= not os.environ.get("CI")
    else:
        act = run.on_a_small_disk(folder / "disk", seed, seconds / 10, plant)
        passed &= _judge("A small disk", asyncio.run(act))
    if passed:
        shutil.rmtree(folder)
    return int(not passed)


def _judge(title, history):
    print(f"\n{title}: {len(history):,} events in {history[-1].end - history[0].end:.0f} s")
    for what, (count, _) in effort.tally(history).items():
        print(f"{count:>8,} {what}")
    if times := list(checker.recovery_times(history)):
        print(f"{max(times):>8.1f} s until the fleet was whole, at worst")
    violations, shown = checker.check(history) + effort.shortfalls(history), Counter()
    for kind, detail in violations:
        shown[kind] += 1
        if shown[kind] <= 3:
            print(f"{kind}: {detail}")
    print(f"FAILED: {dict(shown)}" if violations else "Passed.", flush=True)
    return not violations


if __name__ == "__main__":
    sys.exit(cyclopts.run(main))
