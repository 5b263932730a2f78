"""The flags that connect a program to the control plane."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Group, Parameter

from rewarm._app.settings import SETTING
from rewarm._app.variables import read_variable
from rewarm._setup_errors import SetupError
from rewarm._values.addresses import DEFAULT_ADDRESS

if TYPE_CHECKING:
    from rewarm.client.channel import Options

_CONNECTION = Parameter.combine(SETTING, Parameter(group=Group("Connection", sort_key=1)))


@dataclass(frozen=True, kw_only=True)
class Connection:
    server: Annotated[str, _CONNECTION, Parameter(metavar="HOST:PORT")] = DEFAULT_ADDRESS
    """The control plane's address; the port defaults to 7411. Separate replicas with commas."""
    token_file: Annotated[Path | None, _CONNECTION] = None
    """A file that holds the token. Default: the token in REWARM_TOKEN."""
    namespace: Annotated[str | None, _CONNECTION] = None
    """The namespace to act in. Only the root admin can choose; any other token has its own."""
    tls: Annotated[bool, _CONNECTION] = False
    """Use TLS, and trust the default authorities."""
    ca_cert: Annotated[Path | None, _CONNECTION] = None
    """Use TLS, and trust the authorities in this PEM file."""
    client_cert: Annotated[Path | None, _CONNECTION] = None
    """The PEM certificate to present, for mutual TLS."""
    client_key: Annotated[Path | None, _CONNECTION] = None
    """The client certificate's PEM key."""
    allow_plaintext: Annotated[bool, _CONNECTION] = False
    """Allow plaintext although the server is not on loopback."""
    config: Annotated[Path | None, _CONNECTION] = None
    """A TOML file of settings."""

    @property
    def uses_tls(self) -> bool:
        return bool(self.tls or self.ca_cert or self.client_cert or self.client_key)

    def token(self) -> str | None:
        if self.token_file:
            from rewarm._system.files import read_secret

            token = read_secret(self.token_file, "the token file")
        else:
            token = read_variable("REWARM_TOKEN")
        if not re.fullmatch("[!-~]*", token) or token.startswith("REWARM_TOKEN="):
            source = f"the token file {self.token_file}" if self.token_file else "REWARM_TOKEN"
            raise SetupError(f"{source} must hold the token alone: one word of ASCII characters")
        return token or None

    def options(self) -> "Options":
        from rewarm.client.channel import Options, Tls

        return Options(
            # The token is read for each call, so that a daemon picks up a replaced token file.
            token=self.token,
            namespace=self.namespace,
            tls=Tls(self.ca_cert, self.client_cert, self.client_key) if self.uses_tls else None,
            sticky=True,
            allow_plaintext=self.allow_plaintext,
        )
