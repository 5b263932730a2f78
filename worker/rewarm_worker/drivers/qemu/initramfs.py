"""Writes the archive that a guest boots from. worker/init/vm_boot.c reads its files."""

import stat
from collections.abc import Iterator, Sequence

from rewarm._values.sandboxes import DEFAULT_MAX_PROCESSES, DEFAULT_SHM_BYTES
from rewarm_worker import guest
from rewarm_worker.driver import SandboxConfig
from rewarm_worker.drivers.qemu import tap
from rewarm_worker.guest.protocol import encode_fields


def build(config: SandboxConfig, modules: Sequence[bytes]) -> bytes:
    """Return the archive. It has the sandbox's env, and so is secret."""
    files = {"init": guest.load_init_binary(), "config": b"".join(_describe(config))}
    files |= {f"module-{number}": module for number, module in enumerate(modules)}
    return b"".join(
        _entry(name, content) for name, content in (files | {"TRAILER!!!": b""}).items()
    )


def _describe(config: SandboxConfig) -> Iterator[bytes]:
    spec, root = config.spec, config.root
    yield encode_fields(spec.max_processes or DEFAULT_MAX_PROCESSES)
    yield encode_fields(spec.shm_size_bytes or DEFAULT_SHM_BYTES)
    yield encode_fields(tap.GUEST_ADDRESS if config.network_namespace else "", tap.GATEWAY)
    yield encode_fields(spec.working_dir or root.working_dir)
    yield encode_fields([*config.init_command, *root.main_command(spec)])
    yield encode_fields([f"{name}={value}" for name, value in sorted(config.env.items())])


def _entry(name: str, content: bytes) -> bytes:
    """Return one file in cpio's "newc" format."""
    mode, links = stat.S_IFREG | 0o555, 1
    numbers = 0, mode, 0, 0, links, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0
    header = f"070701{''.join(f'{number:08x}' for number in numbers)}{name}\0".encode()
    return b"".join(part + bytes(-len(part) % 4) for part in (header, content))
