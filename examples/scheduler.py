"""A scheduler: reserve room, restore there, report, and move on after a failure.

REWARM_TOKEN=... python examples/scheduler.py NAME SNAPSHOT_ID
"""

import os

import cyclopts
import httpx

import rewarm
from rewarm import v1 as pb


def restore(held: pb.Reservation) -> bool:
    """Your own call to the worker. This one is for own_worker.py."""
    url = f"http://{held.address}/restore"
    try:
        return httpx.post(url, content=held.SerializeToString(), trust_env=False).is_success
    except httpx.ConnectError:  # After any other error it may run, so no other worker is tried.
        return False


def main(name: str, snapshot_id: str, *, server: str = "127.0.0.1:7411") -> None:
    client, failed = rewarm.Client(server, token=os.environ.get("REWARM_TOKEN")), list[str]()
    while True:  # Once no worker is left, `reserve` raises an error that says why.
        held = client.reserve(
            sandbox_id=f"{name}-{len(failed)}",  # A worker may still report the attempt before.
            snapshot_id=snapshot_id,
            resources=pb.Resources(cpu_millis=500, memory_bytes=512 * 2**20),
            exclude_worker_ids=failed,
        ).reservation
        outcome = pb.RESTORE_OUTCOME_SUCCEEDED if restore(held) else pb.RESTORE_OUTCOME_FAILED
        client.report_restore(sandbox_id=held.sandbox_id, worker_id=held.worker_id, outcome=outcome)
        if outcome == pb.RESTORE_OUTCOME_SUCCEEDED:
            return print(f"{held.sandbox_id} runs on {held.worker_id}")
        client.release(sandbox_id=held.sandbox_id)
        failed.append(held.worker_id)


if __name__ == "__main__":
    cyclopts.run(main)
