"""The virtual hardware of one microVM, and the QEMU arguments that build it.

A snapshot restores only onto the same devices. So a change here needs a new SPEC_VERSION, and the
worker must go on offering the old one.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from rewarm import compat
from rewarm import v1 as pb
from rewarm._system.microvms import Version
from rewarm._values.sandboxes import microvm_faults
from rewarm.errors import InvalidArgument
from rewarm_worker.drivers.qemu import launcher, ports, tap

SPEC_VERSION = "1"
MACHINE_TYPE, ACCELERATOR = "machine_type", "accelerator"
# In a sandbox's folder, and among its checkpoint files.
MACHINE_FILE = "machine.json"
# In a sandbox's folder.
KERNEL, INITRAMFS, DISK, JAIL, CONSOLE = "vmlinuz", "initramfs", "disk", "jail", "console.log"

_MIB = 2**20
# QEMU's heap, and under TCG its translated code, count towards the sandbox's limit.
_VMM_BYTES = {"kvm": 48 * _MIB, "tcg": 96 * _MIB}
_TRANSLATED_MIB = 32
_KERNEL_OPTIONS = "console=ttyS0 quiet panic=-1 reboot=t no_timer_check i8042.nokbd i8042.noaux"
# The emulated TSC is the host's own, whose rate would change in a move.
_TCG_KERNEL_OPTIONS = "tsc=unstable tsc_early_khz=2000000 mitigations=off cryptomgr.notests"
# QEMU gives up root by itself once it has opened its files, so it must be allowed to.
_SECCOMP = "on,obsolete=deny,elevateprivileges=allow,spawn=deny,resourcecontrol=deny"


@dataclass(frozen=True)
class Machine:
    """The hardware that a restore must reproduce, beyond what the snapshot's runtime records."""

    cpu_identity: Mapping[str, str]
    """The vendor, the model and the like, as properties of QEMU's CPU."""
    cpu_count: int
    guest_bytes: int
    limit_bytes: int

    @classmethod
    def plan(cls, resources: pb.Resources, accelerator: str, identity: Mapping[str, str]) -> Self:
        if faults := list(microvm_faults(resources)):
            raise InvalidArgument.of(faults)
        limit, cpu_count = resources.memory_bytes, math.ceil(resources.cpu_millis / 1000)
        # The host also keeps a thread for each CPU, and two sets of page tables for the memory.
        guest_bytes = limit - _VMM_BYTES[accelerator] - (cpu_count - 1) * _MIB - limit // 200
        return cls(identity, cpu_count, guest_bytes // (2 * _MIB) * 2 * _MIB, limit)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(**json.loads((folder / MACHINE_FILE).read_bytes()))

    def save(self, folder: Path) -> None:
        (folder / MACHINE_FILE).write_text(json.dumps(asdict(self)))

    def check_restore(self, resources: pb.Resources) -> None:
        """Raise unless the guest, whose hardware cannot change, would get these resources."""
        if resources.memory_bytes != self.limit_bytes:
            rule = f"must stay {self.limit_bytes}, since a microVM keeps its size"
            raise InvalidArgument.of([("spec.resources.memory_bytes", rule)])
        if resources.cpu_millis > 1000 * self.cpu_count:
            rule = f"may be at most {1000 * self.cpu_count}, since a microVM keeps its CPUs"
            raise InvalidArgument.of([("spec.resources.cpu_millis", rule)])


def hardware_arguments(machine: Machine, runtime: compat.Runtime, has_network: bool) -> list[str]:
    """Return the machine's devices. Its CPU has exactly the runtime's features, or QEMU exits."""
    accelerator = runtime.attribute(ACCELERATOR)
    identity = [f"{name}={value}" for name, value in machine.cpu_identity.items()]
    features = [f"{name}=on" for name in sorted(runtime.cpu_features)]
    absent = "sata=off,smbus=off,usb=off,vmport=off,i8042=off,smm=off"
    memory = f"size={machine.guest_bytes},mem-path=/dev/fd/{launcher.MEMORY_FD},share=on"
    words = ["-nodefaults", "-no-user-config", "-display", "none", "-no-reboot"]
    words += ["-machine", f"{runtime.attribute(MACHINE_TYPE)},{absent},memory-backend=ram"]
    words += ["-accel", f"tcg,tb-size={_TRANSLATED_MIB}" if accelerator == "tcg" else accelerator]
    words += ["-cpu", ",".join(["base", *identity, *features, "enforce=on"])]
    words += ["-smp", str(machine.cpu_count), "-m", f"{machine.guest_bytes}B"]
    words += ["-object", f"memory-backend-file,id=ram,{memory}", "-serial", f"file:{CONSOLE}"]
    words += ports.arguments()
    words += ["-drive", f"if=none,id=root,file={DISK},format=raw,readonly=on,file.locking=off"]
    words += ["-device", "virtio-blk-pci,drive=root,num-queues=1"]
    # The guest hands back the memory that it frees, which would otherwise be in every snapshot.
    words += ["-device", "virtio-balloon-pci,free-page-reporting=on"]
    return [*words, *(tap.ARGUMENTS if has_network else ())]


def boot_arguments(accelerator: str, *, is_restore: bool) -> list[str]:
    """Return the arguments that boot the guest, or that make QEMU wait for its saved state.

    A restore boots no kernel, but names one, since -kernel adds firmware that the state includes.
    """
    options = f"{_KERNEL_OPTIONS} {_TCG_KERNEL_OPTIONS if accelerator == 'tcg' else ''}"
    cold = ["-initrd", INITRAMFS, "-append", f"{options} -- supervise"]
    return ["-kernel", KERNEL, *(["-incoming", "defer"] if is_restore else cold)]


def confinement_arguments(version: Version) -> list[str]:
    """Return the arguments that run QEMU as a user of its own, in an empty root, under seccomp."""
    user = f"{launcher.OWN_UID}:{launcher.OWN_UID}"
    words = ["-run-with", f"chroot={JAIL}"] if version >= (8, 1) else ["-chroot", JAIL]
    words += ["-run-with", f"user={user}"] if version >= (9, 1) else ["-runas", user]
    return [*words, "-sandbox", _SECCOMP]
