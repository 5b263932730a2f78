"""The worker's direct use of Thunder's API: it resolves the API's name, and redeems tokens."""

import asyncio
import base64
import json
import socket
import time
from collections.abc import Sequence
from urllib.parse import urlsplit

import httpx
import structlog

from rewarm import v1 as pb
from rewarm._system import downloads
from rewarm.errors import FailedPrecondition, Unavailable

log = structlog.get_logger()

_TELEMETRY = "https://telemetry.thundercompute.com:2096"
_REDEEM_SECONDS = 5
# A name's answers rotate, and a sandbox may have cached an earlier one.
_LOOKUP_SECONDS, _KEPT_SECONDS = 10, 600


class ApiResolver:
    """Resolves the API's name for the firewall, and remembers its recent addresses."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._next_lookup: dict[str, float] = {}
        self._last_seen: dict[str, dict[str, float]] = {}

    async def resolve(self, url: str) -> Sequence[str]:
        """Return the sorted addresses. While lookups fail, these are the last known, if any."""
        host = urlsplit(url).hostname or ""
        async with self._lock:
            if (now := time.monotonic()) >= self._next_lookup.get(host, 0):
                await self._look_up(host, now)
        return sorted(self._last_seen.get(host, ()))

    async def _look_up(self, host: str, now: float) -> None:
        try:
            found = await asyncio.to_thread(socket.getaddrinfo, host, None, socket.AF_INET)
        except OSError as error:
            log.warning("cannot look up Thunder's API", host=host, error=str(error))
        else:
            earlier = self._last_seen.get(host, {}).items()
            recent = {address: seen for address, seen in earlier if now - seen < _KEPT_SECONDS}
            self._last_seen[host] = recent | {str(info[4][0]): now for info in found}
        if host in self._last_seen:
            self._next_lookup[host] = now + _LOOKUP_SECONDS


def client_config(central_url: str, response: bytes) -> dict[str, object]:
    """Build Thunder's config.json. The JWT is only decoded: Thunder checks its signature."""
    try:
        granted = json.loads(response)
        payload = json.loads(base64.urlsafe_b64decode(granted["jwt"].split(".")[1] + "=="))
        config = {key: payload[key] for key in ("orgId", "clientId", "gpuType", "gpuCount")}
        config |= {"authToken": granted["authToken"], "claims": granted["jwt"]}
        if not all(config.values()) or not isinstance(config["gpuCount"], int):
            raise ValueError
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Unavailable("THUNDER_UNAVAILABLE", "Thunder's credential cannot be read") from None
    return config | {
        "deviceId": config["clientId"],
        "centralApiUrl": central_url.rstrip("/"),
        "enableGrpcTls": False,
        "thunderdDiscoveryEnabled": True,
        "telemetryCollector": _TELEMETRY,
    }


async def redeem(minted: pb.CreateClientEnrollmentResponse) -> bytes:
    """Redeem the token. Errors omit Thunder's response, since it could echo the token."""
    try:
        async with downloads.http_client(minted.central_url, timeout=_REDEEM_SECONDS) as http:
            response = await http.post(
                f"{minted.central_url.rstrip('/')}/api/v1/enrollment-tokens/enroll",
                headers={"Authorization": f"Bearer {minted.enrollment_token}"},
                json={"hostname": minted.display_name},
            )
    except httpx.HTTPError as error:
        message = f"Thunder did not answer the token's redemption ({type(error).__name__})"
        raise Unavailable("THUNDER_UNAVAILABLE", message) from None
    if response.is_success:
        return response.content
    message = f"Thunder answered the token's redemption with HTTP {response.status_code}"
    if response.status_code == 429 or response.is_server_error:
        raise Unavailable("THUNDER_UNAVAILABLE", message)
    raise FailedPrecondition("THUNDER_REFUSED", message)
