"""Real workers with real sandboxes, their cleanup, and helpers that inspect a sandbox."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import tempfile
import zlib
from pathlib import Path

import psutil

from rewarm import v1 as pb
from rewarm_worker.system import original_id
from tests.support.disk_use import link_runsc
from tests.support.leftovers import OWN_NETWORK, cgroups
from tests.support.processes import BIN, Process, eventually

OLD_RUNSC = "runsc-20221219"
# TEST_RUNSC is the path of a build to test instead, such as gVisor's latest release.
RECENT_RUNSC = os.environ.get("TEST_RUNSC")
NEW_RUNSC = RECENT_RUNSC or "runsc-20240729"
SMALL_RESOURCES = {"cpu_millis": 500, "memory_bytes": 256 * 2**20}
# Prints a random number, which exists only in memory, and a count, three times a second. Each tick
# costs gVisor about 8 ms of CPU. It waits in `read`, because starting a `sleep` would cost more.
COUNTER = (
    'n=$RANDOM$RANDOM; i=0; sleep 9999 | while :; do i=$((i+1)); echo "$n $i"; read -t 0.3 _; done'
)


def make_rootfs(folder, busybox):
    (folder / "bin").mkdir(parents=True)
    shutil.copy(busybox, folder / "bin/busybox")
    for name in subprocess.check_output([folder / "bin/busybox", "--list"], text=True).split():
        if name != "busybox":
            (folder / "bin" / name).symlink_to("busybox")
    return folder


def copy_runsc(runsc, folder):
    """Copy a build into a folder, with its gvisor-bin if it has one, and return the copy."""
    if (sidecars := Path(runsc).resolve().with_name("gvisor-bin")).is_dir():
        shutil.copytree(sidecars, folder / sidecars.name)
    return Path(shutil.copy(runsc, folder / "runsc"))


def unmount_null_netns(runsc_root):
    """Remove the mount that a recent runsc leaves, unless it has a mount namespace of its own."""
    if os.path.ismount(runsc_root / "null-netns"):
        subprocess.run(["umount", runsc_root / "null-netns"], check=True)


def podman_run_folder(folder):
    """podman takes at most 50 characters for it."""
    return Path(tempfile.gettempdir(), f"rewarm-{zlib.crc32(bytes(folder)):x}")


def own_podman(folder):
    """The machine's own images and containers stay out of it. vfs leaves no mounts."""
    folder.mkdir(parents=True, exist_ok=True)
    run = podman_run_folder(folder)
    storage = f'[storage]\ndriver = "vfs"\ngraphroot = "{folder}/podman"\nrunroot = "{run}"\n'
    engine = f'[engine]\ntmp_dir = "{run}/tmp"\nlock_type = "file"\nevents_logger = "none"\n'
    engine += 'cgroup_manager = "cgroupfs"\n'
    for name, text in (("storage.conf", storage), ("containers.conf", engine)):
        (folder / name).write_text(text)
    return {
        "CONTAINERS_STORAGE_CONF": folder / "storage.conf",
        "CONTAINERS_CONF": folder / "containers.conf",
    }


def tripwire(*patterns):
    """Return an env that makes a worker kill itself at one step. See tripwire/sitecustomize.py."""
    return {
        "PYTHONPATH": str(Path(__file__).with_name("tripwire")),
        "TRIPWIRE": "\n".join(patterns),
    }


class Worker(Process):
    def __init__(self, folder, server, worker_id, *flags, env=None, prefix=()):
        self.id, self.worker_dir = worker_id, folder / "data/workers" / worker_id
        self.prefix = list(map(str, prefix))
        command = [*prefix, BIN / "rewarm-worker", "--server", server.address]
        command += ["--worker-id", worker_id, "--data-dir", folder / "data", *flags]
        own = {"REWARM_SANDBOX_CLASS": "gvisor"} | own_podman(folder.parent)
        super().__init__(command, folder, "worker", own | (env or {}))
        self.host_dir = Path(self.env["REWARM_HOST_DIR"])

    def share_runsc(self):
        """Spare a new worker from writing its copy of runsc, which the test must then not change.

        It still copies a build that is the test's own, and under a tripwire or a release's code.
        """
        flags = dict(itertools.pairwise(self.command))
        runsc = flags.get("--runsc", self.env.get("REWARM_RUNSC"))
        is_packaged = runsc and runsc in map(shutil.which, (OLD_RUNSC, NEW_RUNSC))
        if is_packaged and not (
            RECENT_RUNSC or "PYTHONPATH" in self.env or self.worker_dir.exists()
        ):
            link_runsc(runsc, self.worker_dir)
        return self

    def wait_for_tripwire(self):
        """Wait until the worker's `tripwire` has killed it."""
        assert self.popen.wait(60) == -signal.SIGKILL

    def restart(self, wait=True):
        """Start the worker, after killing it if it runs."""
        if self.popen:
            self.kill()
        times = self.log.count('"registered"') + 1 if self.popen else 1
        self.start()
        if wait:
            self.wait_for_log('"registered"', times)
        return self

    def records(self):
        found = {}
        for path in self.worker_dir.glob("sandboxes/*/record.json"):
            with contextlib.suppress(OSError, ValueError):
                found[path.parent.name] = json.loads(path.read_text())
        return found

    def run(self, *command):
        """Run a command in the worker's namespaces and environment, and return its output."""
        words = [*self.prefix, *map(str, command)]
        result = subprocess.run(words, env=self.env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def leftovers(self):
        """Return the processes and cgroups of the worker's launches."""
        launches = [
            path.name
            for kind in ("sandboxes", "standbys", "trial")
            for path in self.worker_dir.glob(f"{kind}/*")
        ]
        launches += map(original_id.read, self.worker_dir.glob("sandboxes/*"))
        groups = [path for path in cgroups() if any(name in str(path) for name in launches)]
        processes = [
            process
            for process in psutil.process_iter(["cmdline"])
            if any(name in " ".join(process.info["cmdline"] or ()) for name in launches)
        ]
        return processes, groups

    def stop(self, *args):
        """Stop the worker and kill its sandboxes, which would otherwise outlive it."""
        status = super().stop(*args)
        if (self.host_dir / "engines/podman.json").exists():
            self.run("podman", "rm", "--all", "--force", "--time=0")

        def is_clear():
            processes, groups = self.leftovers()
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            for group in groups:
                with contextlib.suppress(OSError):
                    group.rmdir()
            return not (processes or groups)

        eventually(is_clear)
        # A worker of 0.1 runs runsc in the host's mount namespace.
        unmount_null_netns(self.host_dir / "runsc")
        shutil.rmtree(podman_run_folder(self.folder.parent), ignore_errors=True)
        return status


class LinuxNamespaces(Process):
    """Private mount and network namespaces, which end with this process."""

    def __init__(self, folder, network=True):
        self.kinds = ["--mount", "--net"] if network else ["--mount"]
        script = "mount -t tmpfs none /run && echo ready && exec sleep infinity"
        script = f"ip link set lo up && {script}" if network else script
        name = OWN_NETWORK if network else "namespaces"
        super().__init__(["unshare", *self.kinds, "sh", "-c", script], folder, name)

    def start(self):
        super().start().wait_for_log("ready")
        self.prefix = ["nsenter", f"--target={self.popen.pid}", *self.kinds]
        return self

    def run(self, script):
        return subprocess.run([*self.prefix, "sh", "-ec", script], capture_output=True, text=True)


def sandbox_state(client, sandbox_id):
    found = client.get_sandbox(sandbox_id=sandbox_id).sandbox
    return pb.SandboxState.Name(found.state).removeprefix("SANDBOX_STATE_")


def wait_until_ended(client, sandbox_id):
    """Wait until a sandbox has ended, and return it."""
    eventually(lambda: client.get_sandbox(sandbox_id=sandbox_id).sandbox.HasField("end_time"), 60)
    return client.get_sandbox(sandbox_id=sandbox_id).sandbox


def logs(client, sandbox_id, **fields):
    return b"".join(
        chunk.stdout for chunk in client.stream_logs(sandbox_id=sandbox_id, **fields)
    ).decode()


def wait_for_count(client, sandbox_id, beyond=0):
    """Wait until a COUNTER has counted past `beyond`, and return its number and its count."""

    output = b""
    with contextlib.closing(client.stream_logs(sandbox_id=sandbox_id, follow=True)) as chunks:
        for chunk in chunks:
            output += chunk.stdout
            lines = [line.split() for line in output.decode().split("\n")[:-1]]
            if lines and int(lines[-1][1]) > beyond:
                return lines[-1][0], int(lines[-1][1])
    raise AssertionError(f"{sandbox_id} has ended before it counted beyond {beyond}")


def execute(client, sandbox_id, script):
    """Run a script in a sandbox, and return its output and its exit code."""
    chunks = list(client.exec_sandbox(sandbox_id=sandbox_id, command=["sh", "-c", script]))
    return b"".join(chunk.stdout + chunk.stderr for chunk in chunks).decode(), chunks[-1].exit_code


def free_capacity(client, worker_id):
    return client.get_worker(worker_id=worker_id).worker.free


def is_all_free(client, worker_id):
    worker = client.get_worker(worker_id=worker_id).worker
    amounts = ("cpu_millis", "memory_bytes", "gpu_count")
    return all(getattr(worker.free, name) == getattr(worker.capacity, name) for name in amounts)
