"""Fault injection: by route, by count, period or chance, and before or after the state change."""

import asyncio
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from aiohttp import web

Kind = Literal[
    "error", "error-empty", "error-html", "error-echo", "reset", "hang", "slow", "redirect",
    "empty", "truncated", "not-json", "oversized", "without", "nulls",
]  # fmt: skip
_BODY_FAULTS = ("empty", "truncated", "not-json", "oversized", "without", "nulls")


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**53


_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "kind": (f"one of {', '.join(get_args(Kind))}", lambda it: it in get_args(Kind)),
    "containing": ("a string", lambda it: isinstance(it, str)),
    "after": ("true or false", lambda it: isinstance(it, bool)),
    "times": ("1 or more, or null", lambda it: it is None or (type(it) is int and it > 0)),
    "seconds": ("above 0, or null", lambda it: it is None or (is_number(it) and it > 0)),
    "chance": ("a number from 0 to 1", lambda it: is_number(it) and 0 <= it <= 1),
    "status": ("from 200 to 599", lambda it: type(it) is int and 200 <= it <= 599),
    "retry_after": ("1 or more, or null", lambda it: it is None or (type(it) is int and it > 0)),
    "delay": ("a number above 0", lambda it: is_number(it) and it > 0),
    "field": ("a string", lambda it: isinstance(it, str)),
}


@dataclass
class Fault:
    kind: Kind = "error"
    route: str = "*"
    """A route's name, as in the request log, or * for every route of the API."""
    containing: str = ""
    """Hit only requests whose path and query contain this, such as one zone's id."""
    after: bool = False
    """Apply the request, and break only its response. The kinds that alter a body always do."""
    times: int | None = 1
    """The number of requests to hit, or None for all."""
    seconds: float | None = None
    """The time for which the fault is active."""
    chance: float = 1
    status: int = 503
    retry_after: int | None = None
    delay: float = 1
    field: str = ""
    """The field that the kind "without" leaves out."""

    def __post_init__(self) -> None:
        for name, (rule, is_valid) in _RULES.items():
            if not is_valid(value := getattr(self, name)):
                raise ValueError(f"a fault's {name} must be {rule}, not {value!r}")
        self.after |= self.kind in _BODY_FAULTS


def random_faults(rate: float) -> list[Fault]:
    """Build transient faults that together hit this share of requests, half after the change."""
    kinds: dict[Kind, int] = {"error": 500, "error-html": 502, "error-echo": 429, "reset": 500}
    chance = 1 - (1 - rate) ** (1 / (2 * len(kinds)))
    return [
        Fault(kind, after=after, times=None, chance=chance, status=status)
        for kind, status in kinds.items()
        for after in (False, True)
    ]


class FaultSchedule:
    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._active: list[tuple[Fault, float]] = []

    def replace(self, faults: list[Fault], now: float) -> None:
        self._active = [(fault, now + (fault.seconds or float("inf"))) for fault in faults]

    def draw(self, route: str, target: str, now: float, *, by_wildcard: bool) -> Fault | None:
        names = (route, "*") if by_wildcard else (route,)
        for fault, until in self._active:
            applies = fault.route in names and fault.times != 0 and now < until
            if applies and fault.containing in target and self._random.random() < fault.chance:
                fault.times = fault.times and fault.times - 1
                return fault
        return None


async def inject(fault: Fault, request: web.Request, response: web.Response | None) -> web.Response:
    """Return the faulty response. `response` is the real one, if the request was applied."""
    text = (response and response.text) or ""
    match fault.kind:
        case "hang":
            await asyncio.Event().wait()
        case "reset" if request.transport:
            request.transport.abort()
        case "redirect":
            return web.Response(status=307, headers={"Location": "/elsewhere"})
        case kind if kind in _BODY_FAULTS:
            return web.Response(text=_corrupt(fault, text), content_type="application/json")
    bodies = {
        "error-empty": "",
        "error-html": "<html><h1>Bad Gateway</h1></html>",
        "error-echo": json.dumps({"message": f"{request.headers.get('Authorization')} {text}"}),
    }
    headers = {"Retry-After": str(fault.retry_after)} if fault.retry_after else {}
    body = bodies.get(fault.kind, '{"error": "simulated"}')
    return web.Response(status=fault.status, text=body, headers=headers)


def _corrupt(fault: Fault, text: str) -> str:
    if fault.kind in ("without", "nulls"):
        kept = {key: value or None for key, value in json.loads(text).items() if key != fault.field}
        return json.dumps(kept | {"aFieldFromTheFuture": None})
    if fault.kind == "oversized":
        return text + " " * 11 * 2**20
    return {"empty": "", "truncated": text[: len(text) // 2], "not-json": "OK"}[fault.kind]
