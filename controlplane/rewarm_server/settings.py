"""rewarm-server's settings."""

from dataclasses import dataclass
from pathlib import Path

from cyclopts import Parameter

from rewarm._app.flags import Integer, LogLevel, Pairs, Retention, Seconds
from rewarm._setup_errors import SetupError
from rewarm._values.addresses import DEFAULT_ADDRESS, Address
from rewarm._values.ids import ID_RULE, is_id
from rewarm._values.urls import Origin

_DAY = 86_400


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Settings:
    listen: str = DEFAULT_ADDRESS
    """Where to serve gRPC, as HOST:PORT."""
    redis_url: str | None = None
    """A redis://, rediss:// or redis+sentinel:// URL. A Cluster is detected. Default: SQLite."""
    redis_password_file: Path | None = None
    """A file that holds Redis's password, which keeps it out of `ps`."""
    redis_sentinel_username: str | None = None
    """The Sentinels' ACL user, if it is neither `default` nor the user in --redis-url."""
    redis_sentinel_password_file: Path | None = None
    """A file that holds the Sentinels' password, if they have one."""
    redis_wait_replicas: Integer = 0
    """Acknowledge a write only after this many Redis replicas have it."""
    redis_disposable: bool = False
    """Accept a Redis with neither an append-only file nor a replica, whose data may be lost."""
    http_listen: str | None = None
    """Serve the status page, /metrics, /healthz and /readyz at this HOST:PORT."""
    https_listen: str | None = None
    """Serve the same pages with the API's TLS, so that other hosts can send a token."""
    health_listen: str | None = None
    """Also serve only gRPC health, without TLS, at this HOST:PORT, for Kubernetes probes."""
    gateway_listen: str | None = None
    """Serve sandboxes' URLs at this HOST:PORT."""
    gateway_domain: str | None = None
    """The domain of those URLs. Default: localhost. Behind a proxy, give https://DOMAIN[:PORT]."""
    gateway_tls_cert: Path | None = None
    """The gateway's PEM certificate, for *.DOMAIN. Default: --tls-cert."""
    gateway_tls_key: Path | None = None
    """The PEM key of that certificate."""
    e2b: bool = False
    """Also serve E2B's protocol at --gateway-listen, so that E2B's SDKs work."""
    data_dir: Path | None = None
    """The folder for the admin token and the embedded store. Default: your state folder."""
    lease_ttl: Seconds = 30
    """The time without a heartbeat before a worker is LOST: 1s to 1d."""
    purge_after: Seconds | None = None
    """How long a LOST worker is kept: at least one lease. Default: ten leases."""
    namespace: str | None = None
    """Serve only this namespace."""
    no_auth: bool = False
    """Make every caller an admin. Works on loopback only."""
    admin_token_file: Path | None = None
    """A file that holds the root admin's token. Default: admin.token in --data-dir."""
    static_tokens: tuple[Path, ...] = ()
    """A TOML file of tokens that work without the store. Repeatable."""
    tls_cert: Path | None = None
    """Serve TLS with this PEM certificate."""
    tls_key: Path | None = None
    """The PEM key of that certificate."""
    tls_client_ca: Path | None = None
    """Require a client certificate signed by an authority in this PEM file."""
    allow_plaintext: bool = False
    """Allow connections without TLS when --listen, the gateway or Redis is not on loopback."""
    deployment: str | None = None
    """This installation's name, unique within its Thunder account. Required with Thunder."""
    thunder_gpu_alias: Pairs = ()
    """OURS=THEIRS: Thunder's name for a GPU type, such as a100-80=a100xl. Repeatable."""
    thunder_token_ttl: Seconds = 600
    """The time within which an enrollment token must be redeemed: 1s to 1h."""
    thunder_reap_interval: Seconds = 60
    """The time between comparisons with Thunder's lists: 1s to 1d."""
    thunder_usage_retention: Retention = 100 * _DAY
    """How long GPU usage is kept: 1d to 3650d."""
    log_level: LogLevel = "info"
    """The lowest level to log. Audit lines are always logged."""
    config: Path | None = None
    """A TOML file of settings."""

    @property
    def purge_seconds(self) -> float:
        return 10 * self.lease_ttl if self.purge_after is None else self.purge_after

    @property
    def gateway_key_pair(self) -> tuple[Path, Path] | None:
        key, cert = self.gateway_tls_key or self.tls_key, self.gateway_tls_cert or self.tls_cert
        return (key, cert) if key and cert else None

    def find_gateway_address(self) -> Address | None:
        """Return the address that the gateway can bind, with port 0 resolved."""
        if self.gateway_listen is None:
            return None
        return Address.parse(self.gateway_listen).check_free("--gateway-listen")

    def gateway_origin(self, address: Address | None) -> Origin | None:
        """Return where callers reach the gateway. `address` is this replica's own, if any."""
        if address is None:
            text = self.gateway_domain
            return None if text is None else Origin.parse(text, "https", 443)
        scheme = "https" if self.gateway_key_pair else "http"
        return Origin.parse(self.gateway_domain or "localhost", scheme, address.port)

    def check(self) -> None:
        for flag, value, low, high, unit in (
            ("--lease-ttl", self.lease_ttl, 1, _DAY, "seconds"),
            ("--redis-wait-replicas", self.redis_wait_replicas, 0, 16, "replicas"),
            ("--thunder-token-ttl", self.thunder_token_ttl, 1, 3600, "seconds"),
            ("--thunder-reap-interval", self.thunder_reap_interval, 1, _DAY, "seconds"),
            ("--thunder-usage-retention", self.thunder_usage_retention / _DAY, 1, 3650, "days"),
        ):
            if not low <= value <= high:
                raise SetupError(f"{flag} is {value:g}; it must be {low} to {high:,} {unit}")
        if not self.lease_ttl <= self.purge_seconds <= 365 * _DAY:
            raise SetupError("--purge-after must be at least --lease-ttl, and at most a year")
        sentinel_flags = "redis_sentinel_username", "redis_sentinel_password_file"
        for flag in ("redis_password_file", *sentinel_flags, "redis_wait_replicas"):
            if getattr(self, flag) and self.redis_url is None:
                raise SetupError(f"--{flag.replace('_', '-')} needs --redis-url")
        for flag, name in (("--deployment", self.deployment), ("--namespace", self.namespace)):
            if name is not None and not is_id(name):
                raise SetupError(f"{flag}: {ID_RULE}")
        self._check_api()
        self._check_gateway()

    def _check_api(self) -> None:
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise SetupError("TLS needs both --tls-cert and --tls-key")
        if self.https_listen and not self.tls_cert:
            raise SetupError("--https-listen needs --tls-cert and --tls-key")
        self._check_listener(self.listen, "--tls", has_tls=bool(self.tls_cert))

    def _check_gateway(self) -> None:
        if bool(self.gateway_tls_cert) != bool(self.gateway_tls_key):
            raise SetupError("the gateway's TLS needs --gateway-tls-cert and --gateway-tls-key")
        if self.gateway_listen is None:
            if self.gateway_tls_cert:
                raise SetupError("--gateway-tls-cert needs --gateway-listen")
            if self.e2b:
                raise SetupError("--e2b needs --gateway-listen")
            return
        if self.e2b and self.tls_client_ca:
            raise SetupError(
                "--e2b would let a token in without the client certificate of --tls-client-ca; "
                "E2B's SDKs send none, so serve them from a replica without that flag"
            )
        has_tls = bool(self.gateway_key_pair)
        self._check_listener(self.gateway_listen, "--gateway-tls", has_tls=has_tls)

    def _check_listener(self, listen: str, tls_prefix: str, *, has_tls: bool) -> None:
        """Raise if other hosts can reach this address without a token, or without TLS."""
        if (address := Address.parse(listen)).is_loopback:
            return
        if self.no_auth:
            raise SetupError(f"--no-auth works on loopback only, and {address} is not")
        if not (has_tls or self.allow_plaintext):
            raise SetupError(
                f"{address} is not on loopback, so tokens would cross the network unencrypted; "
                f"pass {tls_prefix}-cert and {tls_prefix}-key, or --allow-plaintext"
            )
