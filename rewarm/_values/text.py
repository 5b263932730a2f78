"""Untrusted text, made safe and short enough for messages and terminals."""

import json
import re
from collections.abc import Sequence
from typing import Any

# In IMAGE@sha256:DIGEST, the @ does not end a password. In PASSWORD@sha256:6379, a host, it does.
_DIGEST = r"sha\d+:(?!\d{1,5}\b)"
_CREDENTIALS = re.compile(
    rf"(?<=://)\S*@(?!{_DIGEST})|(?<=password=)[^&\s]*|(?<=rewarm_)[0-9a-f]{{64}}", re.IGNORECASE
)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def quote(text: str) -> str:
    """Quote, escape and shorten text. The limit leaves a prefixed SHA-256 digest whole."""
    return printable(json.dumps(shorten(text, 100), ensure_ascii=False))


def unquote(text: str) -> str:
    """Remove one pair of quotes around the whole text. A list such as "a", "b" stays as it is."""
    if len(text) < 2 or (mark := text[0]) not in "\"'" or text[-1] != mark:
        return text
    closes_early = re.match(rf"{mark}(?:\\.|[^{mark}\\])*{mark}[\s,;]", text)
    return text if closes_early else text[1:-1]


def split_list(text: str) -> list[str]:
    """Split a list of words, such as ids or addresses, at commas, semicolons and spaces."""
    return re.findall(r"[^\s,;]+", text)


def format_list(items: Sequence[str], limit: int) -> str:
    """Join the first `limit` items, and say how many are left out."""
    shown = ", ".join(shorten(item, 100) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


def printable(text: str) -> str:
    """Escape control characters, so that the text cannot control a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def is_utf8(text: str) -> bool:
    """Return whether text from the operating system has no escaped bytes, and so can be sent."""
    return not any("\ud800" <= char <= "\udfff" for char in text)


def redact_secrets(text: str) -> str:
    """Replace the passwords in URLs, and Rewarm's tokens, with ***."""
    return _CREDENTIALS.sub(lambda match: "***@" if match[0].endswith("@") else "***", text)


def count(number: int, noun: str) -> str:
    """Format a number with its noun, as in "1 worker" or "1,200 sandboxes"."""
    plural = f"{noun}es" if noun.endswith("x") else f"{noun}s"
    return f"{number:,} {noun if number == 1 else plural}"


def format_enum(kind: Any, value: int) -> str:
    """Format an enum value without its prefix: WORKER_STATE_READY becomes "ready"."""
    name: str = kind.Name(value).lower()
    return name.removeprefix(f"{snake_case(kind.DESCRIPTOR.name)}_").replace("_", "-")


def parse_enum(kind: Any, word: str | None) -> Any:
    """Return the enum value that `format_enum` shows as `word`, or UNSPECIFIED for None."""
    name = f"{snake_case(kind.DESCRIPTOR.name)}_{word or 'unspecified'}"
    return kind.Value(name.upper().replace("-", "_"))


def snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()
