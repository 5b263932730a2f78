"""rewarm-agent's settings."""

import ipaddress
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from rewarm._app.flags import LogLevel, Seconds
from rewarm._setup_errors import SetupError
from rewarm._values.addresses import Address, checked_web_url
from rewarm.client.connection import Connection

Period = Annotated[Seconds, Parameter(validator=validators.Number(gte=0.1, lte=86_400))]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Settings(Connection):
    machine_id: str | None = None
    """This machine's id, which its workers must share. Default: the host's name."""
    pool: str = "default"
    """Its pool."""
    data_dir: Path | None = None
    """Where the agent remembers what it has done. Default: in your state folder."""
    init_script: tuple[Path, ...] = ()
    """A program to run once per boot, before the machine is ready. Repeatable, and run in order."""
    init_timeout: Period = 600
    """The time that each init script may take."""
    health_check: Path | None = None
    """A program to run now and then. While it fails, the machine's workers are no candidates."""
    health_interval: Period = 60
    """The time between health checks."""
    health_timeout: Period = 20
    """The time that one may take."""
    thunder_installer: str | None = None
    """The URL of Thunder's install.sh. Giving it makes this machine a Thunder node."""
    thunder_address: str | None = None
    """The IPv4 address that clients reach it on. Default: Tailscale's, or the default route's."""
    thunder_install_timeout: Period = 600
    """The time that the installer may take."""
    thunder_interval: Period = 10
    """The time between looks at `thunder status`."""
    thunder_keep_node: bool = False
    """Leave the node enrolled on shutdown, as through an upgrade of the agent."""
    log_level: LogLevel = "info"
    """The least level that is logged."""

    def check(self) -> None:
        """A reload must find every fault before it lets go of the old settings."""
        from rewarm.client.channel import credentials

        for address in Address.parse_list(self.server):
            credentials(address, self.options())
        if self.thunder_installer is not None:
            checked_web_url("--thunder-installer", self.thunder_installer)
        if self.thunder_address is not None:
            try:
                ipaddress.IPv4Address(self.thunder_address)
            except ValueError:
                raise SetupError("--thunder-address must be an IPv4 address") from None
        for program in filter(None, (*self.init_script, self.health_check)):
            if not program.is_file() or not os.access(program, os.X_OK):
                raise SetupError(f"{program} is not an executable file")
