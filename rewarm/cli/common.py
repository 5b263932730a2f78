"""The flags that every command takes, and how the CLI finds a local server's token."""

from __future__ import annotations

import atexit
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

from cyclopts import App, Parameter

from rewarm._values.addresses import Address
from rewarm.cli.lazy import clients, files
from rewarm.client.connection import Connection

# Coverage of a large catalogue, or reconciling a large pool, outlasts an ordinary timeout.
_TIMEOUT = 60


def noun(name: str) -> App:
    """Create the group of commands for one noun. Its summary is in `main`."""
    return App(name, version_flags=())


def data_dir_link(address: Address) -> Path:
    """Return the path at which `rewarm up` links the data folder of the server on this port."""
    return files.state_dir() / "servers" / str(address.port)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Common(Connection):
    json: bool = False
    """Print JSON, for scripts."""

    def token(self) -> str | None:
        from rewarm._values.tokens import ADMIN_TOKEN_FILE

        if explicit := super().token():
            return explicit
        data_dir, local = self._find_local_servers()
        # This is checked before each call, so the token is not sent once its server has gone.
        if data_dir and local == Address.parse_list(self.server):
            return files.read_secret(data_dir / ADMIN_TOKEN_FILE, "the admin token")
        return None

    def pinned(self) -> Common:
        """Drop the addresses that must not get the local admin token, if that is to be used."""
        if super().token() or not (local := self._find_local_servers()[1]):
            return self
        return replace(self, server=",".join(map(str, local)))

    def connect(self) -> clients.Client:
        """Create a client, which is closed when the program exits."""
        pinned = self.pinned()
        client = clients.Client(pinned.server, **pinned.options())
        atexit.register(client.close)
        # An interactive user should hear at once that the server is down, so nothing is retried.
        return client.with_options(timeout=_TIMEOUT, stream_timeout=math.inf, retry=False)

    def _find_local_servers(self) -> tuple[Path | None, list[Address]]:
        """Find a data folder with a readable token, and the --server addresses that it serves."""
        from rewarm._system import listeners
        from rewarm._values.tokens import ADMIN_TOKEN_FILE

        addresses = Address.parse_list(self.server)
        folders = [Path(os.path.realpath(data_dir_link(address))) for address in addresses]
        folders.append(
            files.expand_home(Path(os.environ.get("REWARM_DATA_DIR") or files.state_dir()))
        )
        for folder in folders:
            # Another program can hold `localhost`'s other IP address. TLS verifies the name itself.
            local = [
                address if self.uses_tls else resolved
                for address in addresses
                if (resolved := listeners.find(folder, address))
            ]
            if local and os.access(folder / ADMIN_TOKEN_FILE, os.R_OK):
                return folder, list(dict.fromkeys(local))
        return None, []
