"""A worker for a runtime of your own, which takes restores from scheduler.py.

REWARM_TOKEN=... python examples/own_worker.py WORKER_ID

Rewarm needs two things of it: to stay registered, and to say what it runs. The rest is yours.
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

# Whatever your restores depend on. Under the schema v1, all of it must be equal.
RUNTIME = compat.build("microvm", "v1", {"architecture": platform.machine(), "vmm": "my-vmm 1.4"})
CAPACITY = pb.Capacity(cpu_millis=8000, memory_bytes=32 * 2**30, max_sandboxes=4)


async def start_vmm(snapshot_id: str) -> asyncio.subprocess.Process:
    """Your own restore goes here."""
    print(f"restoring {snapshot_id}", flush=True)
    return await asyncio.create_subprocess_exec("sleep", "60")


class Worker:
    def __init__(self, registration: rewarm.Registration) -> None:
        self.registration = registration
        self.sandboxes: dict[str, pb.ReportedSandbox] = {}
        self.watchers: set[asyncio.Task[None]] = set()
        # Even an empty list is news: no report at all would leave the last one standing.
        self.report()

    def report(self) -> None:
        """Always the whole list, so that a lost Redis never makes this worker look free."""
        self.registration.report(self.sandboxes.values())

    async def restore(self, request: web.Request) -> web.Response:
        held = pb.Reservation.FromString(await request.read())
        if held.sandbox_id in self.sandboxes:
            return web.Response(text="it runs already")
        # The control plane's accounts can be stale, so the worker has the last word.
        if len(self.sandboxes) >= CAPACITY.max_sandboxes:
            raise web.HTTPServiceUnavailable(text="no room")
        self.sandboxes[held.sandbox_id] = pb.ReportedSandbox(
            sandbox_id=held.sandbox_id,
            resources=held.resources,
            runtime_id=held.sandbox_runtime_id,
            create_time=held.create_time,
        )
        self.report()  # A launch under way counts.
        try:
            vmm = await start_vmm(held.snapshot_id)
        except OSError:
            self.forget(held.sandbox_id)
            raise
        self.watchers.add(watcher := asyncio.create_task(self.watch(held.sandbox_id, vmm)))
        watcher.add_done_callback(self.watchers.discard)
        return web.Response(text="it runs")

    async def watch(self, sandbox_id: str, vmm: asyncio.subprocess.Process) -> None:
        await vmm.wait()
        self.forget(sandbox_id)

    def forget(self, sandbox_id: str) -> None:
        """A list without it ends its reservation, and frees its room."""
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
        # Registers, sends heartbeats, and at Ctrl-C deregisters if it runs nothing.
        await registration.run()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        cyclopts.run(main)
