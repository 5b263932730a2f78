"""Init's binary and its command lines."""

import functools
import platform
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from rewarm import v1 as pb
from rewarm.errors import SetupError

# Where a driver mounts the binary. /dev is a tmpfs, so the mount point leaves the image unchanged.
INIT_PATH = "/dev/rewarm-init"
# The bridge runs from this file, since gVisor cannot exec /proc/1/exe. Any release's bridge works
# with any init, since their greeting never changes.
BRIDGE_COMMAND = (INIT_PATH, "bridge")
HOSTS_PATH, HOSTNAME_PATH = "/etc/hosts", "/etc/hostname"
# Init publishes the sandbox's id in this folder, on which a driver mounts a tmpfs.
RUN_PATH = "/run/rewarm"

_INSTALLED_NAME = "init"
_MAX_HOST_NAME = 64
_FAILURE_PREFIX = b"rewarm-init: "
_FAILURE_EXIT_CODES = (125, 127)
_MAX_FAILURE_BYTES = 512


def find_init_binary() -> Path:
    """Return the path of init for this machine's architecture."""
    path = Path(__file__).with_name("bin") / f"rewarm-init-{platform.machine()}"
    if not path.is_file():
        raise SetupError(
            f"this installation of Rewarm has no init for {platform.machine()} ({path} is missing);"
            " install Rewarm again on this machine, or run `make compiled` in a checkout"
        )
    return path


@functools.cache
def load_init_binary() -> bytes:
    """Read init once, so that upgrading the package changes nothing until the worker restarts."""
    return find_init_binary().read_bytes()


def install_init(folder: Path) -> Path:
    """Give a sandbox's folder its own copy of init, for the driver to mount at INIT_PATH."""
    path = folder / _INSTALLED_NAME
    path.write_bytes(load_init_binary())
    path.chmod(0o555)
    return path


def is_init_installed(folder: Path) -> bool:
    return (folder / _INSTALLED_NAME).exists()


def host_name(sandbox_id: str) -> str:
    return sandbox_id[:_MAX_HOST_NAME]


def is_mounted(path: str, spec: pb.SandboxSpec) -> bool:
    """Return whether a path is in one of the user's mounts, where Rewarm must not change it."""
    return any(PurePosixPath(path).is_relative_to(mount.target) for mount in spec.mounts)


def init_command(
    command: Sequence[str],
    *,
    sandbox_id: str,
    user: str,
    env: Mapping[str, str],
    keep_hosts: bool = False,
    keep_hostname: bool = False,
    stop_signal: int = signal.SIGTERM,
    volumes: Sequence[str] = (),
    fifos: Sequence[str] = (),
    waits: bool = False,
    links: Sequence[tuple[str, str]] = (),
) -> list[str]:
    """Return the arguments of a sandbox's first process. Without a command, init only serves.

    `env` is the env that the runtime gives to init, and none of it appears in the result. It shows
    whether HOME was set on purpose, since runtimes otherwise fill in root's. Set `keep_hosts` or
    `keep_hostname` if that file in /etc is a mount of the user's, which init must not edit. With
    `waits`, the command starts only at `GuestClient.start_command`.
    """
    options = ["--id", sandbox_id, "--user", user or "0"]
    options += ["--keep-home"] if env.get("HOME") else []
    options += ["--keep-hosts"] if keep_hosts else []
    options += ["--keep-hostname"] if keep_hostname else []
    options += ["--stop-signal", str(stop_signal)] if stop_signal != signal.SIGTERM else []
    options += [word for path in volumes for word in ("--volume", path)]
    options += [word for path in fifos for word in ("--fifo", path)]
    options += ["--wait"] if waits else []
    options += [word for path, target in links for word in ("--link", path, target)]
    return [INIT_PATH, "run", *options, "--", *command]


def parse_start_failure(exit_code: int | None, stderr: bytes) -> str | None:
    """Return why init could not start the main command, or None if the command ran.

    `stderr` is the start of the sandbox's standard error.
    """
    if exit_code not in _FAILURE_EXIT_CODES or not stderr.startswith(_FAILURE_PREFIX):
        return None
    text = stderr[len(_FAILURE_PREFIX) : _MAX_FAILURE_BYTES].decode(errors="replace").strip()
    return "".join(character if character.isprintable() else "?" for character in text)
