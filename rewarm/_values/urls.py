"""The URLs at which the gateway serves sandboxes."""

import re
from typing import NamedTuple

from rewarm._setup_errors import SetupError
from rewarm._values.text import quote

TOKEN_HEADER = "Rewarm-Access-Token"
TOKEN_PARAMETER = "rewarm_access_token"

_DEFAULT_PORTS = {"http": 80, "https": 443}
# The last label starts with a letter, since no name can be put in front of an IP address.
_DOMAIN = r"(?:[a-z0-9][a-z0-9-]{0,62}\.)*[a-z][a-z0-9-]{0,62}"
_ORIGIN = re.compile(rf"(?:(https?)://)?({_DOMAIN})\.?(?::([1-9][0-9]{{0,4}}))?/?")
# DNS allows 253 characters, and a sandbox's label comes in front.
_MAX_DOMAIN_LENGTH = 189


class Origin(NamedTuple):
    """Where callers reach the gateway. Each port of each sandbox has a label under the domain."""

    scheme: str
    domain: str
    port: int

    @classmethod
    def parse(cls, text: str, scheme: str, port: int) -> "Origin":
        """Parse `[SCHEME://]DOMAIN[:PORT]`. A bare domain gets the given scheme and port."""
        match = _ORIGIN.fullmatch(text.strip().lower())
        if not match or len(match[2]) > _MAX_DOMAIN_LENGTH or int(match[3] or 0) > 65535:
            raise SetupError(
                f"--gateway-domain is {quote(text)}; give a DNS name such as "
                "sandboxes.example.com, or https://DOMAIN[:PORT] as callers reach it"
            )
        default_port = _DEFAULT_PORTS[match[1]] if match[1] else port
        return cls(match[1] or scheme, match[2], int(match[3] or default_port))

    def url(self, label: str) -> str:
        port = "" if self.port == _DEFAULT_PORTS[self.scheme] else f":{self.port}"
        return f"{self.scheme}://{label}.{self.domain}{port}"

    def label_of(self, host_header: str) -> str:
        """Return what a Host header has in front of the domain, or "" if it is not under that."""
        label, _, domain = host_header.lower().partition(":")[0].removesuffix(".").partition(".")
        return label if domain == self.domain else ""


def with_token(url: str, path: str, token: str) -> str:
    """Return a sandbox's URL with a path, which may have a query and a fragment, and the token."""
    target, hash_sign, fragment = path.removeprefix("/").partition("#")
    separator = "&" if "?" in target else "?"
    return f"{url}/{target}{separator}{TOKEN_PARAMETER}={token}{hash_sign}{fragment}"
