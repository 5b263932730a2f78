"""Measures calls into a sandbox, and the memory that its worker spends on it."""

import contextlib
import secrets
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import grpc
import psutil

from benchmarks import bare_stream
from benchmarks.admission import QUIET
from benchmarks.figures import Figures
from benchmarks.python_site import timed
from rewarm import Client
from rewarm import v1 as pb
from rewarm.sdk.data import CHUNK_BYTES
from rewarm_worker.system.cgroup import Cgroup
from tests.support.processes import Process, Redis, Server, free_port
from tests.support.sandboxes import NEW_RUNSC, Worker, make_rootfs

EXEC_ROUNDS, FILE_ROUNDS, FILE_BYTES, SANDBOXES = 101, 5, 2**30, 20
IDLE_RESOURCES = {"cpu_millis": 100, "memory_bytes": 2**27}


def measure(figures: Figures, folder: Path) -> None:
    rootfs = make_rootfs(folder / "rootfs", shutil.which("busybox-static"))
    with contextlib.ExitStack() as cleanup:

        def started(process):
            cleanup.callback(process.stop)
            return process.start()

        server = started(Server(folder, redis_url=started(Redis(folder)).url, auth=True))
        flags = "--runsc", shutil.which(NEW_RUNSC), "--allow-path", rootfs
        env = {"REWARM_TOKEN": server.admin_token}
        worker = started(Worker(folder / "w", server, "w", *flags, env=env))
        worker.wait_for_log('"registered"')
        address = f"127.0.0.1:{free_port()}"
        baseline = Process([sys.executable, "-m", bare_stream.__name__, address], folder, "bare")
        baseline.env["PYTHONPATH"] = str(Path(__file__).parent.parent)
        started(baseline).wait_for_log("serving")

        client, spec = server.client(), {"rootfs": str(rootfs), "no_command": True}
        _measure_memory(figures, client, worker, spec | {"resources": IDLE_RESOURCES})
        resources = {"cpu_millis": 2000, "memory_bytes": 2 * FILE_BYTES}
        box = client.create_sandbox(sandbox_id="box", spec=spec | {"resources": resources}).sandbox
        _measure_exec(figures, client, worker, box.launch_id)
        _measure_files(figures, client, cleanup.enter_context(grpc.insecure_channel(address)))


def _measure_exec(figures: Figures, client: Client, worker: Worker, launch_id: str) -> None:
    bare = [NEW_RUNSC, f"--root={worker.host_dir}/runsc", "exec", launch_id, "/bin/true"]
    exec_ms, bare_ms = [], []
    for _ in range(EXEC_ROUNDS):
        with timed(exec_ms):
            *_, last = client.exec_sandbox(sandbox_id="box", command=["/bin/true"])
        assert last.exit_code == 0
        with timed(bare_ms):
            subprocess.run(bare, check=True, **QUIET)
    figures.ratio("An exec of true / bare runsc exec", exec_ms, bare_ms, 0.4, unit="ms")


def _measure_files(figures: Figures, client: Client, channel: grpc.Channel) -> None:
    chunk, where = secrets.token_bytes(CHUNK_BYTES), {"sandbox_id": "box", "path": "/big"}

    def requests():
        yield pb.WriteFileRequest(**where)
        yield from (pb.WriteFileRequest(data=chunk) for _ in range(FILE_BYTES // CHUNK_BYTES))

    write_ms, bare_write_ms, read_ms, bare_read_ms = [], [], [], []
    for _ in range(FILE_ROUNDS):
        with timed(write_ms):
            assert client.write_file(requests()).file.size_bytes == FILE_BYTES
        with timed(bare_write_ms):
            assert bare_stream.write(channel, requests()).file.size_bytes == FILE_BYTES
        with timed(read_ms):
            assert sum(len(it.data) for it in client.read_file(**where)) == FILE_BYTES
        with timed(bare_read_ms):
            assert sum(len(it.data) for it in bare_stream.read(channel, FILE_BYTES)) == FILE_BYTES
        client.remove_file(**where)
    figures.ratio("1 GiB into a sandbox / a bare stream", write_ms, bare_write_ms, 2, unit="ms")
    figures.ratio("1 GiB out of a sandbox / a bare stream", read_ms, bare_read_ms, 2, unit="ms")


def _measure_memory(figures: Figures, client: Client, worker: Worker, spec: dict) -> None:
    """Add up the memory that only one sandbox's processes use, and the worker's growth."""
    daemon, shares = psutil.Process(worker.popen.pid), Counter()
    # The first start loads modules and fills caches.
    client.create_sandbox(sandbox_id="first", spec=spec)
    client.stop_sandbox(sandbox_id="first", grace_period={})
    before = daemon.memory_full_info().uss
    names = [f"idle-{number}" for number in range(SANDBOXES)]
    launch_ids = [client.create_sandbox(sandbox_id=it, spec=spec).sandbox.launch_id for it in names]
    shares["Rewarm: the worker's process"] = daemon.memory_full_info().uss - before
    inside = {pid for launch_id in launch_ids for pid in Cgroup(launch_id).pids()}
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or [""]
        if process.pid in inside:
            owner = "runsc: inside the sandbox's limit"
        elif not set(words) & set(launch_ids):
            continue
        elif "runsc" not in Path(words[0]).name:
            owner = "Rewarm: the shim"
        elif "exec" in words:
            owner = "runsc: the bridge, until 30 s after the last call"
        else:
            owner = "runsc: its foreground command"
        shares[owner] += process.memory_full_info().uss
    for owner, size in sorted(shares.items()):
        figures.add(f"Memory for each sandbox. {owner}", f"{size / SANDBOXES / 2**10:,.0f} KiB")
    for name in names:
        client.stop_sandbox(sandbox_id=name, grace_period={})
