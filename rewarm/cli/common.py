"""The flags that every command takes, and how the CLI finds a local server's token."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

from cyclopts import App, Parameter

from rewarm._values.addresses import Address
from rewarm.cli.lazy import clients, files
from rewarm.client.connection import Connection

# Coverage of a large catalogue, or deleting a pool's ghosts, takes more than an ordinary call.
_TIMEOUT = 60


def noun(name: str) -> App:
    """The verbs of one noun. `main` has its summary."""
    return App(name, version_flags=())


def data_dir_link(address: Address) -> Path:
    """Where `rewarm up` leaves a link to the data folder of the server on this port."""
    return files.state_dir() / "servers" / str(address.port)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Common(Connection):
    json: bool = False
    """Print JSON, for scripts."""

    def token(self) -> str | None:
        from rewarm._values.tokens import ADMIN_TOKEN_FILE

        if given := super().token():
            return given
        data_dir, own = self._own_servers()
        # Asked before each call, so a server that has gone takes its token with it.
        if data_dir and own == Address.parse_list(self.server):
            return files.read_secret(data_dir / ADMIN_TOKEN_FILE, "the admin token")
        return None

    def pinned(self) -> Common:
        """Keep only the addresses that may be sent the admin token, if that is to be used."""
        if super().token() or not (own := self._own_servers()[1]):
            return self
        return replace(self, server=",".join(map(str, own)))

    def connect(self) -> clients.Client:
        pinned = self.pinned()
        client = clients.Client(pinned.server, **pinned.options())
        # Someone at a terminal would rather hear at once that the server is away.
        return client.with_options(timeout=_TIMEOUT, stream_timeout=math.inf, retry=False)

    def _own_servers(self) -> tuple[Path | None, list[Address]]:
        """Find a data folder whose token is readable, and those of --server that it serves."""
        from rewarm._system import listeners
        from rewarm._values.tokens import ADMIN_TOKEN_FILE

        addresses = Address.parse_list(self.server)
        folders = [Path(os.path.realpath(data_dir_link(each))) for each in addresses]
        folders.append(files.expanded(Path(os.environ.get("REWARM_DATA_DIR") or files.state_dir())))
        for folder in folders:
            # Another program can have the other address of `localhost`. TLS checks the name itself.
            own = [
                each if self.uses_tls else found
                for each in addresses
                if (found := listeners.find(folder, each))
            ]
            if own and os.access(folder / ADMIN_TOKEN_FILE, os.R_OK):
                return folder, list(dict.fromkeys(own))
        return None, []
