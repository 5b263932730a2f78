"""Measure the figures of docs/benchmarks.md."""

import asyncio
import tempfile
from pathlib import Path
from typing import Literal, get_args

import cyclopts

from benchmarks import admission, restore, scheduling, thunder, verdicts
from benchmarks.figures import Figures
from rewarm.cli import output

Suite = Literal["scheduling", "thunder", "restore", "verdicts", "admission"]


def main(
    *suites: Suite, workers: int = 100_000, snapshots: int = 1_000_000, qemu: bool = False
) -> None:
    """Run nothing else meanwhile. Those with sandboxes need root.

    Args:
        suites: Default: all.
        workers: The size of the large fleet.
        snapshots: The size of the large catalogue.
        qemu: Add three emulated CPU models to the verdicts, which is slow.
    """
    figures = Figures()
    for suite in suites or get_args(Suite):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            match suite:
                case "scheduling":
                    asyncio.run(scheduling.measure(figures, folder, workers, snapshots))
                case "thunder":
                    asyncio.run(thunder.measure(figures, folder))
                case "restore":
                    restore.measure(figures, folder)
                case "verdicts":
                    verdicts.measure(figures, folder, qemu)
                case "admission":
                    admission.measure(figures, folder)
    output.table(("FIGURE", "MEASURED", "GOAL"), figures.rows)


if __name__ == "__main__":
    cyclopts.run(main)
