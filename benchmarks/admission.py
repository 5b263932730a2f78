"""Measures whether admission slows down as a host fills with real sandboxes."""

import contextlib
import json
import secrets
import shutil
import subprocess
import time
from functools import partial
from pathlib import Path

from benchmarks.figures import Figures
from rewarm import v1 as pb
from rewarm._system.machine import boot_id
from rewarm_worker.admission import claims
from rewarm_worker.admission.ledger import Ledger
from rewarm_worker.daemon import open_ledger
from rewarm_worker.driver import RootFs, SandboxConfig
from rewarm_worker.drivers.gvisor import oci
from rewarm_worker.system import records
from rewarm_worker.v1 import Claim
from tests.support.sandboxes import NEW_RUNSC, make_rootfs

ROUNDS = 301
HOST = claims.Capacity(10**6, 2**40)
QUIET = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)


def _claim() -> Claim:
    name = secrets.token_hex(8)
    resources = {"cpu_millis": 500, "memory_bytes": 2**29}
    return Claim(launch_id=name, sandbox_id=name, resources=resources, boot_id=boot_id())


def _filled(folder: Path, rootfs: Path, sandboxes: int, cleanup: contextlib.ExitStack) -> Ledger:
    """Return a ledger of sandboxes that bare runsc starts: a worker would refuse so many."""
    ledger = open_ledger(folder)
    # Use ptrace: under systrap, 220 idle sandboxes at over 1% of a CPU each would fill this host.
    runsc = [
        NEW_RUNSC,
        "--platform=ptrace",
        f"--root={folder / 'runsc'}",
        "--network=none",
        "--ignore-cgroups",
        "--overlay2=none",
    ]
    config = SandboxConfig(
        folder, pb.SandboxSpec(command=["/bin/sleep", "3600"]), RootFs(rootfs), {}
    )
    spec = oci.SPEC_BUILDERS["1"](config, False)
    for claim in (_claim() for _ in range(sandboxes)):
        spec["annotations"] = {claims.LABEL: records.dumps(claim)}
        (folder / "config.json").write_text(json.dumps(spec))
        cleanup.callback(subprocess.run, [*runsc, "kill", claim.launch_id, "KILL"], **QUIET)
        subprocess.run(
            [*runsc, "run", "--detach", claim.launch_id], cwd=folder, check=True, **QUIET
        )
    assert len(ledger.read().claims) == sandboxes
    return ledger


def _microseconds(ledger: Ledger) -> float:
    decide, start = partial(claims.admit, HOST, 0, _claim()), time.perf_counter()
    intent = ledger.admit(decide)
    took = time.perf_counter() - start
    intent.release()
    return took * 1e6


def measure(figures: Figures, folder: Path) -> None:
    rootfs = make_rootfs(folder / "rootfs", shutil.which("busybox-static"))
    with contextlib.ExitStack() as cleanup:
        ledgers = [_filled(folder / str(size), rootfs, size, cleanup) for size in (200, 20)]
        many, few = zip(*([*map(_microseconds, ledgers)] for _ in range(ROUNDS)), strict=True)
    figures.ratio("Admission: 200 sandboxes running / 20", many, few, 2)
