"""Executes QEMU, after the set-up that must happen in QEMU's own process.

The shim runs this file as a script, in the sandbox's folder. It imports nothing of Rewarm's, nor
pathlib, so that it starts in milliseconds.
"""

# ruff: noqa: PTH123
import fcntl
import json
import os
import resource
import signal
import struct
import sys

# In the sandbox's folder.
PLAN_FILE, LOG_FILE = "launch.json", "qemu.log"
# Among the checkpoint files: the pages that the guest has touched, and where each run of them goes.
PAGES_FILE, EXTENTS_FILE = "memory", "memory.extents"
EXTENT = struct.Struct("<QQ")
# The descriptors that QEMU finds open.
STDOUT_FD, STDERR_FD, MEMORY_FD, _CLAIM_FD = range(10, 14)
# In QEMU's arguments, this stands for a user id that no other process has.
OWN_UID = "OWN_UID"
_FIRST_UID = 0x70000000
# This bounds the logs that a guest can fill.
_MAX_FILE_BYTES = 2**18


def copy_range(source: int, target: int, offset: int, length: int) -> None:
    """Copy bytes from an offset of one file to the position of another, in the kernel."""
    end = offset + length
    while offset < end:
        if not (count := os.sendfile(target, source, offset, end - offset)):
            raise OSError("a file of the guest's memory ends early")
        offset += count


def _create_memory(size: int, checkpoint: str | None) -> int:
    """Create the guest's memory. Saved pages are copied, so nothing changes them after a check."""
    memory = os.memfd_create("guest")
    os.ftruncate(memory, size)
    if checkpoint:
        pages, position = os.open(f"{checkpoint}/{PAGES_FILE}", os.O_RDONLY), 0
        with open(f"{checkpoint}/{EXTENTS_FILE}", "rb") as extents:
            for offset, length in EXTENT.iter_unpack(extents.read()):
                os.lseek(memory, offset, os.SEEK_SET)
                copy_range(pages, memory, position, length)
                position += length
    return memory


def main() -> None:
    os.dup2(1, STDOUT_FD)
    os.dup2(2, STDERR_FD)
    log = os.open(LOG_FILE, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    os.dup2(log, 1)
    os.dup2(log, 2)
    with open(PLAN_FILE, "rb") as stream:
        plan = json.load(stream)
    os.dup2(os.open(plan["claim_file"], os.O_RDONLY), _CLAIM_FD)
    fcntl.flock(_CLAIM_FD, fcntl.LOCK_EX)
    # Join the cgroup first, since memory is charged to the process that first writes it.
    for members in plan["cgroup_files"]:
        with open(members, "w") as stream:
            stream.write("0")
    os.dup2(_create_memory(plan["guest_bytes"], plan["checkpoint"]), MEMORY_FD)
    resource.setrlimit(resource.RLIMIT_FSIZE, (_MAX_FILE_BYTES, _MAX_FILE_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    user = f"{OWN_UID}:{OWN_UID}"
    own_user = user.replace(OWN_UID, str(_FIRST_UID + os.getpid()))
    command = [word.replace(user, own_user) for word in plan["command"]]
    os.execvpe(command[0], command, {"PATH": os.environ.get("PATH", os.defpath)})


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"cannot start QEMU: {error}")
