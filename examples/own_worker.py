"""A worker for a runtime of your own, which accepts restores from scheduler.py.

REWARM_TOKEN=... python examples/own_worker.py WORKER_ID

Rewarm requires only two things of a worker: stay registered, and report what it runs.
Here a sandbox is a `sleep`, and the call that starts one is HTTP on loopback, open to anyone.
"""

import asyncio
import contextlib
import os
import platform
import socket

import cyclopts
from aiohttp import web

import rewarm
from rewarm import compat
from rewarm import v1 as pb

# List every attribute that your restores depend on. Under the schema v1, all must be equal.
RUNTIME = compat.build("microvm", "v1", {"architecture": platform.machine(), "vmm": "my-vmm 1.4"})
CAPACITY = pb.Capacity(cpu_millis=8000, memory_bytes=32 * 2**30, max_sandboxes=4)


async def start_vmm(snapshot_id: str) -> asyncio.subprocess.Process:
    """Restore a snapshot. Replace this with your own code."""
    print(f"restoring {snapshot_id}", flush=True)
    return await asyncio.create_subprocess_exec("sleep", "60")


class Worker:
    def __init__(self, registration: rewarm.Registration) -> None:
        self.registration = registration
        self.sandboxes: dict[str, pb.ReportedSandbox] = {}
        self.watchers: set[asyncio.Task[None]] = set()
        # Report the empty list too, or the server keeps the previous process's report.
        self.report()

    def report(self) -> None:
        """Report the complete list, so that a lost Redis never makes this worker look free."""
        self.registration.report(self.sandboxes.values())

    async def restore(self, request: web.Request) -> web.Response:
        reservation = pb.Reservation.FromString(await request.read())
        if reservation.sandbox_id in self.sandboxes:
            return web.Response(text="already running")
        # The control plane's view can be stale, so the worker checks its capacity too.
        if len(self.sandboxes) >= CAPACITY.max_sandboxes:
            raise web.HTTPServiceUnavailable(text="no free sandbox slot")
        self.sandboxes[reservation.sandbox_id] = pb.ReportedSandbox(
            sandbox_id=reservation.sandbox_id,
            resources=reservation.resources,
            runtime_id=reservation.sandbox_runtime_id,
            create_time=reservation.create_time,
        )
        self.report()  # A launch in progress uses capacity too.
        try:
            vmm = await start_vmm(reservation.snapshot_id)
        except OSError:
            self.remove(reservation.sandbox_id)
            raise
        self.watchers.add(watcher := asyncio.create_task(self.watch(reservation.sandbox_id, vmm)))
        watcher.add_done_callback(self.watchers.discard)
        return web.Response(text="running")

    async def watch(self, sandbox_id: str, vmm: asyncio.subprocess.Process) -> None:
        await vmm.wait()
        self.remove(sandbox_id)

    def remove(self, sandbox_id: str) -> None:
        """Drop a sandbox from the report, which ends its reservation and frees its capacity."""
        del self.sandboxes[sandbox_id]
        self.report()


async def main(worker_id: str, *, server: str = "127.0.0.1:7411") -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    request = pb.RegisterWorkerRequest(
        worker_id=worker_id,
        default_runtime=RUNTIME,
        capacity=CAPACITY,
        address=f"127.0.0.1:{listener.getsockname()[1]}",
    )
    async with rewarm.AsyncClient(server, token=os.environ.get("REWARM_TOKEN")) as client:
        registration = rewarm.Registration(client, request)
        app = web.Application()
        app.router.add_post("/restore", Worker(registration).restore)
        await (runner := web.AppRunner(app)).setup()
        await web.SockSite(runner, listener).start()
        # Register and send heartbeats. On Ctrl-C, deregister if no sandbox is running.
        await registration.run()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        cyclopts.run(main)
