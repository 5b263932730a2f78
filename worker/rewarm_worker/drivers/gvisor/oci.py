"""The OCI specs that gVisor sandboxes run under, by their `spec_version`.

runsc refuses a restore under other mounts, arguments, users or capabilities. So a version never
changes once it is released: add another, and the worker offers the old ones as restorable.
"""

from collections.abc import Callable
from typing import Any

from rewarm._values.sandboxes import DEFAULT_MAX_PROCESSES, DEFAULT_SHM_BYTES
from rewarm_worker import guest
from rewarm_worker.driver import SandboxConfig

Spec = dict[str, Any]

# These are Docker's defaults, without those for raw sockets and device nodes.
_CAPABILITIES = [
    *("CAP_AUDIT_WRITE", "CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_FSETID", "CAP_KILL"),
    *("CAP_NET_BIND_SERVICE", "CAP_SETFCAP", "CAP_SETGID", "CAP_SETPCAP", "CAP_SETUID"),
    "CAP_SYS_CHROOT",
]


def _version_1(config: SandboxConfig, writable_root: bool) -> Spec:
    spec, root = config.spec, config.root
    granted = _CAPABILITIES if root.user["uid"] == 0 else []
    shm_size = spec.shm_size_bytes or DEFAULT_SHM_BYTES
    mounts = [
        _mount("/proc", "proc", "proc"),
        _mount("/sys", "sysfs", "sysfs", "ro"),
        _mount("/dev", "tmpfs", "tmpfs", "mode=755"),
        _mount("/dev/shm", "tmpfs", "shm", "mode=1777", f"size={shm_size}"),
    ]
    if not writable_root and not any(bind.target.rstrip("/") == "/tmp" for bind in config.binds):
        mounts.append(_mount("/tmp", "tmpfs", "tmpfs", "mode=1777"))
    for source, target, read_only in config.binds:
        mounts.append(_mount(target, "bind", str(source), "rbind", "ro" if read_only else "rw"))
    network = {"path": str(config.network_namespace)} if config.network_namespace else {}
    return {
        "ociVersion": "1.0.2",
        "hostname": "sandbox",
        "root": {"path": str(root.path), "readonly": not writable_root},
        "process": {
            "args": list(root.main_command(spec)),
            "env": [f"{name}={value}" for name, value in sorted(config.env.items())],
            "cwd": spec.working_dir or root.working_dir,
            "user": root.user,
            "capabilities": {"bounding": _CAPABILITIES, "effective": granted, "permitted": granted},
            "rlimits": [{"type": "RLIMIT_NOFILE", "hard": 65536, "soft": 65536}],
            "noNewPrivileges": True,
        },
        "mounts": mounts,
        "linux": {
            "namespaces": [
                *({"type": kind} for kind in ("pid", "ipc", "uts", "mount")),
                {"type": "network"} | network,
            ]
        },
    }


def _version_2(config: SandboxConfig, writable_root: bool) -> Spec:
    """Run the command under init, and add a limit on processes."""
    spec = _version_1(config, writable_root)
    process, limit = spec["process"], config.spec.max_processes or DEFAULT_MAX_PROCESSES
    process["rlimits"].append({"type": "RLIMIT_NPROC", "hard": limit, "soft": limit})
    process["args"] = [*config.init_command, *process["args"]]
    # Init starts each process as the image's user, and without CAP_SYS_ADMIN. That lets init set
    # the host name, and lets the bridge start while the sandbox is at its limit of processes.
    process["user"] = {"uid": 0, "gid": 0}
    granted = [*_CAPABILITIES, "CAP_SYS_ADMIN"]
    process["capabilities"] = {"bounding": granted, "effective": granted, "permitted": granted}
    spec["mounts"].append(_mount(guest.RUN_PATH, "tmpfs", "tmpfs", "mode=755"))
    return spec


def _mount(target: str, kind: str, source: str, *options: str) -> Spec:
    return {"destination": target, "type": kind, "source": source, "options": list(options)}


# Cold starts use the last version.
SPEC_BUILDERS: dict[str, Callable[[SandboxConfig, bool], Spec]] = {"1": _version_1, "2": _version_2}
