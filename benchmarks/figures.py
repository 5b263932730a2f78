"""Collects the results, and compares each with its goal."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median, quantiles

import matplotlib
from matplotlib.figure import Figure

from benchmarks.calls import Cost, total_cpu
from rewarm.cli import output


def ratio(costs: Sequence[float], baseline: Sequence[float]) -> float:
    """Return the median of the rounds' ratios, so that noise affects both sides alike."""
    return median(cost / base for cost, base in zip(costs, baseline, strict=True))


class Figures:
    def __init__(self) -> None:
        self.rows, self.costs = [], []

    def operations(self, rounds_by_name: Mapping[str, Sequence[Cost]], callers: int) -> None:
        """Record each operation's p50, p99 and total CPU, in microseconds."""
        for name, rounds in rounds_by_name.items():
            latencies = [latency for cost in rounds for latency in cost.latencies]
            percentiles = quantiles(latencies, n=100, method="inclusive")
            p50, p99 = percentiles[49], percentiles[98]
            self.costs.append((name, callers, p50, p99, median(total_cpu(rounds))))

    def draw(self, path: Path) -> None:
        matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "rewarm"}
        names = [f"{name} ({callers})" for name, callers, *_ in self.costs]
        rewarm_rows = ["etcd" not in name and "Scan" not in name for name in names]
        figure = Figure(figsize=(8, 4), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(
            names,
            [cost[-1] for cost in self.costs],
            color=["C0" if is_rewarm else "C7" for is_rewarm in rewarm_rows],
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
        title: str,
        costs: Sequence[float],
        baseline: Sequence[float],
        goal: float | None = None,
        *,
        unit: str = "µs",
        at_least: bool = False,
    ) -> None:
        value = ratio(costs, baseline)
        text = f"{value:,.2f} ({median(costs):,.0f} / {median(baseline):,.0f} {unit})"
        self.add(title, text, goal, value, at_least=at_least)

    def add(
        self,
        title: str,
        text: str,
        goal: float | None = None,
        value: float = 0,
        *,
        at_least: bool = False,
    ) -> None:
        verdict = ""
        if goal is not None:
            is_met = value >= goal if at_least else value <= goal
            verdict = f"{'>=' if at_least else '<='} {goal:g}: {'met' if is_met else 'MISSED'}"
        self.rows.append((title, text, verdict))
        output.warn("  ".join(self.rows[-1]))
