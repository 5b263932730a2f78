"""Thunder Compute's HTTP API. Each method makes one attempt; `persistently` adds the retries.

No text of Thunder's ever reaches an error or a log. It can echo a secret, and secrets have no
shape by which they could be told from the rest.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any, Literal, NamedTuple, TypeVar
from urllib.parse import quote

import httpx
import tenacity

from rewarm.downloads import http_client
from rewarm.errors import FailedPrecondition, Unavailable

T = TypeVar("T")
Kind = Literal["client", "host"]

# With the longest wait between attempts, this keeps retries less than 20 s apart.
ATTEMPT_SECONDS = 10.0
_MAX_ANSWER_BYTES = 10 * 2**20
_GONE = (404, 410)
_USABLE = ("active", "online", "ready", "healthy", "")


class ThunderUnavailable(Unavailable):
    """A fault that may pass."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__("THUNDER_UNAVAILABLE", f"Thunder {cause}")
        self.retry_after = retry_after


class Rejected(FailedPrecondition):
    """Thunder accepted the API token, and refused the request."""

    def __init__(self, action: str, status: int) -> None:
        super().__init__("THUNDER_REJECTED", f"Thunder refused to {action} (HTTP {status})")
        self.status = status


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
        self.url = url
        self._http = http_client(
            url,
            base_url=f"{url}/api/v1",
            headers={
                "Authorization": f"Bearer {token}",
                "Accept": "application/json",
                "User-Agent": f"rewarm/{version('rewarm')}",
            },
            # No call waits for another's connection. httpx walks all idle ones for each request.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=8),
            timeout=None,
        )

    async def close(self) -> None:
        await self._http.aclose()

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

    async def _call(
        self,
        method: str,
        path: str,
        action: str,
        scope: str,
        body: object = None,
        fine: tuple[int, ...] = (),
    ) -> object:
        """The answer's JSON: an empty object for a `fine` status, and None if it is not JSON."""
        try:
            async with (
                asyncio.timeout(ATTEMPT_SECONDS),
                self._http.stream(method, path, json=body) as response,
            ):
                content = await _read(response)
        except (httpx.HTTPError, TimeoutError) as error:
            cause = f"at {self.url} could not be reached to {action} ({type(error).__name__})"
            raise ThunderUnavailable(cause) from None
        if response.status_code in fine:
            return {}
        _check_status(response, action, scope)
        try:
            return json.loads(content)
        except (ValueError, RecursionError):
            return None


async def persistently(seconds: float, attempt: Callable[[], Awaitable[T]]) -> T:
    """Retry what may pass, with jitter, and give up with the last cause when the time is up."""
    backoff = tenacity.wait_random_exponential(multiplier=0.2, max=4)
    last = ThunderUnavailable(f"did not answer within {seconds:.1f} s")

    def wait(state: tenacity.RetryCallState) -> float:
        nonlocal last
        if state.outcome and isinstance(error := state.outcome.exception(), ThunderUnavailable):
            last = error
        return last.retry_after + backoff(state)

    async def once() -> T:
        return await attempt()

    try:
        async with asyncio.timeout(seconds):
            retry = tenacity.retry_if_exception_type(ThunderUnavailable)
            return await tenacity.AsyncRetrying(retry=retry, wait=wait)(once)
    except TimeoutError:
        raise last from None


async def _read(response: httpx.Response) -> bytes:
    content = bytearray()
    async for chunk in response.aiter_bytes():
        content += chunk
        if len(content) > _MAX_ANSWER_BYTES:
            raise ThunderUnavailable("sent an answer of more than 10 MiB")
    return bytes(content)


def _check_status(response: httpx.Response, action: str, scope: str) -> None:
    status = response.status_code
    if status == 401:
        message = "Thunder does not accept the server's THUNDER_API_TOKEN (HTTP 401)"
        raise FailedPrecondition("THUNDER_UNAUTHENTICATED", message)
    if status == 403:
        message = f"to {action}, the server's THUNDER_API_TOKEN needs the scope {scope} (HTTP 403)"
        raise FailedPrecondition("THUNDER_SCOPE_MISSING", message)
    if response.is_client_error and status not in (408, 429):
        raise Rejected(action, status)
    # Redirects too: following one could hand the API token to another host.
    if not response.is_success:
        retry_after = response.headers.get("Retry-After", "")
        pause = min(int(retry_after[:4]), 5) if retry_after.isdecimal() else 0
        raise ThunderUnavailable(f"failed to {action} (HTTP {status})", pause)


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
