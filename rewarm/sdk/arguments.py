"""Converts the SDK's arguments to the API's fields, and names one that has the wrong type."""

import os
from collections.abc import Iterable
from typing import TypeAlias

from google.protobuf.duration_pb2 import Duration

from rewarm._values import times

AnyPath: TypeAlias = str | os.PathLike[str]


def to_user(user: str | int | None) -> str:
    if user is None:
        return ""
    if isinstance(user, bool) or not isinstance(user, str | int):
        raise TypeError(f"user must be a string or a number, not {type(user).__name__}")
    return str(user)


def to_strings(name: str, values: Iterable[AnyPath]) -> list[str]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{name} takes a list of strings, not one {type(values).__name__}")
    return [to_path(f"{name}[{index}]", value) for index, value in enumerate(values)]


def to_path(name: str, value: AnyPath) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a string or a path, not {type(value).__name__}")
    return os.fspath(value)


def to_command(words: Iterable[AnyPath]) -> list[str]:
    try:
        return to_strings("command", words)
    except TypeError as error:
        raise TypeError(f'{error}; pass the words as strings, as in run("ls", "-l")') from None


def to_duration(name: str, seconds: float | None) -> Duration | None:
    try:
        return None if seconds is None else times.duration(seconds)
    except TypeError:
        kind = type(seconds).__name__
        raise TypeError(f"{name} must be a number of seconds, not {kind}") from None
