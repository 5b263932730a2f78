"""Authentication and authorisation: finds a call's caller and namespace from its headers."""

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
        self, directory: Mirror[Directory], file_tokens: Mapping[bytes, Caller] | None, only: str
    ) -> None:
        """`file_tokens=None` turns auth off. A non-empty `only` is the one namespace served."""
        self._directory = directory
        self._file_tokens = file_tokens
        self._only = only

    async def admit(self, headers: Headers, rpc: str) -> tuple[Caller, str]:
        """Return the caller and its namespace. Raise unless its token may call the RPC."""
        caller = await self._identify(_get_header(headers, "authorization"))
        rule = RULES.get(rpc)
        if rule is None or (caller.role != pb.ROLE_ADMIN and caller.role not in rule.roles):
            message = f"a token of the role {caller.role_name} may not call {rpc}"
            raise PermissionDenied("ROLE_NOT_ALLOWED", message)
        return caller, self._resolve_namespace(caller, _get_header(headers, NAMESPACE_HEADER))

    def _resolve_namespace(self, caller: Caller, requested: str) -> str:
        if requested:
            validation.check_id(NAMESPACE_HEADER, requested)
        name = caller.namespace or requested or self._only or DEFAULT_NAMESPACE
        if requested not in ("", name):
            raise PermissionDenied("NOT_YOUR_NAMESPACE", f'this token is for namespace "{name}"')
        if self._only not in ("", name):
            raise PermissionDenied("NAMESPACE_NOT_SERVED", f'this server does not serve "{name}"')
        return name

    def recheck(self, headers: Headers) -> None:
        """Raise if the token is known to be revoked or expired. This never waits for the store."""
        if self._file_tokens is not None:
            digest = tokens.digest(_parse_bearer(_get_header(headers, "authorization")))
            if digest not in self._file_tokens:
                self._find_issued(digest)

    async def _identify(self, credentials: str) -> Caller:
        if self._file_tokens is None:
            return ANONYMOUS
        digest = tokens.digest(secret := _parse_bearer(credentials))
        if caller := self._file_tokens.get(digest):
            return caller
        directory = await self._directory.recent()
        if digest not in directory.callers and tokens.has_token_prefix(secret):
            # Another replica may have issued the token a moment ago.
            await self._directory.latest()
        return self._find_issued(digest)

    def _find_issued(self, digest: bytes) -> Caller:
        caller = self._directory.view.callers.get(digest)
        if caller is None:
            raise Unauthenticated("TOKEN_UNKNOWN", "the token is unknown, or has been revoked")
        if caller.has_expired(self._directory.now()):
            raise Unauthenticated("TOKEN_EXPIRED", "the token has expired")
        return caller


def _get_header(headers: Headers, name: str) -> str:
    return str(dict(headers).get(name, ""))


def _parse_bearer(credentials: str) -> str:
    scheme, _, secret = credentials.partition(" ")
    if scheme.lower() != "bearer" or not (secret := secret.strip()):
        message = (
            'no token: send the header "authorization: Bearer TOKEN", '
            "or give a Rewarm program --token-file or REWARM_TOKEN"
        )
        raise Unauthenticated("TOKEN_MISSING", message)
    return secret
