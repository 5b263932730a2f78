"""Measures what snapshots add to a bucket, and a resume that has to download its delta."""

import asyncio
import contextlib
import multiprocessing
import os
import re
import shutil
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from benchmarks import python_site
from benchmarks.figures import Figures
from benchmarks.python_site import timed
from rewarm import Client
from rewarm import v1 as pb
from rewarm_worker.snapshots.layers import LayerStore
from rewarm_worker.snapshots.manifests import describe_file
from rewarm_worker.snapshots.object_store import ObjectStore
from rewarm_worker.snapshots.pages import PAGE_BYTES, PagedFiles
from tests.support.processes import eventually
from tests.support.s3 import S3Server
from tests.support.sandboxes import Worker

ROUNDS, CHECKPOINTS = 5, 100
BYTES_PER_SECOND = 100e6
# It holds the given MiB of random numbers, and does a little work for each line in /tmp/work.
PROGRAM = """
import numpy, os, pandas, sys
data = numpy.random.default_rng().random(int(sys.argv[1]) * 2**20 // 8)
os.mkfifo("/tmp/work")
os.mkfifo("/tmp/done")
while open("/tmp/work").read():
    frame = pandas.DataFrame({"key": numpy.arange(10_000) % 10, "value": numpy.random.rand(10_000)})
    with open("/tmp/done", "w") as done:
        print(frame.groupby("key").value.describe().to_csv(), data.sum(), file=done)
"""
WORK = "open('/tmp/work', 'w').write('\\n'); assert open('/tmp/done').read()"
READY = "import os; assert os.path.exists('/tmp/done')"


@contextlib.contextmanager
def slow_link(url: str) -> Iterator[str]:
    """Yield the URL of a TCP proxy, whose connections share BYTES_PER_SECOND in each direction."""
    target, free_at = urlsplit(url), {"up": 0.0, "down": 0.0}

    async def pump(direction, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while piece := await reader.read(2**18):
                start = max(free_at[direction], time.monotonic())
                free_at[direction] = start + len(piece) / BYTES_PER_SECOND
                await asyncio.sleep(free_at[direction] - time.monotonic())
                writer.write(piece)
                await writer.drain()

    async def connect(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(target.hostname, target.port)
        await asyncio.gather(pump("up", reader, far_writer), pump("down", far_reader, writer))

    with asyncio.Runner() as runner:
        server, stop = runner.run(asyncio.start_server(connect, "127.0.0.1")), asyncio.Event()
        (thread := threading.Thread(target=runner.run, args=[stop.wait()])).start()
        try:
            yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            runner.get_loop().call_soon_threadsafe(stop.set)
            thread.join()
            server.close()


def build_template(client: Client, spec: dict, data_mib: int) -> pb.Snapshot:
    """Return the variant of the template `py`, once both workers hold it."""
    spec = spec | {"command": [*spec["command"], str(data_mib)]}
    ready = ["/python/python", "-c", READY]
    client.apply_template(template={"template_id": "py", "spec": spec, "ready_command": ready})

    def read_if_ready():
        template = client.get_template(template_id="py").template
        return template.ready_worker_count == 2 and template

    (variant,) = eventually(read_if_ready, 300).variants
    return client.get_snapshot(snapshot_id=variant.snapshot_id).snapshot


def work(client: Client) -> None:
    *_, last = client.exec_sandbox(sandbox_id="box", command=["/python/python", "-c", WORK])
    assert last.exit_code == 0, last


def checkpoint(client: Client, snapshot_id: str) -> pb.Snapshot:
    work(client)
    request = {"sandbox_id": "box", "snapshot_id": snapshot_id, "leave_running": True}
    return client.checkpoint_sandbox(**request).snapshot


def time_resumes(client: Client) -> tuple[list[float], list[float]]:
    """Time resumes on the worker that did not suspend the sandbox, and on the one that did."""
    elsewhere, on_holder = [], []
    for _ in range(ROUNDS):
        for times in (elsewhere, on_holder):
            work(client)
            source = client.get_sandbox(sandbox_id="box").sandbox.worker_id
            client.suspend_sandbox(sandbox_id="box")
            avoided = source if times is elsewhere else {"a": "b", "b": "a"}[source]
            client.drain_worker(worker_id=avoided)
            with timed(times):
                client.resume_sandbox(sandbox_id="box")
            client.resume_worker(worker_id=avoided)
            eventually(
                lambda: not any(".handover." in it.snapshot_id for it in client.iter_snapshots())
            )
    return elsewhere, on_holder


def time_last_and_second(client: Client, other: Worker) -> tuple[list[float], list[float]]:
    """Time restores of a new sandbox's last and second checkpoints, on a worker with neither."""
    client.create_sandbox(sandbox_id="box", template_id="py", worker_id="a")
    snapshots = [checkpoint(client, f"s{number + 1}") for number in range(CHECKPOINTS)]
    client.stop_sandbox(sandbox_id="box", grace_period={})
    last, second = [], []
    for _ in range(ROUNDS):
        for times, snapshot in ((last, snapshots[-1]), (second, snapshots[1])):
            with timed(times):
                client.create_sandbox(
                    sandbox_id="box", snapshot_id=snapshot.snapshot_id, worker_id=other.id
                )
            client.stop_sandbox(sandbox_id="box", grace_period={})
            # A restore leaves a copy, which the next round must not find.
            shutil.rmtree(other.worker_dir / "snapshot-cache" / Path(snapshot.location).name)
    return last, second


def transfer_large(folder: Path, size: int) -> int:
    """Return the peak memory to store a file whole and as a delta, and to restore it."""

    async def transfer():
        layers, progress = LayerStore(ObjectStore(folder.as_uri()), "n"), pb.Progress()
        files = PagedFiles(folder, [expected := describe_file(path)])
        whole = await layers.write("whole", files, None, None, progress)
        base = await layers.open_base(whole.base, "delta")
        delta = await layers.write("delta", files, base, None, progress)
        path.unlink()
        await layers.read(delta, files, None, progress)
        assert describe_file(path) == expected

    with (path := folder / "memory").open("wb") as stream:
        for page in range(size // PAGE_BYTES):
            stream.write(os.urandom(PAGE_BYTES // 4).ljust(PAGE_BYTES, bytes([page % 256])))
    before = psutil.Process().memory_info().rss
    asyncio.run(transfer())
    peak_kib = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]
    return int(peak_kib) * 1024 - before


def measure(figures: Figures, folder: Path) -> None:
    def add_sizes(title: str, size: int, beside: int, goal: float) -> None:
        text = f"{size / beside:.3f} ({size / 2**20:.1f} / {beside / 2**20:.1f} MiB)"
        figures.add(title, text, goal, size / beside)

    with (
        S3Server(folder / "s3").running() as s3,
        slow_link(s3.url) as s3_url,
        python_site.start(folder, PROGRAM, ["a", "b"], s3_url) as (client, workers, spec),
    ):
        for data_mib, name, goal in ((100, "100 MiB of data", 0.1), (0, "bare pandas", 0.2)):
            variant = build_template(client, spec, data_mib)
            client.create_sandbox(sandbox_id="box", template_id="py", worker_id="a")
            stored = checkpoint(client, f"with-{data_mib}").stored_bytes
            title = f"Stored by a checkpoint / by its template, {name}"
            add_sizes(title, stored, variant.stored_bytes, goal)
            title = f"Resume with only the template / on a holder, {name}"
            figures.ratio(title, *time_resumes(client), 1.5, unit="ms")
            client.stop_sandbox(sandbox_id="box", grace_period={})
            if data_mib:
                client.delete_template(template_id="py")
        add_sizes(
            "Stored for pandas / its raw image", variant.stored_bytes, variant.size_bytes, 0.35
        )
        title = f"Restore of checkpoint {CHECKPOINTS} / of checkpoint 2"
        figures.ratio(title, *time_last_and_second(client, workers[1]), unit="ms")
    measure_memory(figures, folder)


def measure_memory(figures: Figures, folder: Path) -> None:
    peaks = []
    for size in (4 * 2**30, 256 * 2**20):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            peaks.append([fresh.submit(transfer_large, folder, size).result() / 2**20])
        shutil.rmtree(folder / "n")
    figures.ratio("Memory to store and restore 4 GiB / 256 MiB", *peaks, unit="MiB")
