"""Downloads with limits on size and time, over HTTPS or loopback only."""

import asyncio
from typing import Any

import httpx

from rewarm._values.addresses import Address, validate_web_url
from rewarm._values.units import format_bytes
from rewarm.errors import SetupError


def http_client(url: str, **options: Any) -> httpx.AsyncClient:
    """Create a client for this URL. Loopback bypasses proxies, since it may be plain HTTP."""
    hosts = (httpx.URL(url).host, "localhost", "127.0.0.1", "::1")
    loopback = (host for host in hosts if Address(host, 0).is_loopback)
    direct = (f"[{host}]" if ":" in host else host for host in loopback)
    return httpx.AsyncClient(mounts={f"all://{host}": None for host in direct}, **options)


async def download(url: str, what: str, max_bytes: int, seconds: float) -> bytes:
    async def check_url(request: httpx.Request) -> None:
        validate_web_url(f"the address of {what}, and any redirect,", str(request.url))

    body = bytearray()
    try:
        async with (
            asyncio.timeout(seconds),
            http_client(
                url, follow_redirects=True, timeout=None, event_hooks={"request": [check_url]}
            ) as http,
            http.stream("GET", url) as response,
        ):
            if response.status_code != 200:
                raise SetupError(f"{what}'s download gave HTTP {response.status_code}")
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > max_bytes:
                    raise SetupError(f"{what} is larger than {format_bytes(max_bytes)}B")
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
        raise SetupError(f"{what}'s download failed ({type(error).__name__})") from None
    return bytes(body)


async def fetch_installer(url: str) -> bytes:
    """Download the whole installer first. Piped into a shell, a failure looks like success."""
    script = await download(url, "the installer", max_bytes=2**20, seconds=60)
    if not script.strip() or script.lstrip().startswith(b"<"):
        raise SetupError("the installer's download is not a script")
    return script
