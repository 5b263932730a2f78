"""A sandbox's network: a namespace of its own, a veth with a /30, and one shared nftables table.

All of it is the kernel's, so it works on while the worker is away.
"""

import contextlib
import json
import os
import random
import socket
from collections.abc import Sequence
from importlib.resources import files
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

from rewarm import commands
from rewarm import v1 as pb
from rewarm.addresses import Address
from rewarm.errors import FailedPrecondition, SetupError

_INTERFACE, _TABLE = "rewarm", "inet rewarm"
_FORWARDING = Path("/proc/sys/net/ipv4/ip_forward")
# The second has the real servers where the first names systemd's stub on loopback.
_RESOLVER_FILES = (Path("/etc/resolv.conf"), Path("/run/systemd/resolve/resolv.conf"))
_COMMAND_SECONDS = 30


def namespace_path(launch_id: str) -> Path:
    return Path("/run/netns", f"rewarm-{launch_id}")


class Network:
    def __init__(self, subnet: str, resolvers: Sequence[str], advertised: Address) -> None:
        try:
            self._subnet = IPv4Network(subnet.strip())
            self._resolvers = [IPv4Address(each.strip()) for each in resolvers]
        except ValueError as error:
            raise SetupError(f"--sandbox-subnet and --dns take IPv4: {error}") from None
        if not 12 <= self._subnet.prefixlen <= 28:
            raise SetupError("--sandbox-subnet must be between a /12 and a /28")
        self._advertised = advertised

    def choose_address(self) -> str:
        """The second host of a /30 that no interface has."""
        if os.geteuid():
            raise _unavailable("a sandbox's network needs the worker to run as root")
        taken = {name for _, name in socket.if_nameindex()}
        firsts = range(int(self._subnet[2]), int(self._subnet[-1]), 4)
        # At random, so that workers that share a host hardly ever want the same one.
        for number in random.sample(firsts, min(len(firsts), len(taken) + 1)):
            if _interface(address := IPv4Address(number)) not in taken:
                return str(address)
        raise _unavailable(f"--sandbox-subnet {self._subnet} is full")

    def bind_ports(
        self, sandbox: pb.Sandbox, ports: Sequence[int], held: contextlib.ExitStack
    ) -> list[int]:
        """Sets its endpoints, and gives descriptors that keep those ports from anyone else."""
        descriptors = []
        for port in ports:
            holder = held.enter_context(socket.socket())
            holder.bind(("", 0))
            published = Address(self._advertised.host, holder.getsockname()[1])
            sandbox.endpoints.add(port=port, address=str(published))
            descriptors.append(holder.fileno())
        return descriptors

    def resolver_file(self, folder: Path) -> Path:
        lines = [f"nameserver {each}\n" for each in self._nameservers()]
        (path := folder / "resolv.conf").write_text("".join(lines))
        path.chmod(0o644)
        return path

    async def attach(self, launch_id: str, chosen: str, endpoints: Sequence[pb.Endpoint]) -> None:
        address, name = IPv4Address(chosen), namespace_path(launch_id).name
        interface = _interface(address)
        ports = "loopback_ports" if self._advertised.is_loopback else "ports"
        elements = [f"resolvers {{ {each} }}" for each in self._nameservers()] + [
            f"{ports} {{ {Address.parse(each.address).port} : {address} . {each.port} }}"
            for each in endpoints
        ]
        await _run(
            ["ip", "-batch", "-"],
            f"netns add {name}",
            f"link add {interface} type veth peer name eth0 netns {name}",
            f"address add {address - 1}/30 dev {interface}",
            f"link set {interface} addrgenmode none up",
        )
        # The rules are written whole each time, in one step, which also mends a flushed table.
        rules = (files(__package__) / "network.nft").read_text()
        await _run(
            ["nft", "-f", "-"], rules, *(f"add element {_TABLE} {each}" for each in elements)
        )
        if _FORWARDING.read_text().strip() != "1":
            _FORWARDING.write_text("1")
        if endpoints:
            Path(f"/proc/sys/net/ipv4/conf/{interface}/route_localnet").write_text("1")
        await _run(
            ["ip", "-netns", name, "-batch", "-"],
            "link set lo up",
            "link set eth0 addrgenmode none up",
            f"address add {address}/30 dev eth0",
            f"route add default via {address - 1}",
        )

    async def detach(self, launch_id: str) -> None:
        """However far `attach` came, and from the kernel's word alone, since a record can be lost.

        The address is ours until the veth goes, so that is late.
        """
        if not (namespace := namespace_path(launch_id)).exists():
            return
        inside = ["ip", "-json", "-netns", namespace.name, "link"]
        shown = await commands.run([*inside, "show", "eth0"], _COMMAND_SECONDS)
        if shown.status == 0:
            interface = socket.if_indextoname(json.loads(shown.stdout)[0]["link_index"])
            for name in ("ports", "loopback_ports"):
                listing = ["nft", "--json", "list", "map", *_TABLE.split(), name]
                listed = await commands.run(listing, _COMMAND_SECONDS)
                if listed.status == 0 and (ours := _ports_to(interface, listed.stdout)):
                    await _run(["nft", "-f", "-"], f"delete element {_TABLE} {name} {{ {ours} }}")
            await _run([*inside, "delete", "eth0"])
        await _run(["ip", "netns", "delete", namespace.name])

    def _nameservers(self) -> list[IPv4Address]:
        found = self._resolvers
        for path in _RESOLVER_FILES:
            with contextlib.suppress(OSError):
                found = found or parse_nameservers(path.read_text(errors="replace"))
        return found


def parse_nameservers(text: str) -> list[IPv4Address]:
    """Those that a sandbox can reach."""
    found = []
    for words in map(str.split, text.splitlines()):
        if len(words) > 1 and words[0] == "nameserver":
            with contextlib.suppress(ValueError):
                found.append(IPv4Address(words[1]))
    return [each for each in found if not each.is_loopback]


def _interface(address: IPv4Address) -> str:
    return f"{_INTERFACE}{int(address):08x}"


def _ports_to(interface: str, listing: str) -> str:
    (ports,) = (each["map"] for each in json.loads(listing)["nftables"] if "map" in each)
    addresses = {port: IPv4Address(to["concat"][0]) for port, to in ports.get("elem", ())}
    return ", ".join(str(port) for port, to in addresses.items() if _interface(to) == interface)


async def _run(command: list[str], *lines: str) -> None:
    outcome = await commands.run(command, _COMMAND_SECONDS, stdin="\n".join([*lines, ""]))
    if outcome.status == commands.NOT_FOUND:
        raise _unavailable(f"a sandbox's network needs {command[0]} on the worker's PATH")
    if problem := outcome.problem(command[0]):
        raise _unavailable(problem)


def _unavailable(message: str) -> FailedPrecondition:
    return FailedPrecondition("NETWORK_UNAVAILABLE", message)
