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
from typing import Literal, get_args

import cyclopts

from tests.chaos import checker, effort, run
from tests.chaos.real import checker as real_checker
from tests.chaos.real import effort as real_effort
from tests.chaos.real import run as real_run
from tests.support.sandboxes import make_rootfs

Name = Literal["redis", "disk", "workers"]


def main(
    *,
    seed: int = 1,
    seconds: float = 120,
    plant: tuple[str, ...] = (),
    act: tuple[Name, ...] = get_args(Name),
) -> int:
    """Break a control plane and its workers under load, and check the history.

    Exits with 1 on a violation.

    Parameters
    ----------
    seed
        Chooses the requests, and the faults' order and targets.
    seconds
        Start rounds of faults for this long in each act, and a tenth as long on the small disk.
    plant
        A bug to patch into the servers, from planted/sitecustomize.py. Repeatable.
    act
        Play only this act. Repeatable.
    """
    # The workers would warn of each fault, and SIGTERM must clear up as Ctrl-C does.
    logging.getLogger("rewarm").setLevel(logging.ERROR)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    folder = Path(tempfile.mkdtemp(prefix="rewarm-chaos-"))
    print(f"Seed {seed}. Logs and histories stay in {folder} if it fails.", flush=True)
    passed = True
    for name in act:
        if name != "redis" and os.geteuid():
            print(f'\nThe act "{name}" was NOT played: it needs root.')
            passed &= not os.environ.get("CI")
        else:
            passed &= _play(name, folder / name, seed, seconds, plant)
    if passed:
        shutil.rmtree(folder)
    return int(not passed)


def _play(name, folder, seed, seconds, planted):
    if name == "workers":
        rootfs = make_rootfs(folder / "rootfs", shutil.which("busybox-static"))
        history = asyncio.run(real_run.on_redis(folder, rootfs, seed, seconds, planted))
        return _judge(name, history, real_effort.tally(history), real_checker.check(history))
    if name == "redis":
        history = asyncio.run(run.on_redis(folder, seed, seconds, planted))
    else:
        history = asyncio.run(run.on_a_small_disk(folder, seed, seconds / 10, planted))
    times = checker.recovery_times(history)
    return _judge(name, history, effort.tally(history), checker.check(history), list(times))


def _judge(name, history, tallied, violations, recovery_times=()):
    print(f"\n{name}: {len(history):,} events in {history[-1].end - history[0].end:.0f} s")
    for what, (count, _) in tallied.items():
        print(f"{count:>8,} {what}")
    if recovery_times:
        print(f"{max(recovery_times):>8.1f} s until the fleet was whole, at worst")
    shown = Counter()
    for kind, detail in violations + effort.shortfalls(tallied):
        shown[kind] += 1
        if shown[kind] <= 3:
            print(f"{kind}: {detail}")
    print(f"FAILED: {dict(shown)}" if shown else "Passed.", flush=True)
    return not shown


if __name__ == "__main__":
    sys.exit(cyclopts.run(main))
