"""One HTTP call to Thunder, bounded in time and size.

No text of Thunder's ever reaches an error or a log. It can echo a secret, and secrets have no
shape by which they could be told from the rest.
"""

import asyncio
import json
from importlib.metadata import version

import httpx

from rewarm._system.downloads import http_client
from rewarm.errors import FailedPrecondition
from rewarm_server.thunder.failures import Rejected, ThunderUnavailable

# With the longest wait between attempts, this keeps retries less than 20 s apart.
ATTEMPT_SECONDS = 10.0
_MAX_ANSWER_BYTES = 10 * 2**20


class Transport:
    def __init__(self, url: str, token: str) -> None:
        self._url = url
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

    async def call(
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
            cause = f"at {self._url} could not be reached to {action} ({type(error).__name__})"
            raise ThunderUnavailable(cause) from None
        if response.status_code in fine:
            return {}
        _check_status(response, action, scope)
        try:
            return json.loads(content)
        except (ValueError, RecursionError):
            return None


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
