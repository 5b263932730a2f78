"""The flags that every command takes, and how the CLI finds a local server's token."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from cyclopts import App, Parameter

from rewarm.addresses import Address
from rewarm.cli.lazy import clients, files
from rewarm.connection import Connection

# Coverage of a large catalogue, or deleting a pool's ghosts, takes more than an ordinary call.
_TIMEOUT = 60


def noun(name: str) -> App:
    """The verbs of one noun. `main` has its summary."""
    return App(name, version_flags=())


def token_link(address: Address) -> Path:
    """Where `rewarm up` leaves a link to the admin token of the server on this port."""
    return files.state_dir() / "servers" / f"{address.port}.token"


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Common(Connection):
    json: bool = False
    """Print JSON, for scripts."""

    def token(self) -> str | None:
        return super().token() or self._local_admin_token()

    def connect(self) -> clients.Client:
        client = clients.Client(self.server, **self.options())
        # Someone at a terminal would rather hear at once that the server is away.
        return client.with_options(timeout=_TIMEOUT, retry=False)

    def _local_admin_token(self) -> str | None:
        from rewarm.tokens import ADMIN_TOKEN_FILE

        address, *others = Address.parse_list(self.server)
        data_dir = Path(os.environ.get("REWARM_DATA_DIR") or files.state_dir())
        for path in (token_link(address), data_dir / ADMIN_TOKEN_FILE):
            if all(each.is_loopback for each in (address, *others)) and os.access(path, os.R_OK):
                return files.read_secret(path, "the admin token")
        return None
