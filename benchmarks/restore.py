"""Compares the ways to start Python with numpy, pandas and scipy to a bare `runsc restore`."""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import python_site
from benchmarks.admission import QUIET
from benchmarks.figures import Figures
from benchmarks.python_site import PythonSite, bare_bundle, bare_runsc, timed
from rewarm import Client
from tests.support.processes import eventually
from tests.support.templates import wait_for_standbys

ROUNDS, BURST_ROUNDS, BURST = 21, 3, 20
# A worker admits no more than its host has, so a burst divides the CPUs on both sides.
BURST_RESOURCES = {"cpu_millis": 1000 * os.cpu_count() // BURST, "memory_bytes": 2**29}
PROGRAM = (
    "import numpy, pandas, scipy.stats, time; open('/tmp/ready', 'w'); "
    "print('ready', flush=True); time.sleep(1e6)"
)


class Bare:
    """Restores the snapshot with runsc alone."""

    def __init__(self, bundle: Path, files: Path) -> None:
        self._bundle, self._files = bundle, files

    def restore(self, name: str) -> None:
        words = "restore", "--detach", f"--image-path={self._files}", f"bare-{name}"
        subprocess.run([*bare_runsc(self._bundle), *words], cwd=self._bundle, check=True, **QUIET)

    def delete(self, name: str) -> None:
        subprocess.run([*bare_runsc(self._bundle), "delete", "--force", f"bare-{name}"], check=True)


def measure(figures: Figures, folder: Path) -> None:
    with python_site.start(folder, PROGRAM, ["w"]) as site:
        client, (worker,), _ = site
        launch_id = _start_cold(site)
        bundle = bare_bundle(folder / "bare", worker, launch_id)
        small_bundle = bare_bundle(folder / "small", worker, launch_id, BURST_RESOURCES)
        client.checkpoint_sandbox(sandbox_id="box", snapshot_id="s")
        files = next(worker.worker_dir.glob("snapshot-cache/*"))
        _measure_one(figures, site, Bare(bundle, files))
        _measure_burst(figures, client, Bare(small_bundle, files))
        _measure_standby(figures, site, Bare(bundle, files))


def _measure_one(figures: Figures, site: PythonSite, bare: Bare) -> None:
    client, cold_ms, warm_ms, bare_ms = site.client, [], [], []
    for _ in range(ROUNDS):
        with timed(cold_ms):
            _start_cold(site)
        _stop(client, "box")
        with timed(warm_ms):
            client.create_sandbox(sandbox_id="box", snapshot_id="s")
        _stop(client, "box")
        with timed(bare_ms):
            bare.restore("box")
        bare.delete("box")
    size = client.get_snapshot(snapshot_id="s").snapshot.size_bytes
    title = f"Warm restore / bare runsc restore, of {size / 2**20:.0f} MiB"
    figures.ratio(title, warm_ms, bare_ms, 1.15, unit="ms")
    figures.ratio("Cold start / warm restore", cold_ms, warm_ms, 8, unit="ms", at_least=True)


def _measure_burst(figures: Figures, client: Client, bare: Bare) -> None:
    def for_all(action: Callable[[str], object]) -> None:
        with ThreadPoolExecutor(BURST) as pool:
            # runsc takes an id as a prefix, so none may begin another.
            list(pool.map(action, (f"{number:02}" for number in range(BURST))))

    spec, warm_ms, bare_ms = {"resources": BURST_RESOURCES}, [], []
    for _ in range(BURST_ROUNDS):
        with timed(warm_ms):
            for_all(lambda name: client.create_sandbox(sandbox_id=name, snapshot_id="s", spec=spec))
        for_all(lambda name: _stop(client, name))
        with timed(bare_ms):
            for_all(bare.restore)
        for_all(bare.delete)
    figures.ratio(f"{BURST} restores at once / bare ones", warm_ms, bare_ms, 1.15, unit="ms")


def _measure_standby(figures: Figures, site: PythonSite, bare: Bare) -> None:
    client, (worker,), spec = site
    template = {"template_id": "py", "spec": spec, "ready_command": ["test", "-e", "/tmp/ready"]}
    client.apply_template(template=template | {"standby_count": 1})
    standby_ms, bare_ms = [], []
    for number in range(1, ROUNDS + 1):
        # Neither side shares the machine with the refill.
        eventually(lambda number=number: worker.log.count("a standby is ready") == number, 120)
        wait_for_standbys(client, 1)
        with timed(bare_ms):
            bare.restore("box")
        bare.delete("box")
        time.sleep(0.2)
        with timed(standby_ms):
            sandbox = client.create_sandbox(sandbox_id="box", template_id="py").sandbox
            *_, last = client.exec_sandbox(sandbox_id="box", command=["true"])
        assert sandbox.is_from_standby
        assert last.exit_code == 0
        _stop(client, "box")
    title = "A start from a standby, and its first exec / bare runsc restore"
    figures.ratio(title, standby_ms, bare_ms, 0.2, unit="ms")


def _start_cold(site: PythonSite) -> str:
    """Start the program, wait for its imports, and return its launch's id."""
    sandbox = site.client.create_sandbox(sandbox_id="box", spec=site.spec).sandbox
    with contextlib.closing(site.client.stream_logs(sandbox_id="box", follow=True)) as lines:
        assert (first := next(lines)).stdout.startswith(b"ready"), first
    return sandbox.launch_id


def _stop(client: Client, sandbox_id: str) -> None:
    client.stop_sandbox(sandbox_id=sandbox_id, grace_period={})
