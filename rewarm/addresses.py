"""HOST:PORT addresses, and host names."""

import ipaddress
import re
import socket
from dataclasses import dataclass, replace

from rewarm.errors import SetupError
from rewarm.text import quote

DEFAULT_ADDRESS = "127.0.0.1:7411"


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.strip().rpartition(":")
        host = host.removeprefix("[").removesuffix("]")
        if not host or "/" in host or not port.isdecimal() or len(port) > 5 or int(port) > 65535:
            raise SetupError(f"the address {quote(text)} is not HOST:PORT, as in {DEFAULT_ADDRESS}")
        return cls(host, int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def check_free(self) -> "Address":
        """This address, with port 0 made a real one. gRPC would not say why it cannot bind."""
        try:
            family, _, _, _, where = socket.getaddrinfo(self.host, self.port)[0]
            with socket.create_server(where, family=family) as probe:
                return replace(self, port=probe.getsockname()[1])
        except (OSError, UnicodeError) as error:
            cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
            raise SetupError(
                f"cannot listen on {self}: {cause}; name another address with --listen"
            ) from None


def host_id() -> str:
    """This host's name, as a valid id."""
    return re.sub(r"[^A-Za-z0-9._-]", "-", socket.gethostname()).lstrip("._-") or "localhost"
