"""Downloads that are whole, bounded, and never open to the network."""

import asyncio

import httpx

from rewarm.addresses import checked_web_url
from rewarm.errors import SetupError
from rewarm.units import format_bytes


async def download(url: str, what: str, max_bytes: int, seconds: float) -> bytes:
    async def stay_safe(request: httpx.Request) -> None:
        checked_web_url(f"the address of {what}, and any redirect,", str(request.url))

    body = bytearray()
    try:
        async with (
            asyncio.timeout(seconds),
            httpx.AsyncClient(
                follow_redirects=True, timeout=None, event_hooks={"request": [stay_safe]}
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


async def thunder_installer(url: str) -> bytes:
    """Whole, before any of it is used. Piped into a shell, a failed download looks like success."""
    script = await download(url, "the installer", max_bytes=2**20, seconds=60)
    if not script.strip() or script.lstrip().startswith(b"<"):
        raise SetupError("the installer's download is no script")
    return script
