"""HOST:PORT addresses, and URLs."""

import ipaddress
import re
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from rewarm._setup_errors import SetupError, UsageError
from rewarm._values.text import quote, split_list

DEFAULT_PORT = 7411
DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"
# Without brackets, the end of an IPv6 address would pass for a port.
_ADDRESS = re.compile(r"(?:\[([\w:.%-]+)\]|(?![0-9]+$)([\w.-]+))(?::([0-9]{1,5}))?")


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int | None = None) -> "Address":
        if match := _ADDRESS.fullmatch(text := text.strip()):
            port = int(match[3]) if match[3] else default_port
            if port is not None and port <= 65535:
                return cls(match[1] or match[2], port)
        raise UsageError(f"the address {quote(text)} is not HOST:PORT; {_suggest_fix(text)}")

    @classmethod
    def parse_list(cls, text: str) -> list["Address"]:
        """Parse the addresses of a control plane's replicas, without duplicates."""
        items = split_list(text) or [text]
        if len(items) > 1 and any(item.isdigit() for item in items):
            raise UsageError(f"{quote(text)} has a port without a host; write each as HOST:PORT")
        return list(dict.fromkeys(cls.parse(item, DEFAULT_PORT) for item in items))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def check_free(self, flag: str = "--listen") -> "Address":
        """Check that the address can be bound, and return it with a free port in place of 0.

        gRPC's own error would not say why a bind has failed.
        """
        import socket  # Slow to import, and --help does not need it.

        try:
            family, _, _, _, socket_address = socket.getaddrinfo(self.host, self.port)[0]
            # Do not listen, or whoever waits for the port would take this for the server.
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(socket_address)
                return replace(self, port=probe.getsockname()[1])
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", error)
            raise SetupError(
                f"cannot listen on {self}: {cause}; name another address with {flag}"
            ) from None


def _suggest_fix(text: str) -> str:
    if "://" in text:
        return "leave out the scheme, which does not turn on TLS"
    if port := re.fullmatch(r":?([0-9]{1,5})", text):
        return f"name a host too, as in 127.0.0.1:{port[1]}"
    if text.count(":") > 1 and not re.search(r"[\[,\s]", text):
        return f"put an IPv6 address in brackets, as in [::1]:{DEFAULT_PORT}"
    return f"give one host and a port up to 65535, as in {DEFAULT_ADDRESS}"


def validate_web_url(setting: str, url: str) -> str:
    """Return the URL. Raise unless it is HTTPS or loopback, as it carries secrets or scripts."""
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
