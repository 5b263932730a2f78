"""Real workers with an image of Python, numpy, pandas and scipy, and bare runsc to compare with."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.admission import QUIET
from rewarm import Client
from tests.support.processes import BIN, Redis, Registry, Server
from tests.support.s3 import KEYS
from tests.support.sandboxes import NEW_RUNSC, Worker

PACKAGES = ("numpy==2.3.*", "pandas==2.3.*", "scipy==1.16.*")
RESOURCES = {"cpu_millis": 2000, "memory_bytes": 2**30}


class PythonSite(NamedTuple):
    client: Client
    workers: list[Worker]
    spec: dict


@contextlib.contextmanager
def start(
    folder: Path, program: str, worker_ids: list[str], s3_url: str = ""
) -> Iterator[PythonSite]:
    """Start a registry, Redis, a server, and workers that share a folder or an S3 bucket."""
    with contextlib.ExitStack() as cleanup:

        def started(process):
            cleanup.callback(process.stop)
            return process.start()

        image = started(Registry(folder / "registry")).push(_build_image(folder))
        server = started(Server(folder, redis_url=started(Redis(folder)).url, auth=True))
        store = "s3://snapshots" if s3_url else f"file://{folder}/store"
        flags = "--runsc", shutil.which(NEW_RUNSC), "--snapshot-store", store
        env = {"REWARM_TOKEN": server.admin_token}
        env |= KEYS | {"AWS_ENDPOINT_URL": s3_url} if s3_url else {}
        workers = [
            started(Worker(folder / name / "w", server, name, *flags, env=env))
            for name in worker_ids
        ]
        for worker in workers:
            worker.wait_for_log('"registered"')
        command = ["/python/python", "-c", program]
        spec = {"image": image, "command": command, "resources": RESOURCES}
        yield PythonSite(server.client(), workers, spec)


def _build_image(folder: Path) -> str:
    """Build an image of this Python, with its shared libraries and precompiled modules."""
    root, stdlib = folder / "root", Path(sysconfig.get_path("stdlib"))
    library = root / "python/lib" / stdlib.name
    shutil.copytree(
        stdlib, library, ignore=shutil.ignore_patterns("site-packages", "test", "config-*")
    )
    install = [BIN / "uv", "pip", "install", "--quiet", "--python", sys.executable]
    subprocess.run([*install, "--target", library / "site-packages", *PACKAGES], check=True)
    shutil.copy(sys.executable, root / "python/python")
    (root / "bin").mkdir()
    shutil.copy(shutil.which("busybox-static"), root / "bin/busybox")
    for name in ("test", "true"):
        (root / "bin" / name).symlink_to("busybox")
    for tests in library.glob("site-packages/*/**/tests"):
        shutil.rmtree(tests, ignore_errors=True)
    linked = subprocess.run(
        ["ldd", sys.executable, *library.rglob("*.so")], capture_output=True, text=True
    )
    for path in map(Path, set(re.findall(r"(/\S+) \(0x", linked.stdout))):
        if not path.is_relative_to(root):
            (copy := root / path.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
    compiling = [
        sys.executable,
        "-m",
        "compileall",
        "-qf",
        "--invalidation-mode=unchecked-hash",
        library,
    ]
    subprocess.run(compiling, check=False, **QUIET)
    tagged = f"{folder}/layout:v1"
    for step in (
        ["init", "--layout", folder / "layout"],
        ["new", "--image", tagged],
        ["insert", "--image", tagged, root, "/"],
        ["config", "--image", tagged, "--config.env=PYTHONHOME=/python"],
    ):
        subprocess.run(["umoci", *step], check=True)
    return tagged


@contextlib.contextmanager
def timed(milliseconds: list[float]):
    start = time.perf_counter()
    yield
    milliseconds.append((time.perf_counter() - start) * 1000)


def bare_runsc(bundle: Path) -> list[str]:
    return [NEW_RUNSC, f"--root={bundle}/root", "--network=none", "--overlay2=root:memory"]


def bare_bundle(folder: Path, worker: Worker, launch_id: str, resources: dict = RESOURCES) -> Path:
    """Write a bundle for bare runsc, with the launch's OCI spec and the same limits."""
    spec_file = worker.worker_dir / "sandboxes" / launch_id / "config.json"
    spec = json.loads(spec_file.read_text())
    # The worker's overlay belongs to its sandbox, so bare runsc gets a writable copy of the tree.
    spec["root"]["path"] = str(
        shutil.copytree(spec_file.with_name("lower"), f"{folder}-root", symlinks=True)
    )
    spec["annotations"] = {}
    # Without a path, runsc names the cgroup after the sandbox.
    del spec["linux"]["cgroupsPath"]
    cpu = {"quota": resources["cpu_millis"] * 100, "period": 100_000}
    spec["linux"]["resources"] = {"cpu": cpu, "memory": {"limit": resources["memory_bytes"]}}
    folder.mkdir()
    # The sandbox's copy of init is deleted when it ends.
    for mount in spec["mounts"]:
        if mount["type"] == "bind":
            mount["source"] = str(shutil.copy(mount["source"], folder))
    (folder / "config.json").write_text(json.dumps(spec))
    return folder
