"""Keep a worker registered for sandboxes that you run your own way.

REWARM_TOKEN=... python examples/own_worker.py WORKER_ID
"""

import os
import platform
import signal

import cyclopts

import rewarm
from rewarm import compat
from rewarm import v1 as pb


def main(worker_id: str, *, server: str = "127.0.0.1:7411") -> None:
    # Whatever your restores depend on. Under v1, all of it must be equal.
    attributes = {"architecture": platform.machine(), "vmm": "my-vmm 1.4"}
    request = pb.RegisterWorkerRequest(
        worker_id=worker_id,
        default_runtime=compat.build("microvm", "v1", attributes),
        capacity=pb.Capacity(cpu_millis=8000, memory_bytes=32 * 2**30),
    )
    token = os.environ.get("REWARM_TOKEN")
    with rewarm.BackgroundRegistration(server, request, token=token) as registration:
        # Report the whole list at the start, even an empty one, and whenever it changes.
        running = pb.ReportedSandbox(sandbox_id="first", resources=pb.Resources(cpu_millis=1000))
        registration.report([running])
        try:
            signal.pause()
        except KeyboardInterrupt:
            # A worker that runs nothing deregisters as the block ends.
            registration.report([])


if __name__ == "__main__":
    cyclopts.run(main)
