"""The flags that every command takes, and how the CLI finds a local server's token."""

import os
from dataclasses import dataclass
from pathlib import Path

from cyclopts import Parameter

from rewarm import files, tokens
from rewarm.addresses import Address
from rewarm.client.clients import Client
from rewarm.connection import Connection

# Coverage of a large catalogue, or deleting a pool's ghosts, takes more than an ordinary call.
_TIMEOUT = 60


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

    def connect(self) -> Client:
        # Someone at a terminal would rather hear at once that the server is away.
        return Client(self.server, **self.options()).with_options(timeout=_TIMEOUT, retry=False)

    def _local_admin_token(self) -> str | None:
        address, *others = Address.parse_list(self.server)
        data_dir = Path(os.environ.get("REWARM_DATA_DIR") or files.state_dir())
        for path in (token_link(address), data_dir / tokens.ADMIN_TOKEN_FILE):
            if all(each.is_loopback for each in (address, *others)) and os.access(path, os.R_OK):
                return files.read_secret(path, "the admin token")
        return None
