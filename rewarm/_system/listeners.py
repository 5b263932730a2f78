"""Tells which loopback addresses the servers of a data folder listen on, right now.

For each address, a server locks an empty file in the folder. The lock ends with the process, so a
program that takes the port afterwards is never mistaken for the server.
"""

import contextlib
import fcntl
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from rewarm._system.machine import boot_id
from rewarm._values.addresses import Address

_LOOPBACK_OF = {"0.0.0.0": ["127.0.0.1"], "::": ["127.0.0.1", "::1"]}


@contextlib.contextmanager
def announced(data_dir: Path, bound: Iterable[Address]) -> Iterator[None]:
    """Hold the locks for these listening sockets. A full disk does without."""
    with contextlib.ExitStack() as held:
        for host, port in {(each.host.removeprefix("::ffff:"), each.port) for each in bound}:
            for address in (Address(each, port) for each in _LOOPBACK_OF.get(host, [host])):
                with contextlib.suppress(OSError):
                    (path := _lock_file(data_dir, address)).parent.mkdir(exist_ok=True)
                    fcntl.flock(held.enter_context(path.open("w")), fcntl.LOCK_EX)
                    held.callback(path.unlink, missing_ok=True)
        yield


def find(data_dir: Path, address: Address) -> Address | None:
    """Give the IP address at which a server of this folder has `address`, if one has it."""
    if not address.is_loopback:
        return None
    hosts = ["127.0.0.1", "::1"] if address.host.lower() == "localhost" else [address.host]
    for candidate in (Address(each, address.port) for each in hosts):
        with contextlib.suppress(OSError), _lock_file(data_dir, candidate).open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return candidate
    return None


def _lock_file(data_dir: Path, address: Address) -> Path:
    # Hosts and containers can share a folder, but each has a loopback of its own.
    network = "local"
    if sys.platform == "linux":
        network = f"{boot_id()}-{Path('/proc/self/ns/net').stat().st_ino}"
    return data_dir / "listening" / f"{address}@{network}"
