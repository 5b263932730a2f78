"""rewarm machine"""

from __future__ import annotations

from typing import TYPE_CHECKING

from rewarm.cli import output
from rewarm.cli.common import Common, noun
from rewarm.cli.lazy import pb
from rewarm.cli.listing import PAGE_SIZE, ListFlags, Listing
from rewarm.cli.output import Cell, Styled

if TYPE_CHECKING:
    from rewarm.client.clients import Client

app = noun("machine")


@app.command(name="list")
def list_machines(*, flags: ListFlags = ListFlags()) -> None:
    """List machines, with their health and their Thunder nodes.

    $ rewarm machine list --watch
    """
    _MACHINES.show(flags, lambda client: client.iter_machines(page_size=PAGE_SIZE))


@app.command
def get(machine_id: str, /, *, common: Common = Common()) -> None:
    """Show one machine.

    $ rewarm machine get gpu-3

    Args:
        machine_id: The machine's id.
    """
    response = common.connect().get_machine(machine_id=machine_id)
    _MACHINES.print_one(response, response.machine, json=common.json)


@app.command
def delete(machine_id: str, /, *, common: Common = Common()) -> None:
    """Remove a machine, and revoke its Thunder node.

    If its agent is still running, the machine will reappear.

    $ rewarm machine delete gpu-3

    Args:
        machine_id: The machine's id.
    """
    response = common.connect().delete_machine(machine_id=machine_id)
    line = f"Deleted machine {machine_id}." if response.deleted else f"No machine {machine_id}."
    output.result(response, line, json=common.json)


@app.command
def drain(machine_id: str, /, *, reason: str | None = None, common: Common = Common()) -> None:
    """Take a machine's GPUs out of its Thunder zone's capacity. This disconnects no client.

    $ rewarm machine drain gpu-3 --reason "new driver"

    Args:
        machine_id: The machine's id.
        reason: The reason, shown in `rewarm machine list`. Default: the existing drain's.
    """
    client = common.connect()
    if reason is None:
        reason = _drain_reason(client, machine_id)
    response = client.drain_machine(machine_id=machine_id, reason=reason)
    rows = (f"{it.capacity} {it.gpu_type}, with {it.held} held" for it in response.capacities)
    capacity = "; ".join(rows)
    zone = f"Its zone's capacity is now {capacity}." if capacity else "It has no node with GPUs."
    output.result(response, f"Drained machine {machine_id}. {zone}", json=common.json)
    if any(row.held > row.capacity for row in response.capacities):
        output.warn("The other nodes cannot serve all clients. Stop or suspend some sandboxes.")


@app.command
def resume(machine_id: str, /, *, common: Common = Common()) -> None:
    """Remove a machine's drain.

    $ rewarm machine resume gpu-3

    Args:
        machine_id: The machine's id.
    """
    response = common.connect().resume_machine(machine_id=machine_id)
    done, unchanged = f"Resumed machine {machine_id}.", f"Machine {machine_id} is not drained."
    output.result(response, done if response.resumed else unchanged, json=common.json)


def _row(machine: pb.Machine) -> tuple[Cell, ...]:
    state = Styled("draining", "warning") if machine.HasField("drain") else Styled("ready", "good")
    state = Styled("unhealthy", "warning") if machine.unhealthy_reason else state
    reason = machine.unhealthy_reason or machine.drain.reason
    state = Styled("lost", "bad") if machine.lost else state
    return machine.machine_id, state, machine.pool, machine.thunder_status, reason


_HEADERS = ("MACHINE", "STATE", "POOL", "THUNDER", "REASON")
_MACHINES = Listing("machines", _HEADERS, _row, lambda machine: machine.machine_id)


def _drain_reason(client: Client, machine_id: str) -> str:
    from rewarm.errors import NotFound

    try:
        return client.get_machine(machine_id=machine_id).machine.drain.reason
    except NotFound:
        # A drain outlives its machine's report, and may still be repeated.
        return ""
