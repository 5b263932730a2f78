"""From a call's headers to its caller and namespace, or a refusal."""

from collections.abc import Mapping

from rewarm import v1 as pb
from rewarm._rpc.request_ids import Headers
from rewarm._values import tokens
from rewarm.client.channel import NAMESPACE_HEADER
from rewarm.errors import PermissionDenied, Unauthenticated
from rewarm_server import validation
from rewarm_server.access.caller import ANONYMOUS, Caller
from rewarm_server.access.directory import DEFAULT_NAMESPACE, Directory
from rewarm_server.rpc.rules import RULES
from rewarm_server.store.mirror import Mirror


class Authenticator:
    def __init__(
        self, directory: Mirror[Directory], from_files: Mapping[bytes, Caller] | None, only: str
    ) -> None:
        """No `from_files` turns authentication off. `only` confines the server to a namespace."""
        self._directory = directory
        self._from_files = from_files
        self._only = only

    async def admit(self, headers: Headers, rpc: str) -> tuple[Caller, str]:
        caller = await self._identify(_header(headers, "authorization"))
        rule = RULES.get(rpc)
        if rule is None or (caller.role != pb.ROLE_ADMIN and caller.role not in rule.roles):
            message = f"a token of the role {caller.role_name} may not call {rpc}"
            raise PermissionDenied("ROLE_NOT_ALLOWED", message)
        return caller, namespace_of(caller, _header(headers, NAMESPACE_HEADER), self._only)

    def recheck(self, headers: Headers) -> None:
        """Raise if an admitted token is known to have ended. This never waits for the store."""
        if self._from_files is not None:
            digest = tokens.digest(_secret(_header(headers, "authorization")))
            if digest not in self._from_files:
                self._issued(digest)

    async def _identify(self, credentials: str) -> Caller:
        if self._from_files is None:
            return ANONYMOUS
        digest = tokens.digest(secret := _secret(credentials))
        if caller := self._from_files.get(digest):
            return caller
        if digest not in (await self._directory.recent()).callers and tokens.could_be_issued(
            secret
        ):
            # Another replica may have issued it a moment ago.
            await self._directory.latest()
        return self._issued(digest)

    def _issued(self, digest: bytes) -> Caller:
        caller = self._directory.view.callers.get(digest)
        if caller is None:
            raise Unauthenticated("TOKEN_UNKNOWN", "the token is unknown, or has been revoked")
        if caller.has_expired(self._directory.now()):
            raise Unauthenticated("TOKEN_EXPIRED", "the token has expired")
        return caller


def _header(headers: Headers, name: str) -> str:
    found = ""
    for key, value in headers:
        if key == name:
            found = str(value)
    return found


def _secret(credentials: str) -> str:
    scheme, _, secret = credentials.partition(" ")
    if scheme.lower() != "bearer" or not (secret := secret.strip()):
        message = (
            'no token: send the header "authorization: Bearer TOKEN", '
            "or give a Rewarm program --token-file or REWARM_TOKEN"
        )
        raise Unauthenticated("TOKEN_MISSING", message)
    return secret


def namespace_of(caller: Caller, wanted: str, only: str) -> str:
    if wanted:
        validation.check_id(NAMESPACE_HEADER, wanted)
    name = caller.namespace or wanted or only or DEFAULT_NAMESPACE
    if wanted not in ("", name):
        raise PermissionDenied("NOT_YOUR_NAMESPACE", f'this token belongs to namespace "{name}"')
    if only not in ("", name):
        raise PermissionDenied("NAMESPACE_NOT_SERVED", f'this server does not serve "{name}"')
    return name
