"""How a client reaches the server: credentials, headers and channel settings."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import grpc

from rewarm._rpc import request_ids
from rewarm._system.pem import read_ca_certs, read_key_pair
from rewarm._values.addresses import Address
from rewarm._values.text import quote
from rewarm.errors import SetupError

NAMESPACE_HEADER = "rewarm-namespace"
_HEADER_VALUE = re.compile(r"[!-~]+")
# These end a call 20 s after its peer hangs. Without ping_timeout_ms, that would take 70 s.
KEEPALIVE_OPTIONS = (
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
)


@dataclass(frozen=True)
class Tls:
    """The PEM files for TLS. With no `ca_cert`, the default authorities are trusted.

    For example: `rewarm.Client("rewarm.example", tls=rewarm.Tls(ca_cert=Path("ca.pem")))`.
    """

    ca_cert: Path | None = None
    client_cert: Path | None = None
    client_key: Path | None = None

    def credentials(self) -> grpc.ChannelCredentials:
        """Read the files. Raise `SetupError` if one is missing or is not valid PEM."""
        roots = read_ca_certs(self.ca_cert) if self.ca_cert else None
        if self.client_cert and self.client_key:
            key, cert = read_key_pair(self.client_key, self.client_cert)
            return grpc.ssl_channel_credentials(roots, key, cert)
        if self.client_cert or self.client_key:
            raise SetupError("mutual TLS needs both a client certificate and its key")
        return grpc.ssl_channel_credentials(roots)


class Options(TypedDict, total=False):
    token: str | Callable[[], str | None] | None
    """The secret, or a function that returns it and is called before each RPC."""
    namespace: str | None
    """The namespace to act in. Only the root admin can choose one."""
    tls: Tls | None
    """The TLS files, or None for plaintext."""
    allow_plaintext: bool
    """Allow plaintext although the server is not on loopback. Default: False."""
    timeout: float
    """Seconds for a call and its retries, or `math.inf`. Default: 10, or more if it is slow."""
    stream_timeout: float
    """Seconds for a whole stream, or `math.inf`. Default: `timeout` if that is set, or no limit."""
    retry: bool
    """Retry UNAVAILABLE and overload, with backoff, until the timeout. Default: True."""
    sticky: bool
    """Stay with one replica until it fails, and connect to no other. Default: False."""


def credentials(address: Address, options: Options) -> grpc.ChannelCredentials | None:
    """Return the TLS credentials, or None for plaintext. Raise if plaintext is not allowed."""
    if tls := options.get("tls"):
        return tls.credentials()
    if not address.is_loopback and not options.get("allow_plaintext"):
        raise SetupError(
            f"{address} is not on loopback, so the token would cross the network in the clear; "
            "use TLS (--tls or --ca-cert), or pass --allow-plaintext"
        )
    return None


def channel_settings(address: Address, options: Options) -> list[tuple[str, int | str]]:
    pick_first = {"pick_first": {"shuffleAddressList": True}}
    policy = pick_first if options.get("sticky") else {"round_robin": {}}
    return [
        ("grpc.service_config", json.dumps({"loadBalancingConfig": [policy]})),
        # By default gRPC resolves a name at most twice a minute, and pods change faster.
        ("grpc.dns_min_time_between_resolutions_ms", 1000),
        # A batch's response can exceed gRPC's default of 4 MiB.
        ("grpc.max_receive_message_length", 64 * 2**20),
        # By default gRPC waits up to two minutes to reconnect, which is longer than a lease.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 400),
        *KEEPALIVE_OPTIONS,
        ("grpc.enable_http_proxy", not address.is_loopback),
        ("grpc.use_local_subchannel_pool", True),
    ]


def headers(options: Options, request_id: str) -> tuple[tuple[str, str], ...]:
    result = [(request_ids.HEADER, request_id)]
    token = options.get("token")
    if token := token() if callable(token) else token:
        if not _HEADER_VALUE.fullmatch(token := token.strip()):
            raise SetupError("the token must be one word of ASCII characters")
        result.append(("authorization", f"Bearer {token}"))
    if namespace := options.get("namespace"):
        if not _HEADER_VALUE.fullmatch(namespace):
            raise SetupError(f"the namespace {quote(namespace)} is not one word of ASCII")
        result.append((NAMESPACE_HEADER, namespace))
    return tuple(result)
