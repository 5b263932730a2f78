"""The file that holds a sandbox's env, in its folder and in a snapshot: NAME=VALUE ended by NUL."""

from collections.abc import Iterable, Mapping

NAME = "environment"


def encode(env: Mapping[str, str]) -> bytes:
    return "".join(f"{name}={value}\0" for name, value in sorted(env.items())).encode()


def decode(encoded: bytes) -> dict[str, str]:
    return parse(filter(None, encoded.decode().split("\0")))


def parse(entries: Iterable[str]) -> dict[str, str]:
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}
