"""Gives a sandbox its network: a namespace of its own, a veth with a /30, and published ports."""

import asyncio
import contextlib
import json
import os
import random
import shutil
import socket
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import NoReturn

import structlog

from rewarm import v1 as pb
from rewarm._system import commands
from rewarm._values.addresses import Address
from rewarm.errors import RewarmError, SetupError
from rewarm_worker.network import conntrack, egress, forwarding, thunder_access
from rewarm_worker.network.firewall import COMMAND_SECONDS, Firewall, run_batch, unavailable
from rewarm_worker.network.ruleset import VETH_PREFIX, WILDCARD, Policy
from rewarm_worker.settings import Settings
from rewarm_worker.system import original_id
from rewarm_worker.system.sandbox_dir import SandboxDir

log = structlog.get_logger()

# The second file has the real servers when the first names systemd's stub on loopback.
_RESOLVER_FILES = (Path("/etc/resolv.conf"), Path("/run/systemd/resolve/resolv.conf"))
_RETRY_SECONDS = 2


def is_requested(spec: pb.SandboxSpec) -> bool:
    return bool(spec.network or spec.ports or spec.egress.allow or spec.resources.gpu_virtualized)


def namespace_path(launch_id: str) -> Path:
    return Path("/run/netns", f"rewarm-{launch_id}")


class Network:
    def __init__(self, settings: Settings, listening: Address) -> None:
        try:
            self._subnet = IPv4Network(settings.sandbox_subnet.strip())
            self._resolvers = [IPv4Address(server.strip()) for server in settings.dns]
            self._allowed = [IPv4Network(cidr.strip()) for cidr in settings.allow_egress]
        except ValueError as error:
            message = f"--sandbox-subnet, --dns and --allow-egress take IPv4: {error}"
            raise SetupError(message) from None
        if not 12 <= self._subnet.prefixlen <= 28:
            raise SetupError("--sandbox-subnet must be between a /12 and a /28")
        self._listening, self._advertised = listening, settings.advertised(listening)
        self._firewall = Firewall()
        # Held from reading a record until its rules apply, so that older rules never win.
        self._applying = asyncio.Lock()

    @property
    def why_unavailable(self) -> str:
        if os.geteuid():
            return "a sandbox's network needs the worker to run as root"
        for program in ("ip", "nft"):
            if not shutil.which(program):
                return f"a sandbox's network needs {program} on the worker's PATH"
        return ""

    def choose_address(self) -> str:
        """Return a sandbox address: the second host of a /30 that no interface uses."""
        if why := self.why_unavailable:
            raise unavailable(why)
        taken = {name for _, name in socket.if_nameindex()}
        candidates = range(int(self._subnet[2]), int(self._subnet[-1]), 4)
        # Choose at random, so that workers on one host rarely collide.
        for number in random.sample(candidates, min(len(candidates), len(taken) + 1)):
            if _veth_name(address := IPv4Address(number)) not in taken:
                return str(address)
        raise unavailable(f"--sandbox-subnet {self._subnet} is full")

    def bind_ports(
        self, sandbox: pb.Sandbox, ports: Sequence[int], held: contextlib.ExitStack
    ) -> list[int]:
        """Add the sandbox's endpoints, and return the sockets that reserve their host ports."""
        descriptors = []
        for port in ports:
            reserved = held.enter_context(socket.socket())
            reserved.bind(("", 0))
            published = Address(self._advertised.host, reserved.getsockname()[1])
            sandbox.endpoints.add(port=port, address=str(published))
            descriptors.append(reserved.fileno())
        return descriptors

    def write_resolv_conf(self, folder: Path) -> Path:
        lines = [f"nameserver {server}\n" for server in self._nameservers(folder)]
        (path := folder / "resolv.conf").write_text("".join(lines))
        path.chmod(0o644)
        return path

    async def attach(self, folder: SandboxDir) -> None:
        address, name = IPv4Address(folder.record.address), namespace_path(folder.launch_id).name
        veth, policy = _veth_name(address), await asyncio.to_thread(self._build_policy, folder)
        if folder.record.sandbox.endpoints and not policy.ports:
            raise unavailable("a published port needs an IPv4 address in --listen or --advertise")
        await run_batch(
            ["ip", "-batch", "-"],
            f"netns add {name}",
            f"link add {veth} type veth peer name eth0 netns {name}",
            f"address add {address - 1}/30 dev {veth}",
            f"link set {veth} addrgenmode none up",
        )
        await self._apply(veth, policy)
        if folder.record.claim.resources.gpu_virtualized:
            # If conntrack fails, the sandbox still runs, and its checkpoints say why they fail.
            with contextlib.suppress(OSError):
                await asyncio.to_thread(conntrack.delete_flows, str(address))
        await run_batch(
            ["ip", "-netns", name, "-batch", "-"],
            "link set lo up",
            "link set eth0 addrgenmode none up",
            f"address add {address}/30 dev eth0",
            f"route add default via {address - 1}",
        )

    async def detach(self, launch_id: str) -> None:
        """Undo `attach`, even a partial one. This works without the sandbox's record."""
        if not (namespace := namespace_path(launch_id)).exists():
            return
        if await _find_veth(launch_id):
            await run_batch(["ip", "-netns", namespace.name, "link", "delete", "eth0"])
        await run_batch(["ip", "netns", "delete", namespace.name])
        # A firewall error must not block the teardown. Any later sync removes the rules.
        with contextlib.suppress(RewarmError):
            await self._firewall.sync()

    async def watch(self, adopted: Sequence[SandboxDir]) -> NoReturn:
        """Apply the current rules to adopted sandboxes, then keep repairing the firewall."""
        if os.geteuid():
            await asyncio.Event().wait()
        while True:
            try:
                async with self._applying:
                    await self._adopt(adopted)
                adopted = []
                await self._firewall.watch()
            except (RewarmError, OSError) as error:
                log.error("could not repair the firewall; will keep trying", error=str(error))
                await asyncio.sleep(_RETRY_SECONDS)

    async def update_rules(self, folder: SandboxDir) -> None:
        """Apply the rules in the sandbox's record, if it has an interface."""
        if folder.record.address:
            veth = _veth_name(IPv4Address(folder.record.address))
            async with self._applying:
                await self._apply(veth, await asyncio.to_thread(self._build_policy, folder))

    async def _apply(self, veth: str, policy: Policy) -> None:
        await self._firewall.sync({veth: policy})
        hosts = (host for host, *_ in policy.ports)
        if policy.loopback or any(it == WILDCARD or IPv4Address(it).is_loopback for it in hosts):
            forwarding.route_loopback(veth)

    async def _adopt(self, folders: Sequence[SandboxDir]) -> None:
        policies = {}
        for folder in folders:
            if folder.record.address and (veth := await _find_veth(original_id.read(folder.path))):
                try:
                    policies[veth] = await asyncio.to_thread(self._build_policy, folder)
                except RewarmError as error:
                    log.warning("left a sandbox's rules as they were", error=str(error))
        if policies:
            await self._firewall.sync(policies)

    def _build_policy(self, folder: SandboxDir) -> Policy:
        record = folder.record
        published = {
            endpoint.port: Address.parse(endpoint.address) for endpoint in record.sandbox.endpoints
        }
        names = {address.host for address in published.values()}
        hosts = {name: self._publish_addresses(name) for name in names}
        return Policy(
            record.address,
            [str(server) for server in self._nameservers(folder.path)],
            egress.build_rules(record.recipe.spec, self._allowed),
            [(host, it.port, port) for port, it in published.items() for host in hosts[it.host]],
            thunder_access.build_openings(record.thunder_access),
            thunder_access.find_loopback(record.thunder_access),
        )

    def _publish_addresses(self, advertised: str) -> set[str]:
        """List the addresses on which an endpoint with this host answers."""
        hosts = _resolve(advertised)
        if not Address(advertised, 0).is_loopback:
            # Debian gives the host's own name 127.0.1.1, which is not where others find it.
            hosts = {host for host in hosts if not IPv4Address(host).is_loopback}
        if any(map(_is_local, hosts)):
            return hosts
        # Behind NAT, callers arrive where the worker listens.
        return {WILDCARD} if self._listening.host == "::" else _resolve(self._listening.host)

    def _nameservers(self, folder: Path) -> list[IPv4Address]:
        """Return the name servers in the sandbox's resolv.conf, or those for a new sandbox."""
        servers = _read_nameservers(folder / "resolv.conf") or self._resolvers
        for path in _RESOLVER_FILES:
            servers = servers or _read_nameservers(path)
        return servers


def _read_nameservers(path: Path) -> list[IPv4Address]:
    """Return the file's IPv4 name servers, except loopback ones, which a sandbox cannot reach."""
    servers = []
    with contextlib.suppress(OSError):
        for words in map(str.split, path.read_text(errors="replace").splitlines()):
            if len(words) > 1 and words[0] == "nameserver":
                with contextlib.suppress(ValueError):
                    servers.append(IPv4Address(words[1]))
    return [server for server in servers if not server.is_loopback]


def _resolve(host: str) -> set[str]:
    try:
        return {str(info[4][0]) for info in socket.getaddrinfo(host, None, socket.AF_INET)}
    except (OSError, UnicodeError) as error:
        if isinstance(error, socket.gaierror) and error.errno == socket.EAI_AGAIN:
            # Do not treat a DNS outage as NAT, which would open the port on other addresses.
            raise unavailable(f"cannot look up {host} for a published port: {error}") from None
        return set()


def _is_local(address: str) -> bool:
    with socket.socket() as probe, contextlib.suppress(OSError):
        probe.bind((address, 0))
        return True
    return False


def _veth_name(address: IPv4Address) -> str:
    return f"{VETH_PREFIX}{int(address):08x}"


async def _find_veth(launch_id: str) -> str | None:
    """Ask the kernel for the host's end of the launch's veth."""
    command = ["ip", "-json", "-netns", namespace_path(launch_id).name, "link", "show", "eth0"]
    result = await commands.run(command, COMMAND_SECONDS)
    if result.status != 0:
        return None
    return socket.if_indextoname(json.loads(result.stdout)[0]["link_index"])
