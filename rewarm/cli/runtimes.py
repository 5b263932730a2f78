"""rewarm runtime"""

from cyclopts import App

from rewarm import units
from rewarm import v1 as pb
from rewarm.cli import output
from rewarm.cli.common import Common
from rewarm.text import count

app = App("runtime", help="Inspect, block and unblock runtimes.")


@app.command
def get(runtime_id: str, /, *, common: Common = Common()) -> None:
    """Show the runtime behind an id. Its JSON is what --runtime reads."""
    with common.connect() as client:
        runtime = client.get_runtime(runtime_id=runtime_id).runtime
    if common.json:
        output.as_json(runtime)
        return
    output.fields([("runtime", runtime_id), *output.runtime_fields(runtime)])


@app.command
def block(attribute: str, /, *, reason: str = "", common: Common = Common()) -> None:
    """Stop warm and cold starts on every runtime that has an attribute.

    Args:
        attribute: KEY=VALUE, such as gvisor_asset_hash=DIGEST.
        reason: Why; shown with each rejection.
    """
    with common.connect() as client:
        response = client.block_runtime(attribute=_entry(attribute), reason=reason)
    line = f"Blocked {attribute}, which affects {count(response.worker_count, 'worker')}."
    output.result(response, line, json=common.json)


@app.command
def unblock(attribute: str, /, *, common: Common = Common()) -> None:
    """Lift a block.

    Args:
        attribute: Its KEY=VALUE.
    """
    with common.connect() as client:
        response = client.unblock_runtime(attribute=_entry(attribute))
    line = f"Unblocked {attribute}." if response.unblocked else f"No block on {attribute}."
    output.result(response, line, json=common.json)


@app.command
def blocks(*, common: Common = Common()) -> None:
    """List the blocks in force."""
    with common.connect() as client:
        response = client.list_runtime_blocks()
    if common.json:
        output.as_json(response)
        return
    rows = (
        (f"{each.attribute.key}={each.attribute.value}", output.time(each.create_time), each.reason)
        for each in response.blocks
    )
    output.table(("ATTRIBUTE", "SINCE", "REASON"), rows, "No blocks.")


def _entry(attribute: str) -> pb.AttributeEntry:
    ((key, value),) = units.parse_pairs("the attribute", [attribute]).items()
    return pb.AttributeEntry(key=key, value=value)
