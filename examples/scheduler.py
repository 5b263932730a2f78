"""Place a sandbox: reserve, restore, report, and move on to another worker after a failure.

REWARM_TOKEN=... python examples/scheduler.py SANDBOX_ID SNAPSHOT_ID
"""

import os

import cyclopts
import tenacity

import rewarm
from rewarm import v1 as pb


def launch(reservation: pb.Reservation) -> bool:
    """Your own call to the worker goes here. It gives whether the sandbox runs."""
    how = f"cold ({reservation.cold_reason})" if reservation.cold_reason else "warm"
    print(f"start {reservation.sandbox_id} {how} on {reservation.worker_id}")
    return True


# After a failure, its worker may go on reporting the sandbox for a moment.
@tenacity.retry(
    retry=tenacity.retry_if_exception(
        lambda error: getattr(error, "reason", "") == "SANDBOX_RUNNING"
    ),
    wait=tenacity.wait_fixed(0.2),
    stop=tenacity.stop_after_delay(30),
    reraise=True,
)
def reserve(
    client: rewarm.Client, sandbox_id: str, snapshot_id: str, failed: list[str]
) -> pb.Reservation:
    return client.reserve(
        sandbox_id=sandbox_id,
        snapshot_id=snapshot_id,
        resources=pb.Resources(cpu_millis=500, memory_bytes=512 * 2**20),
        exclude_worker_ids=failed,
        allow_cold_start=True,
    ).reservation


def place(client: rewarm.Client, sandbox_id: str, snapshot_id: str) -> pb.Reservation:
    """Raises a RewarmError that says why, once no worker is left."""
    failed: list[str] = []
    while True:
        reservation = reserve(client, sandbox_id, snapshot_id, failed)
        runs = launch(reservation)
        if reservation.start == pb.START_KIND_WARM:
            outcome = pb.RESTORE_OUTCOME_SUCCEEDED if runs else pb.RESTORE_OUTCOME_FAILED
            client.report_restore(
                sandbox_id=sandbox_id, worker_id=reservation.worker_id, outcome=outcome
            )
        if runs:
            return reservation
        client.release(sandbox_id=sandbox_id)
        failed.append(reservation.worker_id)


def main(sandbox_id: str, snapshot_id: str, *, server: str = "127.0.0.1:7411") -> None:
    with rewarm.Client(server, token=os.environ.get("REWARM_TOKEN")) as client:
        place(client, sandbox_id, snapshot_id)


if __name__ == "__main__":
    cyclopts.run(main)
