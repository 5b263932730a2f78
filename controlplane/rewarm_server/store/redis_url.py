"""The Redis URL: where to ask first, and how to connect.

redis://HOST:PORT[,HOST:PORT...][/DB]          one Redis, or some nodes of a Cluster
redis+sentinel://HOST:PORT[,...]/NAME[/DB]     the Sentinels, and the master's name
rediss://, rediss+sentinel://, unix://PATH
"""

import re
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

from redis.asyncio.connection import parse_url

from rewarm._system.files import read_text
from rewarm.errors import SetupError

# The first three name files. redis-py's other options would change its replies or its timeouts.
_OPTIONS = (
    *("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs", "ssl_check_hostname"),
    *("db", "username", "password", "client_name"),
)
_URL = re.compile(
    r"(?P<scheme>rediss?)(?P<sentinel>\+sentinel)?://(?P<login>[^/?#]*@)?(?P<hosts>[^/?#@\s]+)"
    r"(?(sentinel)/(?P<name>[^/?#]+))(?P<rest>(/[0-9]*)?(\?[^@#]*)?)"
)
# redis-py would drop the first folder of unix://run/redis.sock, and all behind a "#".
_SOCKET_URL = re.compile(r"unix://([^/?#]*@)?/[^#\t\r\n]*")
_HOST = re.compile(r"[\w.:%-]+")

Endpoint = tuple[str, int]
"""A host and a port, or a socket's path and 0."""


class RedisUrl(NamedTuple):
    seeds: list[Endpoint]
    master_name: str
    """Empty unless the seeds are Sentinels."""
    connection: dict[str, Any]
    """redis-py's settings, less the endpoint."""
    sentinel_password: str | None = None
    allow_plaintext: bool = False


def parse(url: str) -> RedisUrl:
    # The parser's own messages can quote a piece of a password that was not percent-encoded.
    malformed = SetupError(
        "the Redis URL is malformed: it takes the form redis://HOST:PORT/DB, rediss:// for TLS, or "
        "redis+sentinel://HOST:PORT/NAME; percent-encode a password in it, or use "
        "--redis-password-file"
    )
    url, found = url.strip(), _URL.fullmatch(url.strip())
    singles = [url] if _SOCKET_URL.fullmatch(url) else []
    if found:
        start = f"{found['scheme']}://{found['login'] or ''}"
        singles = [start + host + found["rest"] for host in found["hosts"].split(",")]
    try:
        every: list[dict[str, Any]] = [dict(parse_url(each)) for each in singles]
    except ValueError:
        raise malformed from None
    if not every or not all(map(_is_sound, every)):
        raise malformed
    for option, value in parse_qsl(url.partition("?")[2]):
        if option not in _OPTIONS:
            raise SetupError(f"the Redis URL has a bad option; it takes {', '.join(_OPTIONS)}")
        if option in _OPTIONS[:3]:
            if not value.isprintable():
                raise malformed
            read_text(Path(value), f"the Redis URL's {option}")
    name = unquote(found["name"] or "") if found else ""
    usual_port = 26379 if name else 6379
    seeds = [
        (each.pop("host"), each.pop("port", usual_port)) if found else (each.pop("path"), 0)
        for each in every
    ]
    return RedisUrl(seeds, name, every[0])


def _is_sound(settings: dict[str, Any]) -> bool:
    """A port of 0 would pass for a socket."""
    has_place = settings.get("path") or _HOST.fullmatch(settings.get("host", ""))
    return bool(has_place) and settings.get("port") != 0 and settings.get("db", 0) >= 0
