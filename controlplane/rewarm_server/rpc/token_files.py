"""Tokens that the server is given in files. They need no store, and so outlive its loss."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from rewarm import v1 as pb
from rewarm._system import files
from rewarm._values import tokens
from rewarm._values.text import quote
from rewarm.errors import InvalidArgument, SetupError
from rewarm_server import validation
from rewarm_server.access.caller import ROOT, Caller

_KEYS = {"role", "namespace", "pool", "subject_id", "secret", "secret_sha256"}
_SECRET = re.compile(r"[!-~]{16,1024}")
_SECRET_RULE = "must be 16 to 1,024 ASCII characters, without spaces"


def root_token(data_dir: Path) -> dict[bytes, Caller]:
    """The root admin's, which the first start writes."""
    path = data_dir / tokens.ADMIN_TOKEN_FILE
    if not path.exists():
        files.write_text(path, tokens.new_secret() + "\n", files.SECRET, keep_existing=True)
    secret = files.read_secret(path, "the admin token")
    if not _SECRET.fullmatch(secret):
        raise SetupError(f"the admin token in {path} {_SECRET_RULE}")
    return {tokens.digest(secret): ROOT}


def static_tokens(paths: Iterable[Path], default_namespace: str) -> dict[bytes, Caller]:
    found: dict[bytes, Caller] = {}
    for where, entry in _entries(paths):
        try:
            digest = _digest(entry)
            caller = _caller(entry, f"static-{digest.hex()[:8]}", default_namespace)
        except (ValueError, InvalidArgument) as error:
            raise SetupError(f"{where}: {error}") from None
        if found.setdefault(digest, caller) != caller:
            raise SetupError(f"{where}: an earlier token has the same secret")
    return found


def _entries(paths: Iterable[Path]) -> Iterator[tuple[str, dict[str, str]]]:
    for path in paths:
        document = {
            key.lower(): value for key, value in files.read_toml(path, "the tokens file").items()
        }
        tables = document.pop("tokens", [])
        if document or not isinstance(tables, list):
            raise SetupError(f"the tokens file {path} must hold only [[tokens]] tables")
        for number, table in enumerate(tables, 1):
            where = f"token {number} in {path}"
            if not isinstance(table, dict) or not all(
                isinstance(each, str) for each in table.values()
            ):
                raise SetupError(f"{where}: must be a table of quoted values")
            entry = {key.lower().replace("-", "_"): value.strip() for key, value in table.items()}
            if unknown := sorted(entry.keys() - _KEYS):
                known = ", ".join(sorted(_KEYS))
                raise SetupError(f"{where}: unknown key {quote(unknown[0])}; the keys are {known}")
            yield where, entry


def _digest(entry: dict[str, str]) -> bytes:
    if ("secret" in entry) == ("secret_sha256" in entry):
        raise ValueError("needs one of secret and secret_sha256")
    if "secret" in entry:
        if not _SECRET.fullmatch(entry["secret"]):
            raise ValueError(f"secret {_SECRET_RULE}")
        return tokens.digest(entry["secret"])
    if not re.fullmatch(r"[0-9a-fA-F]{64}", entry["secret_sha256"]):
        raise ValueError("secret_sha256 must be 64 hex digits")
    return bytes.fromhex(entry["secret_sha256"])


def _caller(entry: dict[str, str], token_id: str, default_namespace: str) -> Caller:
    role = f"ROLE_{entry.get('role', '').upper()}"
    if role not in set(pb.Role.keys()) - {"ROLE_UNSPECIFIED"}:
        raise ValueError("role must be admin, viewer, scheduler, worker or agent")
    # The same rules as for an issued token.
    grant = pb.IssueTokenRequest(
        role=pb.Role.Value(role), pool=entry.get("pool", ""), subject_id=entry.get("subject_id", "")
    )
    validation.check(grant)
    if (namespace := entry.get("namespace", default_namespace)) == "*":
        if grant.role != pb.ROLE_VIEWER:
            raise ValueError('only a viewer may have the namespace "*"')
        return Caller(token_id, grant.role)
    validation.check_id("namespace", namespace)
    return Caller(token_id, grant.role, namespace, grant.pool, grant.subject_id)
