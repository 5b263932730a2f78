"""The checks of `rewarm doctor`."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    check: str
    result: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    remedy: str = ""
