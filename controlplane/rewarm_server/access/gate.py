"""From a call's headers to its caller and namespace, or a refusal."""

from collections.abc import Mapping

from rewarm import tokens
from rewarm import v1 as pb
from rewarm.client.channel import NAMESPACE_HEADER
from rewarm.errors import PermissionDenied, Unauthenticated
from rewarm.request_ids import Headers
from rewarm_server.access.caller import ANONYMOUS, Caller
from rewarm_server.access.rules import RULES
from rewarm_server.namespaces.directory import DEFAULT_NAMESPACE, Directory
from rewarm_server.rpc import validation
from rewarm_server.store.mirror import Mirror


class Gate:
    def __init__(
        self, directory: Mirror[Directory], from_files: Mapping[bytes, Caller] | None, only: str
    ) -> None:
        """No `from_files` turns authentication off. `only` confines the server to a namespace."""
        self._directory = directory
        self._from_files = from_files
        self._only = only

    async def admit(self, headers: Headers, rpc: str) -> tuple[Caller, str]:
        credentials = wanted = ""
        for key, value in headers:
            if key == "authorization":
                credentials = str(value)
            elif key == NAMESPACE_HEADER:
                wanted = str(value)
        caller = await self._identify(credentials)
        rule = RULES.get(rpc)
        if rule is None or (caller.role != pb.ROLE_ADMIN and caller.role not in rule.roles):
            message = f"a token of the role {caller.role_name} may not call {rpc}"
            raise PermissionDenied("ROLE_NOT_ALLOWED", message)
        return caller, namespace_of(caller, wanted, self._only)

    async def _identify(self, credentials: str) -> Caller:
        if self._from_files is None:
            return ANONYMOUS
        scheme, _, secret = credentials.partition(" ")
        if scheme.lower() != "bearer" or not (secret := secret.strip()):
            message = (
                'no token: send the header "authorization: Bearer TOKEN", '
                "or give a Rewarm program --token-file or REWARM_TOKEN"
            )
            raise Unauthenticated("TOKEN_MISSING", message)
        digest = tokens.digest(secret)
        if caller := self._from_files.get(digest):
            return caller
        caller = (await self._directory.recent()).callers.get(digest)
        if caller is None and tokens.could_be_issued(secret):
            # Another replica may have issued it a moment ago.
            caller = (await self._directory.latest()).callers.get(digest)
        if caller is None:
            raise Unauthenticated("TOKEN_UNKNOWN", "the token is unknown, or has been revoked")
        if caller.has_expired(self._directory.now()):
            raise Unauthenticated("TOKEN_EXPIRED", "the token has expired")
        return caller


def namespace_of(caller: Caller, wanted: str, only: str) -> str:
    if wanted:
        validation.checked_id(NAMESPACE_HEADER, wanted)
    name = caller.namespace or wanted or only or DEFAULT_NAMESPACE
    if wanted not in ("", name):
        raise PermissionDenied("NOT_YOUR_NAMESPACE", f'this token belongs to namespace "{name}"')
    if only not in ("", name):
        raise PermissionDenied("NAMESPACE_NOT_SERVED", f'this server does not serve "{name}"')
    return name
