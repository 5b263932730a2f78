"""How a client reaches the server: credentials, headers and channel settings."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import grpc

from rewarm._rpc import request_ids
from rewarm._system.pem import read_authorities, read_key_pair
from rewarm._values.addresses import Address
from rewarm._values.text import quote
from rewarm.errors import SetupError

NAMESPACE_HEADER = "rewarm-namespace"
_HEADER_VALUE = re.compile(r"[!-~]+")
# A call with no deadline ends 20 s after its peer hangs. keepalive_timeout_ms alone takes 70 s.
PINGS = (
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
)


@dataclass(frozen=True)
class Tls:
    """PEM files. With no `ca_cert`, the usual authorities are trusted."""

    ca_cert: Path | None = None
    client_cert: Path | None = None
    client_key: Path | None = None

    def credentials(self) -> grpc.ChannelCredentials:
        roots = read_authorities(self.ca_cert) if self.ca_cert else None
        if self.client_cert and self.client_key:
            return grpc.ssl_channel_credentials(
                roots, *read_key_pair(self.client_key, self.client_cert)
            )
        if self.client_cert or self.client_key:
            raise SetupError("mutual TLS needs both a client certificate and its key")
        return grpc.ssl_channel_credentials(roots)


class Options(TypedDict, total=False):
    token: str | Callable[[], str | None] | None
    """The secret, or a function that is asked for it before each call."""
    namespace: str | None
    """The root admin's choice of namespace."""
    tls: Tls | None
    """None means plaintext."""
    allow_plaintext: bool
    """Go without TLS although the server is not on loopback. Default: False."""
    timeout: float
    """Seconds for one call, its retries included. Default: 10, or an hour for a sandbox's."""
    stream_timeout: float
    """Seconds for a whole stream, or `math.inf`. Default: `timeout` if that is set, or no limit."""
    retry: bool
    """Retry UNAVAILABLE and overload, with backoff, until the timeout. Default: True."""
    sticky: bool
    """Stay with one replica until it fails, and connect to no other. Default: False."""


def credentials(address: Address, options: Options) -> grpc.ChannelCredentials | None:
    if tls := options.get("tls"):
        return tls.credentials()
    if not address.is_loopback and not options.get("allow_plaintext"):
        raise SetupError(
            f"{address} is not on loopback, so the token would cross the network in the clear; "
            "use TLS (--tls or --ca-cert), or say --allow-plaintext"
        )
    return None


def channel_settings(address: Address, options: Options) -> list[tuple[str, int | str]]:
    policy = (
        {"pick_first": {"shuffleAddressList": True}}
        if options.get("sticky")
        else {"round_robin": {}}
    )
    return [
        ("grpc.service_config", json.dumps({"loadBalancingConfig": [policy]})),
        # gRPC would look a name up at most twice a minute: slower than pods are replaced.
        ("grpc.dns_min_time_between_resolutions_ms", 1000),
        # A batch's answer can pass gRPC's default of 4 MiB.
        ("grpc.max_receive_message_length", 64 * 2**20),
        # gRPC would wait up to two minutes to reconnect: longer than a lease.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 400),
        *PINGS,
        ("grpc.enable_http_proxy", not address.is_loopback),
        ("grpc.use_local_subchannel_pool", True),
    ]


def headers(options: Options, request_id: str) -> tuple[tuple[str, str], ...]:
    found = [(request_ids.HEADER, request_id)]
    token = options.get("token")
    if token := token() if callable(token) else token:
        if not _HEADER_VALUE.fullmatch(token := token.strip()):
            raise SetupError("the token must be one word of ASCII characters")
        found.append(("authorization", f"Bearer {token}"))
    if namespace := options.get("namespace"):
        if not _HEADER_VALUE.fullmatch(namespace):
            raise SetupError(f"the namespace {quote(namespace)} is not one word of ASCII")
        found.append((NAMESPACE_HEADER, namespace))
    return tuple(found)
