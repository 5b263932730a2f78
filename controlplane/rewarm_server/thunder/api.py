"""Thunder Compute's routes and answers. Each method makes one attempt."""

from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from rewarm_server.thunder.failures import Rejected, ThunderUnavailable

Kind = Literal["client", "host"]

_GONE = (404, 410)
_USABLE = ("active", "online", "ready", "healthy", "")


class Zone(NamedTuple):
    id: str
    name: str
    members: int


class Member(NamedTuple):
    """A live client or host."""

    kind: Kind
    id: str
    names: frozenset[str]
    gpu_type: str = ""
    gpu_count: int = 0
    usable: bool = True


class Minted(NamedTuple):
    token_id: str
    secret: str


class ThunderApi:
    def __init__(self, url: str, token: str) -> None:
        # httpx is slow to import, and most servers have no Thunder.
        from rewarm_server.thunder.transport import Transport

        self.url = url
        transport = Transport(url, token)
        self._call, self.close = transport.call, transport.close

    async def zones(self) -> list[Zone]:
        answer = await self._call("GET", "/zones", "list zones", "zones:read")
        return [
            Zone(
                _required(each, "zoneId"),
                _text(each, "displayName"),
                _number(each, "nodeCount") + _number(each, "clientCount"),
            )
            for each in _entries(answer, "zones")
        ]

    async def create_zone(self, name: str) -> str:
        """Its id, or "" if Thunder says that the name is taken."""
        for path in ("/zones/ensure", "/zones"):
            try:
                body = {"displayName": name}
                return _required(
                    await self._call("POST", path, "create a zone", "zones:create", body), "zoneId"
                )
            except Rejected as refusal:
                if refusal.status == 409:
                    break
                # An older service has only the second route.
                if refusal.status not in (404, 405) or path == "/zones":
                    raise
        return ""

    async def mint(self, zone_id: str, ttl: int, gpu_type: str = "", gpu_count: int = 0) -> Minted:
        """A client's token if it has GPUs, or else a server's. The secret can be missing."""
        role, action = "server", "mint a node's token"
        body: dict[str, object] = {"zoneId": zone_id, "expiresInSeconds": ttl}
        if gpu_count:
            role, action = "client", f"mint a token for {gpu_count} GPUs of type {gpu_type!r}"
            body |= {"gpuType": gpu_type, "gpuCount": gpu_count}
        scope = f"{role}_enrollment_tokens:create"
        answer = await self._call(
            "POST", "/enrollment-tokens", action, scope, body | {"role": role}
        )
        return Minted(_required(answer, "enrollmentTokenId"), _text(answer, "enrollmentToken"))

    async def unenroll(self, kind: Kind, token_id: str) -> str:
        """Delete by token id. Gives the client or host that came of it, if Thunder says."""
        path = f"/enrollment-tokens/{_segment(token_id)}/node"
        answer = await self._call("DELETE", path, "delete a token", f"{kind}s:revoke", fine=_GONE)
        return _text(answer, f"{kind}Id")

    async def revoke(self, kind: Kind, member_id: str) -> None:
        path = f"/{kind}s/{_segment(member_id)}/revoke"
        await self._call("POST", path, f"revoke a {kind}", f"{kind}s:revoke", fine=_GONE)

    async def members(self, kind: Kind, zone_id: str) -> list[Member]:
        """The live ones. Revoked ones can stay in the list, with a mark."""
        path = f"/{kind}s?zoneId={_segment(zone_id)}"
        try:
            answer = await self._call("GET", path, f"list {kind}s", f"{kind}s:read")
        except Rejected as refusal:
            if refusal.status not in _GONE:
                raise
            # A gateway can say this too. It means "empty" only if the zone is really gone.
            if any(zone.id == zone_id for zone in await self.zones()):
                raise ThunderUnavailable(
                    f"failed to list {kind}s (HTTP {refusal.status})"
                ) from None
            return []
        return [
            _member(kind, each)
            for each in _entries(answer, f"{kind}s")
            if not (each.get("decommissionedAt") or each.get("revokedAt"))
            and _text(each, "zoneId") in ("", zone_id)
        ]


def _segment(opaque_id: str) -> str:
    return quote(opaque_id, safe="").replace(".", "%2E")


def _text(entry: object, key: str) -> str:
    value = entry.get(key) if isinstance(entry, dict) else None
    return value if isinstance(value, str) else ""


def _number(entry: dict[str, Any], key: str) -> int:
    value = entry.get(key)
    return value if isinstance(value, int) and 0 <= value < 2**31 else 0


def _required(entry: object, key: str) -> str:
    if value := _text(entry, key):
        return value
    raise ThunderUnavailable(f"sent an answer without {key}")


def _entries(answer: object, key: str) -> list[dict[str, Any]]:
    """An absent or null array is empty. A damaged answer is not: it must never read as "gone"."""
    entries = (answer.get(key) or []) if isinstance(answer, dict) else None
    if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        raise ThunderUnavailable(f"sent a damaged list of {key}")
    return entries


def _member(kind: Kind, entry: dict[str, Any]) -> Member:
    settings = entry.get("configurations")
    cordoned = isinstance(settings, dict) and settings.get("cordoned")
    return Member(
        kind,
        _required(entry, f"{kind}Id"),
        frozenset({_text(entry, "displayName"), _text(entry, "hostname")} - {""}),
        _text(entry, "gpuType").strip().lower(),
        _number(entry, "gpuCount"),
        usable=_text(entry, "status").lower() in _USABLE and not cordoned,
    )
