"""Measures the figures in docs/benchmarks.md."""

import asyncio
import tempfile
from pathlib import Path
from typing import Literal, get_args

import cyclopts

from benchmarks import (
    admission,
    cli,
    coverage,
    gateway,
    guest,
    microvms,
    move,
    page,
    released,
    restore,
    scale,
    scheduling,
    soak,
    store,
    suspended,
    templates,
    thunder,
    verdicts,
)
from benchmarks.figures import Figures
from rewarm.cli import output

Suite = Literal[
    "scale",
    "released",
    "scheduling",
    "templates",
    "coverage",
    "page",
    "cli",
    "thunder",
    "restore",
    "guest",
    "microvms",
    "microvm-verdicts",
    "move",
    "gateway",
    "store",
    "suspended",
    "verdicts",
    "admission",
    "soak",
]


def main(
    *suites: Suite,
    workers: int = 100_000,
    snapshots: int = 1_000_000,
    sandboxes: int = 5000,
    qemu: bool = False,
    chart: Path = Path("docs/benchmarks.svg"),
) -> None:
    """Run the benchmarks. Keep the machine otherwise idle. Suites with sandboxes need root.

    Args:
        suites: The suites to run. Default: all.
        workers: The size of the large fleet.
        snapshots: The size of the large catalogue.
        sandboxes: The number of sandboxes that the soak runs.
        qemu: Add three emulated CPU models to the verdicts, which is slow.
        chart: Where the suite "scale" draws its chart.
    """
    figures = Figures()
    runners = {
        "scale": lambda folder: asyncio.run(scale.measure(figures, folder, workers)),
        "released": lambda folder: asyncio.run(released.measure(figures, folder, workers)),
        "scheduling": lambda folder: asyncio.run(
            scheduling.measure(figures, folder, workers, snapshots)
        ),
        "templates": lambda folder: asyncio.run(templates.measure(figures, folder, workers)),
        "coverage": lambda folder: asyncio.run(coverage.measure(figures, folder)),
        "page": lambda folder: asyncio.run(page.measure(figures, folder, workers)),
        "cli": lambda _: cli.measure(figures),
        "thunder": lambda folder: asyncio.run(thunder.measure(figures, folder)),
        "restore": lambda folder: restore.measure(figures, folder),
        "guest": lambda folder: guest.measure(figures, folder),
        "microvms": lambda folder: microvms.measure(figures, folder),
        "microvm-verdicts": lambda folder: microvms.measure_verdicts(figures, folder / "hosts"),
        "move": lambda folder: move.measure(figures, folder),
        "gateway": lambda folder: gateway.measure(figures, folder),
        "store": lambda folder: store.measure(figures, folder),
        "suspended": lambda folder: asyncio.run(suspended.measure(figures, folder)),
        "verdicts": lambda folder: verdicts.measure(figures, folder, qemu),
        "admission": lambda folder: admission.measure(figures, folder),
        "soak": lambda folder: soak.measure(figures, folder, sandboxes),
    }
    for suite in suites or get_args(Suite):
        with tempfile.TemporaryDirectory() as name:
            runners[suite](Path(name))
    output.table(("FIGURE", "MEASURED", "GOAL"), figures.rows)
    if figures.costs:
        rows = ((name, *(f"{value:,.0f}" for value in numbers)) for name, *numbers in figures.costs)
        output.table(("OPERATION", "CALLERS", "P50 µs", "P99 µs", "CPU µs"), rows)
        figures.draw(chart)


if __name__ == "__main__":
    cyclopts.run(main)
