"""The results, each beside its goal."""

from collections.abc import Sequence
from statistics import median

from rewarm.cli import output


def ratio(costs: Sequence[float], beside: Sequence[float]) -> float:
    """Round by round, so that a slow moment counts against neither."""
    return median(one / other for one, other in zip(costs, beside, strict=True))


class Figures:
    def __init__(self) -> None:
        self.rows = []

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
