"""rewarm machine"""

from cyclopts import App

from rewarm import v1 as pb
from rewarm.cli import output
from rewarm.cli.common import Common

app = App("machine", help="List and delete the machines that agents report.")


@app.command(name="list")
def list_machines(*, common: Common = Common()) -> None:
    """List machines, with their health and their Thunder nodes."""
    with common.connect() as client:
        machines = list(client.iter_machines(page_size=1000))
    if common.json:
        output.as_json(pb.ListMachinesResponse(machines=machines))
        return
    rows = (
        (each.machine_id, _state(each), each.pool, each.thunder_status, each.unhealthy_reason)
        for each in machines
    )
    output.table(("MACHINE", "STATE", "POOL", "THUNDER", "REASON"), rows, "No machines.")


@app.command
def delete(machine_id: str, /, *, common: Common = Common()) -> None:
    """Remove a machine, and revoke its Thunder node. An agent that still runs reports it again."""
    with common.connect() as client:
        response = client.delete_machine(machine_id=machine_id)
    line = f"Deleted machine {machine_id}." if response.deleted else f"No machine {machine_id}."
    output.result(response, line, json=common.json)


def _state(machine: pb.Machine) -> str:
    return "lost" if machine.lost else "unhealthy" if machine.unhealthy_reason else "ready"
