"""What a host needs to run microVMs. The worker and `rewarm doctor` both check it."""

import gzip
import lzma
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import zstandard

from rewarm._system import commands
from rewarm.errors import SetupError

Accelerator = Literal["kvm", "tcg"]
Version = tuple[int, int]

DEFAULT_QEMU = Path("qemu-system-x86_64")
OLDEST_QEMU = 7, 2
_QEMU_REMEDY = "install QEMU (`apt-get install qemu-system-x86`), or name it with --qemu"
_KERNEL_REMEDY = "give --kernel a vmlinuz whose modules are in ../lib/modules from its folder"
_KVM = Path("/dev/kvm")
# ext4 asks for a CRC driver by name, so it does not list one among its dependencies.
_OPTIONAL_MODULES = ("crc32c_generic",)
_MODULES = (
    *("virtio_pci", "virtio_console", "virtio_blk", "virtio_net", "virtio_balloon"),
    *("ext4", "overlay"),
)
_DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".ko": bytes,
    ".gz": gzip.decompress,
    ".xz": lzma.decompress,
    ".zst": zstandard.decompress,
}
# These are offsets in the header of Linux's x86 boot protocol.
_MAGIC, _VERSION_POINTER, _SETUP_START = 0x202, 0x20E, 0x200


class Kernel(NamedTuple):
    release: str
    image: bytes
    modules: list[bytes]
    """Those that a guest needs and that are not built in, in the order to load them."""


def check_host(accelerator: Accelerator) -> None:
    if platform.machine() != "x86_64":
        raise SetupError(f"microVMs need x86-64, and this is {platform.machine()}")
    if os.geteuid():
        raise SetupError("microVMs need root, which confines each QEMU under a user of its own")
    if accelerator == "kvm" and not (_KVM.is_char_device() and os.access(_KVM, os.W_OK)):
        raise SetupError(
            f"this host has no usable {_KVM}; enable KVM, or pass --accel tcg to emulate the "
            "CPU, which is slow and is no boundary against a hostile guest"
        )
    if not shutil.which("mke2fs"):
        raise SetupError("microVMs need mke2fs on PATH; run `apt-get install e2fsprogs`")


def find_qemu(given: Path | None) -> Path:
    name = given or DEFAULT_QEMU
    if not (path := shutil.which(name.absolute() if name.is_file() else name)):
        raise SetupError(f"{name} is not an executable, here or on PATH; {_QEMU_REMEDY}")
    return Path(path)


def read_qemu_version(path: Path) -> Version:
    """Return the version that is installed now, which an upgrade can change at any time."""
    try:
        version = _ask_version(path, path.stat().st_ctime_ns)
    except (OSError, subprocess.SubprocessError) as error:
        raise SetupError(f"cannot run {path}: {error}") from None
    if version < OLDEST_QEMU:
        raise SetupError(
            "{} is QEMU {}.{}; install {}.{} or later".format(path, *version, *OLDEST_QEMU)
        )
    return version


@lru_cache(4)
def _ask_version(path: Path, _changed: int) -> Version:
    """Run QEMU for its version. `_changed` only keys the cache, so that an upgrade is noticed."""
    command = [str(path), "--version"]
    output = subprocess.run(command, capture_output=True, timeout=60, env=commands.child_env())
    if not (found := re.search(rb"QEMU emulator version (\d+)\.(\d+)", output.stdout)):
        raise SetupError(f"{path} --version shows no version of QEMU; {_QEMU_REMEDY}")
    return int(found[1]), int(found[2])


def load_kernel(path: Path | None) -> Kernel:
    """Read a kernel, and its modules from ../lib/modules, as a distribution lays them out."""
    if path is None:
        raise SetupError(f"the class microvm needs a kernel; {_KERNEL_REMEDY}")
    try:
        image = path.read_bytes() if path.is_file() else b""
        if image[_MAGIC : _MAGIC + 4] != b"HdrS":
            problem = "is no Linux kernel for x86 (a vmlinuz)" if path.exists() else "is missing"
            raise SetupError(f"--kernel {path} {problem}; {_KERNEL_REMEDY}")
        start = _SETUP_START + int.from_bytes(image[_VERSION_POINTER:][:2], "little")
        release = image[start : start + 64].partition(b" ")[0].decode(errors="replace")
        folder = path.resolve().parent.parent / "lib/modules" / release
        return Kernel(release, image, _load_modules(folder))
    except OSError as error:
        problem = f"cannot read {error.filename}: {error.strerror}"
        raise SetupError(f"{problem}; {_KERNEL_REMEDY}") from None


def _load_modules(folder: Path) -> list[bytes]:
    """Read the modules that a guest needs, each after its dependencies.

    The dependencies come from the modules themselves, since an unpacked package has no modules.dep.
    """
    built_in = set(map(_module_name, (folder / "modules.builtin").read_text().split()))
    files = {_module_name(path.name): path for path in (folder / "kernel").rglob("*.ko*")}
    loaded: dict[str, bytes] = {}

    def load(name: str) -> None:
        if name in built_in or name in loaded:
            return
        if name not in files:
            raise SetupError(f"the guest's kernel needs the module {name}, which {folder} lacks")
        content = _DECOMPRESSORS[files[name].suffix](files[name].read_bytes())
        for needed in re.findall(rb"\0depends=([^\0]+)", content)[:1]:
            for dependency in needed.decode().split(","):
                load(_module_name(dependency))
        loaded[name] = content

    for name in (*(name for name in _OPTIONAL_MODULES if name in files), *_MODULES):
        load(name)
    return list(loaded.values())


def _module_name(path: str) -> str:
    return Path(path).name.partition(".")[0].replace("-", "_")
