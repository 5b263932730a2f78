"""Compares requests through the gateway with direct ones to the same server's published port."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median, quantiles

import httpx

from benchmarks.figures import Figures
from benchmarks.python_site import timed
from tests.support.cluster import Cluster, add_python
from tests.support.gateway import Visitor, web_spec
from tests.support.network_site import published_address
from tests.support.processes import PLAIN_HTTP, eventually
from tests.support.sandboxes import NEW_RUNSC, LinuxNamespaces, logs, make_rootfs
from tests.support.web_app import BLOCK

ROUNDS, WAKES = 5, 11
BLOCKS = 1024
FLOOD_CONNECTIONS = 1000


def measure(figures: Figures, folder: Path) -> None:
    """Run this module in a network namespace, since a published port changes the firewall."""
    namespaces = LinuxNamespaces(folder).start()
    try:
        inside = ["--wd=.", sys.executable, "-m", __name__, folder]
        figures.rows += json.loads(subprocess.check_output([*namespaces.prefix, *inside]))
    finally:
        namespaces.stop()


def _wrk(web: httpx.Client, connections: int, seconds: int) -> subprocess.Popen:
    names = [name for name in ("Host", "Rewarm-Access-Token") if name in web.headers]
    headers = [word for name in names for word in ("-H", f"{name}: {web.headers[name]}")]
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "--timeout=30", *headers]
    return subprocess.Popen([*command, f"{web.base_url}/ok"], stdout=subprocess.PIPE, text=True)


def _requests_a_second(web: httpx.Client, connections: int) -> float:
    report = _wrk(web, connections, 1).communicate()[0]
    assert "Non-2xx" not in report, report
    return float(re.search(r"Requests/sec: +(\S+)", report)[1])


def _post_microseconds(web: httpx.Client) -> float:
    times = []
    for _ in range(100):
        with timed(times):
            web.post("/sink", content=b"x").raise_for_status()
    return median(times) * 1000


def _download_rate(web: httpx.Client) -> float:
    start = time.perf_counter()
    with web.stream("GET", "/blocks", params={"count": BLOCKS}) as response:
        size = sum(map(len, response.iter_raw()))
    return size / 1e6 / (time.perf_counter() - start)


def _upload_rate(web: httpx.Client) -> float:
    start = time.perf_counter()
    size = int(web.post("/sink", content=iter([BLOCK] * BLOCKS)).text)
    return size / 1e6 / (time.perf_counter() - start)


def _compare(figures: Figures, gateway: httpx.Client, direct: httpx.Client) -> None:
    for title, unit, run in (
        ("A GET", "µs", lambda web: 1e6 / _requests_a_second(web, 1)),
        ("A POST", "µs", _post_microseconds),
        ("GETs a second on 32 connections", "a second", lambda web: _requests_a_second(web, 32)),
        ("A download", "MB/s", _download_rate),
        ("An upload", "MB/s", _upload_rate),
    ):
        through, beside = zip(*((run(gateway), run(direct)) for _ in range(ROUNDS)), strict=True)
        figures.ratio(f"{title}: gateway / published port", through, beside, unit=unit)


def _measure_flood(figures: Figures, cluster: Cluster, title: str, web: httpx.Client) -> None:
    times, runtime = [], cluster.client.get_worker(worker_id="w1").worker.default_runtime
    with _wrk(web, FLOOD_CONNECTIONS, 10) as flood:
        while flood.poll() is None:
            with timed(times):
                cluster.client.find_restore_candidates(runtime=runtime)
    text = f"{median(times):.1f} and {quantiles(times, n=100, method='inclusive')[98]:.1f} ms"
    figures.add(f"A query in a flood {title}: p50 and p99", text)


def _measure_wakes(figures: Figures, cluster: Cluster, web: httpx.Client) -> None:
    wakes, resumes = [], []
    for _ in range(WAKES):
        for times, wake in (
            (wakes, lambda: web.get("/ok").raise_for_status()),
            (resumes, lambda: cluster.client.resume_sandbox(sandbox_id="sleeper")),
        ):
            eventually(lambda: not cluster.snapshot_ids())
            cluster.client.suspend_sandbox(sandbox_id="sleeper")
            with timed(times):
                wake()
    figures.ratio("A wake, to the response / a plain resume", wakes, resumes, 1.2, unit="ms")


def _main(folder: Path) -> None:
    figures = Figures()
    spec = web_spec(add_python(make_rootfs(folder / "rootfs", shutil.which("busybox-static"))))
    spec["resources"]["cpu_millis"] = 1000
    with contextlib.ExitStack() as cleanup:
        flags = shutil.which(NEW_RUNSC), "--gateway-listen", "127.0.0.1:0"
        cluster = cleanup.enter_context(Cluster(folder / "site", folder / "rootfs", *flags))
        client = cluster.client

        def start(sandbox_id: str, **more) -> Visitor:
            client.create_sandbox(sandbox_id=sandbox_id, spec=spec | more)
            eventually(lambda: "ready" in logs(client, sandbox_id))
            return Visitor(client.get_sandbox_url(sandbox_id=sandbox_id, port=8000))

        _measure_wakes(figures, cluster, start("sleeper"))
        web = start("web", ports=[8000])
        address = published_address(client.get_sandbox(sandbox_id="web").sandbox)
        _compare(figures, web, httpx.Client(base_url=f"http://{address}", **PLAIN_HTTP))
        _measure_flood(figures, cluster, "of valid requests", web)
        web.headers["Rewarm-Access-Token"] = "wrong"
        _measure_flood(figures, cluster, "of wrong tokens", web)
    print(json.dumps(figures.rows))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
