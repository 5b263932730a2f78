"""How the CLI and the SDK find the token of a server on this host.

--help loads this module, so its slow imports are inside the functions.
"""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from rewarm._app.variables import read_variable
from rewarm._values.addresses import Address
from rewarm.client.connection import Connection


def data_dir_link(address: Address) -> Path:
    """Return the path at which `rewarm up` links the data folder of the server on this port."""
    from rewarm._system import files

    return files.state_dir() / "servers" / str(address.port)


@dataclass(frozen=True, kw_only=True)
class LocalConnection(Connection):
    """A connection that falls back on the admin token of a server on this host."""

    def token(self) -> str | None:
        from rewarm._system import files
        from rewarm._values.tokens import ADMIN_TOKEN_FILE

        if explicit := super().token():
            return explicit
        data_dir, local = self._find_local_servers()
        # This is checked before each call, so the token is not sent once its server has gone.
        if data_dir and local == Address.parse_list(self.server):
            return files.read_secret(data_dir / ADMIN_TOKEN_FILE, "the admin token")
        return None

    def pinned(self) -> Self:
        """Return a copy with only this host's own servers, if the local admin token is used."""
        if super().token() or not (local := self._find_local_servers()[1]):
            return self
        return replace(self, server=",".join(map(str, local)))

    def _find_local_servers(self) -> tuple[Path | None, list[Address]]:
        """Find a data folder with a readable token, and the --server addresses that it serves."""
        from rewarm._system import files, listeners
        from rewarm._values.tokens import ADMIN_TOKEN_FILE

        addresses = Address.parse_list(self.server)
        folders = [Path(os.path.realpath(data_dir_link(address))) for address in addresses]
        folders.append(
            files.expand_home(Path(read_variable("REWARM_DATA_DIR") or files.state_dir()))
        )
        for folder in folders:
            # Use the server's exact IP address, since another program may listen on the other one
            # that `localhost` resolves to. With TLS, keep the name, which the handshake verifies.
            local = [
                address if self.uses_tls else resolved
                for address in addresses
                if (resolved := listeners.find(folder, address))
            ]
            if local and os.access(folder / ADMIN_TOKEN_FILE, os.R_OK):
                return folder, list(dict.fromkeys(local))
        return None, []
