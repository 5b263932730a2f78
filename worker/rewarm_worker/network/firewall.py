"""Keeps the host's nftables table in sync with the sandboxes of all its workers.

The workers share a folder, so that any of them can rewrite the table:

lock          held while the table or this folder changes
VETH          a sandbox's Policy, once nft has applied it
applied       the ruleset's generation and the forwarding switches, as the last writer left them

The folder belongs to the network namespace, as the table does, and not to a --host-dir.
"""

import asyncio
import contextlib
import errno
import fcntl
import json
import socket
import struct
from collections.abc import AsyncIterator, Iterable, Mapping
from pathlib import Path
from typing import NoReturn

import structlog

from rewarm._system import commands, tasks
from rewarm.errors import FailedPrecondition
from rewarm_worker.network import forwarding, ruleset
from rewarm_worker.network.ruleset import VETH_PREFIX, Policy
from rewarm_worker.system import file_ops

log = structlog.get_logger()

COMMAND_SECONDS = 30
# Sysctls are polled. The pause limits the rate of repairs if another program keeps undoing them.
_POLL_SECONDS, _PAUSE_SECONDS, _LOCK_SECONDS = 1, 0.1, 0.005
# Asking the kernel over netlink whether the ruleset has changed costs less than running nft.
_NETLINK_NETFILTER, _NFNLGRP_NFTABLES, _NLM_F_REQUEST = 12, 7, 1
_NFT_MSG_NEWGEN, _NFT_MSG_GETGEN = 0xA0F, 0xA10


class Firewall:
    def __init__(self) -> None:
        self._folder = Path("/run/rewarm-networks", str(Path("/proc/self/ns/net").stat().st_ino))
        self._lock = asyncio.Lock()

    async def sync(self, added: Mapping[str, Policy] | None = None) -> None:
        """Set these policies by veth, drop those whose veth is gone, and repair any damage."""
        try:
            async with self._locked():
                await self._sync(added or {})
        except OSError as error:
            raise unavailable(f"cannot set up the firewall: {error}") from None

    async def watch(self) -> NoReturn:
        """Sync whenever the table or the forwarding switches have changed."""
        # Leave the host untouched until a sandbox on it has had a network.
        while not self._folder.exists():  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        with _subscribe() as events:
            while True:
                switches = _read_switches()
                await self.sync()
                await asyncio.sleep(_PAUSE_SECONDS)
                while not await _has_changed(events, ruleset.TABLE, _POLL_SECONDS):
                    if switches != _read_switches():
                        break
                    await asyncio.sleep(_PAUSE_SECONDS)

    async def _sync(self, added: Mapping[str, Policy]) -> None:
        veths = {name for _, name in socket.if_nameindex() if name.startswith(VETH_PREFIX)}
        saved = {path.name for path in self._folder.glob(f"{VETH_PREFIX}*")}
        added = {veth: policy for veth, policy in added.items() if veth in veths}
        generation, switches = _read_generation(), _read_switches()
        is_intact = self._load("applied") == [generation, switches, bool(veths)]
        if is_intact and not added and saved <= veths:
            return
        outdated = (saved - veths) | (saved & added.keys())
        removed = self._load_policies(outdated)
        if not veths:
            forwarding.replace(forwarding.read(switches), forwarding.OURS, forwarding.OFF)
            script, switches = list(ruleset.DELETE_TABLE), _read_switches()
        elif is_intact and len(removed) == len(outdated):
            script = [line for item in removed.items() for line in ruleset.remove_sandbox(*item)]
            script += [line for item in added.items() for line in ruleset.add_sandbox(*item)]
        else:
            policies = self._load_policies(saved & veths) | added
            script = list(ruleset.replace_table(policies, switches))
            log.info("rewriting the firewall table", sandboxes=len(veths))
        await run_batch(["nft", "-f", "-"], *script)
        for veth in saved - veths:
            (self._folder / veth).unlink()
        for veth, policy in added.items():
            self._save(veth, policy)
        if veths:
            # Enable forwarding only after the table that restricts it is in place.
            switches = forwarding.replace(switches, forwarding.OFF, forwarding.OURS)
            veth_switches = forwarding.read(added if is_intact else veths)
            forwarding.replace(veth_switches, forwarding.OFF, forwarding.OURS)
        # Compute the generation: reading it could hide a concurrent change by another program.
        self._save("applied", [generation + 1, switches, bool(veths)])

    def _load_policies(self, veths: Iterable[str]) -> dict[str, Policy]:
        """Load the readable policies. A sandbox without one is blocked until it is adopted."""
        policies = {}
        for veth in veths:
            fields = self._load(veth)
            if isinstance(fields, list) and len(fields) == len(Policy._fields):
                policies[veth] = Policy(*fields)
        return policies

    def _load(self, name: str) -> object:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return json.loads((self._folder / name).read_bytes())
        return None

    def _save(self, name: str, value: object) -> None:
        file_ops.replace(self._folder / name, json.dumps(value).encode())

    @contextlib.asynccontextmanager
    async def _locked(self) -> AsyncIterator[None]:
        async with self._lock:
            self._folder.mkdir(parents=True, exist_ok=True)
            with (self._folder / "lock").open("w") as lock:
                # Poll, since a thread that blocks on the lock cannot be cancelled.
                while not file_ops.try_lock(lock.fileno(), fcntl.LOCK_EX):  # noqa: ASYNC110
                    await asyncio.sleep(_LOCK_SECONDS)
                yield


def _read_switches() -> dict[str, str]:
    """Read the forwarding switches of the host's own interfaces; none if it is a router."""
    if forwarding.is_global():
        return {}
    names = (name for _, name in socket.if_nameindex() if not name.startswith(VETH_PREFIX))
    return forwarding.read(["default", *names])


async def run_batch(command: list[str], *lines: str) -> None:
    outcome = await commands.run(command, COMMAND_SECONDS, stdin="\n".join([*lines, ""]))
    if problem := outcome.describe_error(command[0]):
        raise unavailable(problem)


def unavailable(message: str) -> FailedPrecondition:
    return FailedPrecondition("NETWORK_UNAVAILABLE", message)


def _read_generation() -> int:
    """Return the ruleset's generation, which each nftables transaction increments."""
    with _open_netlink() as netlink:
        netlink.send(struct.pack("=IHH12x", 20, _NFT_MSG_GETGEN, _NLM_F_REQUEST))
        response = netlink.recv(4096)
    if struct.unpack_from("=H", response, 4)[0] != _NFT_MSG_NEWGEN:
        raise OSError("the kernel has no nftables, or the worker lacks CAP_NET_ADMIN")
    return int.from_bytes(response[24:28])


def _subscribe() -> socket.socket:
    """Open a socket that receives every change of the ruleset."""
    netlink = _open_netlink()
    try:
        netlink.bind((0, 1 << (_NFNLGRP_NFTABLES - 1)))
    except OSError:
        netlink.close()
        raise
    netlink.setblocking(False)
    return netlink


async def _has_changed(events: socket.socket, table: str, seconds: float) -> bool:
    """Wait up to `seconds` for changes, and return whether one may concern this table."""
    await tasks.finishes_within(seconds, commands.wait_readable(events.fileno()))
    is_named = False
    while True:
        try:
            is_named |= f"{table}\0".encode() in events.recv(2**16)
        except BlockingIOError:
            return is_named
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            is_named = True


def _open_netlink() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)
