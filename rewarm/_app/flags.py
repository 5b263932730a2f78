"""Flag types that several programs use."""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal

from cyclopts import Parameter, Token, validators

from rewarm._setup_errors import SetupError
from rewarm._values import units


def _amount(metavar: str, parse: Callable[[str], float], show: Callable[..., str]) -> Parameter:
    def convert(_: type, tokens: Sequence[Token]) -> float:
        try:
            return parse(tokens[-1].value)
        except SetupError as error:
            # cyclopts adds the flag, variable or file that the value came from.
            raise ValueError(str(error)) from None

    def show_default(default: float | None) -> str | None:
        return show(default) if default else None

    return Parameter(converter=convert, metavar=metavar, show_default=show_default)


Seconds = Annotated[float, _amount("DURATION", units.parse_seconds, units.format_seconds)]
Retention = Annotated[float, _amount("DURATION", units.parse_retention, units.format_seconds)]
Bytes = Annotated[int, _amount("SIZE", units.parse_bytes, units.format_bytes)]
CpuMillis = Annotated[int, _amount("CPUS", units.parse_cpu_millis, units.format_cpus)]
Count = Annotated[int, Parameter(validator=validators.Number(gte=0, lt=2**31), metavar="N")]
Pairs = Annotated[tuple[str, ...], Parameter(metavar="KEY=VALUE")]
LogLevel = Literal["debug", "info", "warning", "error"]
SandboxClass = Literal["gvisor", "microvm", "container"]
