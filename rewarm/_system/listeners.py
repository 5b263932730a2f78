"""The loopback addresses on which a data folder's servers are currently listening.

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
def announce(data_dir: Path, bound: Iterable[Address]) -> Iterator[None]:
    """Hold the locks for these listening sockets. Errors, such as a full disk, are ignored."""
    with contextlib.ExitStack() as stack:
        for host, port in {(item.host.removeprefix("::ffff:"), item.port) for item in bound}:
            for address in (Address(ip, port) for ip in _LOOPBACK_OF.get(host, [host])):
                with contextlib.suppress(OSError):
                    (path := _lock_file(data_dir, address)).parent.mkdir(exist_ok=True)
                    fcntl.flock(stack.enter_context(path.open("w")), fcntl.LOCK_EX)
                    stack.callback(path.unlink, missing_ok=True)
        yield


def find(data_dir: Path, address: Address) -> Address | None:
    """Resolve `address` to the IP address on which a server of this folder listens, if any."""
    if not address.is_loopback:
        return None
    hosts = ["127.0.0.1", "::1"] if address.host.lower() == "localhost" else [address.host]
    for candidate in (Address(host, address.port) for host in hosts):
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
