"""A scheduler: reserve a worker, restore on it, report the outcome, and retry on another.

REWARM_TOKEN=... python examples/scheduler.py NAME SNAPSHOT_ID
"""

import os

import cyclopts
import httpx

import rewarm
from rewarm import v1 as pb


def restore(reservation: pb.Reservation) -> bool:
    """Ask own_worker.py to restore the sandbox. Replace this with a call to your own worker."""
    url = f"http://{reservation.address}/restore"
    try:
        return httpx.post(url, content=reservation.SerializeToString(), trust_env=False).is_success
    except httpx.ConnectError:  # After any other error the sandbox may be running, so do not retry.
        return False


def main(name: str, snapshot_id: str, *, server: str = "127.0.0.1:7411") -> None:
    client, failed = rewarm.Client(server, token=os.environ.get("REWARM_TOKEN")), list[str]()
    while True:  # When no worker is left, `reserve` raises an error that says why.
        reservation = client.reserve(
            sandbox_id=f"{name}-{len(failed)}",  # A worker may still report the last attempt.
            snapshot_id=snapshot_id,
            resources=pb.Resources(cpu_millis=500, memory_bytes=512 * 2**20),
            exclude_worker_ids=failed,
        ).reservation
        is_running = restore(reservation)
        outcome = pb.RESTORE_OUTCOME_SUCCEEDED if is_running else pb.RESTORE_OUTCOME_FAILED
        client.report_restore(
            sandbox_id=reservation.sandbox_id, worker_id=reservation.worker_id, outcome=outcome
        )
        if is_running:
            return print(f"{reservation.sandbox_id} runs on {reservation.worker_id}")
        client.release(sandbox_id=reservation.sandbox_id)
        failed.append(reservation.worker_id)


if __name__ == "__main__":
    cyclopts.run(main)
