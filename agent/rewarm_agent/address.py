"""The address on which Thunder's clients can reach this machine."""

import ipaddress
import json
import socket
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import psutil

from rewarm._system import files
from rewarm.errors import SetupError
from rewarm_agent import programs

_TAILSCALE_TIMEOUT = 10


async def find() -> str:
    """Return the address to enroll the node with, when --thunder-address is not given."""
    tailscale = await programs.run(["tailscale", "status", "--json"], _TAILSCALE_TIMEOUT)
    interface = default_interface(files.read_text(Path("/proc/net/route"), "the routing table"))
    return choose(_list_addresses(), interface, from_tailscale(tailscale.stdout))


def choose(addresses: Mapping[str, Sequence[str]], default_route: str, tailscale: str) -> str:
    """Prefer the default route's private address, then Tailscale's, then the route's public one.

    Tailscale's address counts only if an interface has it, which in userspace mode none does.
    """
    routed = addresses.get(default_route, ())
    private = [address for address in routed if not ipaddress.ip_address(address).is_global]
    tunnelled = [tailscale] if any(tailscale in own for own in addresses.values()) else []
    if address := _first_reachable([*private, *tunnelled, *routed]):
        return address
    raise SetupError("no address from a default route or Tailscale; set --thunder-address")


def check_is_local(address: str) -> str:
    if not any(address in own for own in _list_addresses().values()):
        raise SetupError(f"no interface of this machine has --thunder-address {address}")
    return address


def _list_addresses() -> dict[str, list[str]]:
    return {
        interface: [entry.address for entry in entries if entry.family == socket.AF_INET]
        for interface, entries in psutil.net_if_addrs().items()
    }


def from_tailscale(status_json: str) -> str:
    """Return Tailscale's address, or "" unless it is running. A stopped one still lists its own."""
    try:
        status = json.loads(status_json)
        if status.get("BackendState", "Running") != "Running":
            return ""
        return _first_reachable(status.get("TailscaleIPs") or status["Self"]["TailscaleIPs"])
    except (ValueError, AttributeError, KeyError, TypeError):
        return ""


def default_interface(routing_table: str) -> str:
    """Return the interface of the default route with the lowest metric."""
    rows = (line.split() for line in routing_table.splitlines()[1:])
    defaults = [
        (int(row[6]), row[0]) for row in rows if len(row) > 7 and row[1] == row[7] == "00000000"
    ]
    return min(defaults)[1] if defaults else ""


def _first_reachable(candidates: Iterable[str]) -> str:
    for address in map(ipaddress.ip_address, candidates):
        if address.version == 4 and not (address.is_loopback or address.is_link_local):
            return str(address)
    return ""
