"""HOST:PORT addresses, and URLs."""

import ipaddress
import re
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from rewarm._setup_errors import SetupError, UsageError
from rewarm._values.text import quote

DEFAULT_ADDRESS = "127.0.0.1:7411"
# Without brackets, the end of an IPv6 address would pass for a port.
_ADDRESS = re.compile(r"(?:\[([\w:.%-]+)\]|([\w.-]+)):([0-9]{1,5})")


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = _ADDRESS.fullmatch(text.strip())
        if not match or int(match[3]) > 65535:
            raise UsageError(f"the address {quote(text)} is not HOST:PORT, as in {DEFAULT_ADDRESS}")
        return cls(match[1] or match[2], int(match[3]))

    @classmethod
    def parse_list(cls, text: str) -> list["Address"]:
        """Parse comma-separated addresses, without duplicates."""
        return list(dict.fromkeys(map(cls.parse, text.strip(" ,").split(","))))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def check_free(self, flag: str = "--listen") -> "Address":
        """Raise if the address cannot be bound, as gRPC would not say why. Resolve port 0."""
        import socket  # Slow to import, and --help does not need it.

        try:
            family, _, _, _, socket_address = socket.getaddrinfo(self.host, self.port)[0]
            with socket.create_server(socket_address, family=family) as probe:
                return replace(self, port=probe.getsockname()[1])
        except (OSError, UnicodeError) as error:
            cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
            raise SetupError(
                f"cannot listen on {self}: {cause}; name another address with {flag}"
            ) from None


def validate_web_url(setting: str, url: str) -> str:
    """Return the URL if it is HTTPS or on loopback, since it carries secrets or scripts."""
    try:
        parts = urlsplit(url)
        address = Address(parts.hostname or "", parts.port or 0)
        schemes = ("https", "http") if address.is_loopback else ("https",)
        is_plain = url.isascii() and url.isprintable() and " " not in url and not parts.username
        if is_plain and address.host and parts.scheme in schemes:
            return url
    except ValueError:
        pass
    raise SetupError(f"{setting} must start with https://HOST, or with http:// on loopback")
