"""The name, metadata and secrets of a sandbox that was created through E2B's API.

A port's URL needs no token, so E2B's id is a secret. It has three parts: the sandbox's name, which
viewers see; a hash of its namespace; and a proof, which only the gateway's key can make.
"""

import hashlib
import hmac
import re
import secrets
from collections.abc import Mapping
from typing import NamedTuple, Self, TypedDict

from rewarm import v1 as pb
from rewarm._values.sandboxes import has_ended, is_suspended

PREFIX = "e2b-"
_NAME = re.compile(PREFIX + "[0-9a-f]{20}")
_ID = re.compile("([0-9a-f]{20})([0-9a-f]{4})[0-9a-f]{28}")
# A name starts with the milliseconds until this time, so that the newest sandbox sorts first.
_END_OF_TIME = 16**11 - 1

RESERVED_METADATA = "e2b/"
_TEMPLATE = "e2b/template"
_FLAGS = {"auto_pause": "e2b/auto-pause", "auto_resume": "e2b/auto-resume", "public": "e2b/public"}


class Options(NamedTuple):
    """The settings that Rewarm has no field for, and keeps in the sandbox's metadata."""

    template: str
    auto_pause: bool
    auto_resume: bool
    public: bool

    @classmethod
    def of(cls, sandbox: pb.Sandbox) -> Self:
        flags = {name: sandbox.metadata.get(key) == "true" for name, key in _FLAGS.items()}
        return cls(sandbox.metadata.get(_TEMPLATE, ""), **flags)

    def to_metadata(self) -> dict[str, str]:
        flags = {key: "true" for name, key in _FLAGS.items() if getattr(self, name)}
        return {_TEMPLATE: self.template} | flags


class Ref(TypedDict):
    sandbox_id: str
    sandbox_uid: str


class Secrets(NamedTuple):
    sandbox_id: str
    envd_token: str
    traffic_token: str

    @classmethod
    def derive(cls, seed: str, namespace: str, name: str) -> Self:
        """Derive the secrets from `seed`, a signature of the sandbox that no caller ever gets."""
        proof, envd, traffic = (
            hmac.digest(seed.encode(), use, "sha256").hex() for use in (b"id", b"envd", b"traffic")
        )
        return cls(
            name.removeprefix(PREFIX) + hash_namespace(namespace) + proof[:28], envd, traffic
        )


def is_equal(given: str, secret: str) -> bool:
    return given.isascii() and hmac.compare_digest(given, secret)


def new_name(now: float) -> str:
    return f"{PREFIX}{_END_OF_TIME - int(now * 1000):011x}{secrets.token_hex(5)[:9]}"


def start_time(name: str) -> float:
    return (_END_OF_TIME - int(name.removeprefix(PREFIX)[:11], 16)) / 1000


def hash_namespace(namespace: str) -> str:
    return hashlib.sha256(namespace.encode()).hexdigest()[:4]


def parse_id(sandbox_id: str) -> tuple[str, str]:
    """Return the name and the namespace's hash in E2B's id, or "" for both if it is malformed."""
    match = _ID.fullmatch(sandbox_id)
    return (PREFIX + match[1], match[2]) if match else ("", "")


def is_served(sandbox: pb.Sandbox) -> bool:
    """Return whether the sandbox was created through E2B's API, and has not been killed."""
    is_over = has_ended(sandbox) or sandbox.state == pb.SANDBOX_STATE_STOPPING
    return (
        bool(_NAME.fullmatch(sandbox.sandbox_id)) and _TEMPLATE in sandbox.metadata and not is_over
    )


def is_paused(sandbox: pb.Sandbox) -> bool:
    """Return whether E2B sees the sandbox as paused.

    A suspended sandbox whose timeout would still stop it, as after a drain, counts as running.
    """
    return is_suspended(sandbox) and sandbox.lifecycle.on_timeout == pb.TIMEOUT_ACTION_SUSPEND


def user_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in metadata.items() if not key.startswith(RESERVED_METADATA)}


def ref(sandbox: pb.Sandbox) -> Ref:
    """Return the fields by which a request names exactly this sandbox."""
    return {"sandbox_id": sandbox.sandbox_id, "sandbox_uid": sandbox.uid}
