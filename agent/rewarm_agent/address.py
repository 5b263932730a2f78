"""The address on which Thunder's clients can reach this machine."""

import ipaddress
import json
import socket
from collections.abc import Iterable
from pathlib import Path

import psutil

from rewarm._system import files
from rewarm.errors import SetupError
from rewarm_agent import programs

_TAILSCALE_TIMEOUT = 10


async def find() -> str:
    # Asked of Tailscale itself, since in userspace mode it has no interface.
    tailscale = await programs.run(["tailscale", "status", "--json"], _TAILSCALE_TIMEOUT)
    if found := from_tailscale(tailscale.stdout):
        return found
    interface = default_interface(files.read_text(Path("/proc/net/route"), "the routing table"))
    addresses = psutil.net_if_addrs().get(interface, [])
    if found := _reachable(each.address for each in addresses if each.family == socket.AF_INET):
        return found
    raise SetupError(
        "neither Tailscale nor a default route gives an address; set --thunder-address"
    )


def from_tailscale(status_json: str) -> str:
    """A stopped Tailscale still knows its addresses, though nobody can reach them."""
    try:
        status = json.loads(status_json)
        if status.get("BackendState", "Running") != "Running":
            return ""
        return _reachable(status.get("TailscaleIPs") or status["Self"]["TailscaleIPs"])
    except (ValueError, AttributeError, KeyError, TypeError):
        return ""


def default_interface(routing_table: str) -> str:
    """The one with the lowest metric."""
    rows = (line.split() for line in routing_table.splitlines()[1:])
    defaults = [
        (int(row[6]), row[0]) for row in rows if len(row) > 7 and row[1] == row[7] == "00000000"
    ]
    return min(defaults)[1] if defaults else ""


def _reachable(candidates: Iterable[str]) -> str:
    for address in map(ipaddress.ip_address, candidates):
        if address.version == 4 and not (address.is_loopback or address.is_link_local):
            return str(address)
    return ""
