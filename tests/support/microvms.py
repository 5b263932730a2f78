"""Workers that run microVMs. They always emulate the CPU, and never open /dev/kvm."""

from tests.conftest import require_program

# A whole CPU halves the time that a guest takes to boot.
RESOURCES = {"cpu_millis": 1000, "memory_bytes": 256 * 2**20}


def microvm_flags(qemu="qemu-system-x86_64"):
    programs = "--qemu", require_program(qemu), "--kernel", require_program("vmlinuz")
    return "--sandbox-class", "microvm", "--accel", "tcg", *programs


def microvm_spec(rootfs, script=None, **fields):
    command = {"command": ["sh", "-c", script]} if script else {"no_command": True}
    return (
        {"sandbox_class": "microvm", "rootfs": str(rootfs), "resources": RESOURCES}
        | command
        | fields
    )
