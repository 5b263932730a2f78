"""Decides which connections may see the status page and the metrics of namespaces.

These checks run before authentication, so that a browser is never asked for a token that it would
send unencrypted.
"""

import base64
from collections.abc import Iterator

from multidict import MultiMapping

from rewarm._values.addresses import Address
from rewarm.errors import PermissionDenied
from rewarm_server.settings import Settings


def check_connection(
    settings: Settings, peer: str, host_header: str, *, has_tls: bool = False
) -> None:
    is_local = Address(peer, 0).is_loopback
    if settings.no_auth:
        # DNS rebinding: a site that resolves its name to 127.0.0.1 could otherwise read the page.
        if not (is_local and is_loopback_host(host_header)):
            message = "under --no-auth the page is served on loopback only, as localhost or by IP"
            raise PermissionDenied("LOOPBACK_ONLY", message)
    elif not (has_tls or settings.allow_plaintext):
        if settings.tls_client_ca:
            message = "this server requires client certificates; use the port of --https-listen"
            raise PermissionDenied("TLS_REQUIRED", message)
        if not is_local:
            message = (
                "the token would cross the network unencrypted; use the port of --https-listen, "
                "or a tunnel to the server's loopback, such as kubectl port-forward"
            )
            raise PermissionDenied("TLS_REQUIRED", message)


def to_bearer(authorization: str) -> str:
    """Convert basic auth, whose password is the token, to a bearer header, or "" if invalid."""
    scheme, _, encoded = authorization.partition(" ")
    if scheme.lower() != "basic":
        return authorization if authorization.isascii() else ""
    try:
        return "Bearer " + base64.b64decode(encoded).partition(b":")[2].decode("ascii")
    except ValueError:
        return ""


def is_loopback_host(host_header: str) -> bool:
    name, colon, port = host_header.rpartition(":")
    return Address((name if colon and port.isdecimal() else host_header).strip("[]"), 0).is_loopback


def read_cookies(headers: MultiMapping[str], name: str) -> Iterator[str]:
    """Yield the value of each cookie with this name. A browser can hold several."""
    for cookie in ";".join(headers.getall("Cookie", ())).split(";"):
        key, _, value = cookie.strip().partition("=")
        if key == name:
            yield value
