"""The results, each beside its goal."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median, quantiles

import matplotlib
from matplotlib.figure import Figure

from benchmarks.calls import Cost, with_store
from rewarm.cli import output


def ratio(costs: Sequence[float], beside: Sequence[float]) -> float:
    """Round by round, so that a slow moment counts against neither."""
    return median(one / other for one, other in zip(costs, beside, strict=True))


class Figures:
    def __init__(self) -> None:
        self.rows, self.costs = [], []

    def operations(self, rounds_by_name: Mapping[str, Sequence[Cost]], callers: int) -> None:
        """Microseconds for each: p50, p99, and the CPU of server and store together."""
        for name, rounds in rounds_by_name.items():
            cuts = quantiles(
                [each for one in rounds for each in one.latencies], n=100, method="inclusive"
            )
            self.costs.append((name, callers, cuts[49], cuts[98], median(with_store(rounds))))

    def draw(self, path: Path) -> None:
        matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "rewarm"}
        names = [f"{name} ({callers})" for name, callers, *_ in self.costs]
        ours = ["etcd" not in name and "Scan" not in name for name in names]
        figure = Figure(figsize=(8, 4), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(
            names,
            [each[-1] for each in self.costs],
            color=["C0" if each else "C7" for each in ours],
        )
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(
            xscale="log",
            xlabel="µs of CPU for one operation, server plus store (callers in brackets)",
        )
        axes.invert_yaxis()
        axes.margins(x=0.12)
        figure.savefig(path, metadata={"Date": None, "Creator": None})

    def ratio(
        self,
        what: str,
        costs: Sequence[float],
        beside: Sequence[float],
        goal: float | None = None,
        *,
        unit: str = "µs",
        at_least: bool = False,
    ) -> None:
        value = ratio(costs, beside)
        shown = f"{value:,.2f} ({median(costs):,.0f} / {median(beside):,.0f} {unit})"
        self.add(what, shown, goal, value, at_least=at_least)

    def add(
        self,
        what: str,
        shown: str,
        goal: float | None = None,
        value: float = 0,
        *,
        at_least: bool = False,
    ) -> None:
        verdict = ""
        if goal is not None:
            is_met = value >= goal if at_least else value <= goal
            verdict = f"{'>=' if at_least else '<='} {goal:g}: {'met' if is_met else 'MISSED'}"
        self.rows.append((what, shown, verdict))
        output.warn("  ".join(self.rows[-1]))
