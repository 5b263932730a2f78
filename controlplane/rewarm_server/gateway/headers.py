"""Which headers cross the gateway, in each direction. No I/O."""

from collections.abc import Iterable

from rewarm._values.urls import TOKEN_HEADER
from rewarm_server.gateway.access import COOKIE_NAMES, split_target

Headers = list[tuple[str, str]]

REASON_HEADER = "Rewarm-Error"

_HOP_BY_HOP = {
    *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"),
    *("te", "trailer", "transfer-encoding", "upgrade"),
}
# The gateway has already answered Expect, and it sets the X-Forwarded headers itself.
_DROPPED_FROM_REQUESTS = {
    *(TOKEN_HEADER.lower(), "expect", "forwarded"),
    *("x-forwarded-for", "x-forwarded-host", "x-forwarded-proto"),
}
# Clear-Site-Data would delete the cookies of every sandbox. The next three would have a browser
# send later requests, or their URLs, to another server, and so the token too.
_DROPPED_FROM_RESPONSES = {"clear-site-data", "alt-svc", "nel", "report-to", REASON_HEADER.lower()}
WEBSOCKET = [("Connection", "Upgrade"), ("Upgrade", "websocket")]


def for_sandbox(headers: Headers, scheme: str, peer: str) -> Headers:
    """Return a request's headers without the access token, and with those of a proxy."""
    kept = []
    for name, value in _end_to_end(headers, _DROPPED_FROM_REQUESTS):
        if name.lower() == "cookie":
            cookies = (cookie for cookie in value.split(";") if not _is_ours(cookie))
            if not (value := ";".join(cookies).strip()):
                continue
        elif name.lower() == "referer":
            value = split_target(value)[0]
        kept.append((name, value))
    return [
        *kept,
        ("X-Forwarded-For", ", ".join([*_values(headers, "x-forwarded-for"), peer])),
        *(("X-Forwarded-Host", host) for host in _values(headers, "host")),
        ("X-Forwarded-Proto", scheme),
    ]


def for_caller(headers: Headers) -> Headers:
    """Return a response's headers. Its cookies are confined to the sandbox's own host name."""
    is_chunked = any(_values(headers, "transfer-encoding"))
    dropped = _DROPPED_FROM_RESPONSES | ({"content-length"} if is_chunked else set())
    kept = []
    for name, value in _end_to_end(headers, dropped):
        if name.lower() == "set-cookie":
            cookie, *attributes = value.split(";")
            if _is_ours(cookie):
                continue
            value = ";".join([cookie, *(a for a in attributes if _name(a).lower() != "domain")])
        kept.append((name, value))
    return kept


def _end_to_end(headers: Headers, dropped: set[str]) -> Headers:
    listed = {name.strip() for name in ",".join(_values(headers, "connection")).lower().split(",")}
    # Connection may list headers to drop. Never drop these two, or the message would be misread.
    dropped = dropped | _HOP_BY_HOP | (listed - {"content-length", "host"})
    return [(name, value) for name, value in headers if name.lower() not in dropped]


def _values(headers: Headers, wanted: str) -> Iterable[str]:
    return (value for name, value in headers if name.lower() == wanted)


def _name(pair: str) -> str:
    return pair.partition("=")[0].strip()


def _is_ours(cookie: str) -> bool:
    return _name(cookie) in COOKIE_NAMES.values()
