"""Amounts as people write them: 0.5 CPUs, 512Mi, 90s."""

import re
from collections.abc import Iterable, Mapping
from decimal import ROUND_CEILING, Decimal

from rewarm._setup_errors import UsageError
from rewarm._values.text import quote

_NUMBER = r"([0-9]{1,19}(?:\.[0-9]{0,9})?|\.[0-9]{1,9})\s*([a-zA-Z]*)"
_BYTES = {"": 1, "b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgtp", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_SECONDS: dict[str, int | Decimal] = {"": 1, "ms": Decimal("0.001"), "s": 1, "m": 60, "h": 3600}
_SECONDS |= {"d": 86_400, "sec": 1, "min": 60, "w": 7 * 86_400}


def parse_cpu_millis(text: str) -> int:
    return _round_up(_parse(text, {"": 1000, "m": 1}, "a number of CPUs, such as 2, 0.5 or 500m"))


def parse_bytes(text: str) -> int:
    return _round_up(_parse(text, _BYTES, "a size, such as 512Mi, 2G or 1048576"))


def parse_seconds(text: str) -> float:
    """Parse a duration. A bare number is seconds, and parts with units add up, as in 1h30m."""
    expected = "a duration, such as 90s, 15m, 1h30m or 7d"
    if len(text) > 100 or not re.fullmatch(r"([0-9.]+\s*[a-zA-Z]+\s*){2,}", text.strip()):
        return float(_parse(text, _SECONDS, expected))
    parts = re.findall(r"[0-9.]+\s*[a-zA-Z]+", text)
    return float(_check_range(text, sum(_parse(part, _SECONDS, expected) for part in parts)))


def parse_retention(text: str) -> float:
    """Parse the time until data is deleted. A unit is required, since 7 may be meant as days."""
    seconds = parse_seconds(text)
    if not text.strip()[-1].isalpha():
        raise UsageError(f"{quote(text)} needs a unit, as in 90s, 12h or 7d")
    return seconds


def parse_pairs(flag: str, pairs: Iterable[str]) -> dict[str, str]:
    result: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not key or not equals:
            raise UsageError(f"{flag} takes KEY=VALUE, not {quote(pair)}")
        if result.setdefault(key, value) != value:
            raise UsageError(f"{flag} has two values for {quote(key)}")
    return result


def format_cpus(millis: int) -> str:
    return f"{millis / 1000:.15g}"


def format_bytes(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 5)
    return f"{round(size / 1024**power, 1):g}{('', 'Ki', 'Mi', 'Gi', 'Ti', 'Pi')[power]}"


def format_seconds(seconds: float) -> str:
    """Format a duration in the largest unit that leaves no fraction."""
    unit = next((name for name in "dhm" if seconds and not seconds % int(_SECONDS[name])), "s")
    return f"{seconds / int(_SECONDS[unit]):.12g}{unit}"


def _parse(text: str, units: Mapping[str, int | Decimal], expected: str) -> Decimal:
    match = re.fullmatch(_NUMBER, text.strip())
    # A capital M is rejected except in sizes, since its writer may mean mega or months.
    if not match or match[2].lower() not in units or (match[2] == "M" and units is not _BYTES):
        raise UsageError(f"{quote(text)} is not {expected}")
    return _check_range(text, Decimal(match[1]) * units[match[2].lower()])


def _check_range(text: str, amount: Decimal | int) -> Decimal:
    # The margin below 2**63 keeps rounding up from overflowing.
    if amount >= 2**63 - 2**10:
        raise UsageError(f"{quote(text)} is too large")
    return Decimal(amount)


def _round_up(amount: Decimal) -> int:
    return int(amount.to_integral_value(ROUND_CEILING))
