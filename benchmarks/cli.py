"""Measures how long the programs take to start."""

import subprocess
import time
from collections.abc import Mapping, Sequence
from statistics import median

from benchmarks.figures import Figures
from rewarm._app.settings import walk
from rewarm.cli.main import app
from tests.support.processes import BIN

ROUNDS = 7


def seconds(words: Sequence[str], rounds: int, env: Mapping[str, str] | None = None) -> float:
    """Return a command's median wall time."""
    times = []
    for _ in range(rounds):
        start = time.monotonic()
        subprocess.run([BIN / words[0], *words[1:]], stdout=subprocess.DEVNULL, env=env, check=True)
        times.append(time.monotonic() - start)
    return median(times)


def measure(figures: Figures) -> None:
    daemons = [(f"rewarm-{name}",) for name in ("server", "worker", "agent")]
    commands = [*(words for words, _ in walk(app, "rewarm")), *daemons]
    # Alternate between the commands, so that noise affects them all alike.
    rounds = [[seconds([*words, "--help"], 1) for words in commands] for _ in range(ROUNDS)]
    times = dict(zip(map(" ".join, commands), map(median, zip(*rounds, strict=True)), strict=True))
    for name in ("rewarm", max(times, key=times.__getitem__)):
        figures.add(f"{name} --help", f"{times[name]:.2f} s", 0.3, times[name])
    figures.add(f"The median of all {len(times)}", f"{median(times.values()):.2f} s")
