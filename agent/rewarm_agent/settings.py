"""rewarm-agent's settings."""

import ipaddress
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from rewarm._app.flags import LogLevel, Seconds
from rewarm._setup_errors import SetupError
from rewarm._values.addresses import Address, validate_web_url
from rewarm.client.connection import Connection

DEFAULT_PORT_RANGE = "32000-32199"
Period = Annotated[Seconds, Parameter(validator=validators.Number(gte=0.1, lte=86_400))]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Settings(Connection):
    machine_id: str | None = None
    """This machine's id, which its workers must share. Default: the host's name."""
    pool: str = "default"
    """The machine's pool."""
    data_dir: Path | None = None
    """The folder for the agent's state. Default: one under your state folder."""
    init_script: tuple[Path, ...] = ()
    """A program to run once per boot, before the machine is ready. Repeatable, and run in order."""
    init_timeout: Period = 600
    """The timeout for each init script."""
    health_check: Path | None = None
    """A program to run periodically. While it fails, the machine's workers take no sandboxes."""
    health_interval: Period = 60
    """The time between health checks."""
    health_timeout: Period = 20
    """The timeout for one health check."""
    thunder_installer: str | None = None
    """The URL of Thunder's install.sh. Giving it makes this machine a Thunder node."""
    thunder_address: str | None = None
    """The node's IPv4 address. Default: the default route's, or Tailscale's if that is public."""
    thunder_port_range: str = DEFAULT_PORT_RANGE
    """The ports on which the node serves clients. Each session takes two."""
    thunder_install_timeout: Period = 600
    """The timeout for Thunder's installer."""
    thunder_interval: Period = 10
    """The time between polls of `thunder status`."""
    thunder_keep_node: bool = False
    """Leave the node enrolled on shutdown, even if its zone has no clients."""
    log_level: LogLevel = "info"
    """The lowest level to log."""

    def check(self) -> None:
        """Raise if a setting is invalid, so that a reload fails before it drops the old ones."""
        from rewarm.client.channel import credentials

        parse_port_range(self.thunder_port_range)
        for address in Address.parse_list(self.server):
            credentials(address, self.options())
        if self.thunder_installer is not None:
            validate_web_url("--thunder-installer", self.thunder_installer)
        if self.thunder_address is not None:
            try:
                ipaddress.IPv4Address(self.thunder_address)
            except ValueError:
                raise SetupError("--thunder-address must be an IPv4 address") from None
        for program in filter(None, (*self.init_script, self.health_check)):
            if not program.is_file() or not os.access(program, os.X_OK):
                fix = "run `chmod +x` on it" if program.is_file() else "there is no such file"
                raise SetupError(f"{program} is not an executable file; {fix}")


def parse_port_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{4,5})-([0-9]{4,5})", text.strip())
    if not match or not 1024 <= int(match[1]) < int(match[2]) <= 65535:
        rule = "must be FIRST-LAST, with at least two ports from 1024 to 65535"
        raise SetupError(f"--thunder-port-range {rule}, such as {DEFAULT_PORT_RANGE}")
    return int(match[1]), int(match[2])
