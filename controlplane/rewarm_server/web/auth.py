"""Which connections may see the status page, and the metrics of namespaces.

These checks come before the gate, so that a browser is never asked for a token that it would send
in the clear.
"""

import base64

from rewarm._values.addresses import Address
from rewarm.errors import PermissionDenied
from rewarm_server.settings import Settings


def check_connection(
    settings: Settings, peer: str, host_header: str, *, has_tls: bool = False
) -> None:
    is_local = Address(peer, 0).is_loopback
    if settings.no_auth:
        # Any site can point its own name at 127.0.0.1, and have its visitors' browsers read this.
        if not (is_local and _names_loopback(host_header)):
            message = "under --no-auth the page is served on loopback only, as localhost or by IP"
            raise PermissionDenied("LOOPBACK_ONLY", message)
    elif has_tls or settings.allow_plaintext:
        return
    elif settings.tls_client_ca:
        raise PermissionDenied(
            "TLS_REQUIRED",
            "this server demands client certificates, and this port has no TLS; "
            "come through the port of --https-listen",
        )
    elif not is_local:
        raise PermissionDenied(
            "TLS_REQUIRED",
            "a token would cross the network in the clear; come through the port of "
            "--https-listen, or a tunnel to the server's loopback, such as kubectl port-forward",
        )


def as_bearer(authorization: str) -> str:
    """A browser sends the token as a password. What cannot be a token counts as none."""
    scheme, _, encoded = authorization.partition(" ")
    if scheme.lower() != "basic":
        return authorization if authorization.isascii() else ""
    try:
        return "Bearer " + base64.b64decode(encoded).partition(b":")[2].decode("ascii")
    except ValueError:
        return ""


def _names_loopback(host_header: str) -> bool:
    name, colon, port = host_header.rpartition(":")
    return Address((name if colon and port.isdecimal() else host_header).strip("[]"), 0).is_loopback
