"""rewarm runtime"""

from __future__ import annotations

from rewarm._setup_errors import UsageError
from rewarm._values import units
from rewarm._values.text import count
from rewarm.cli import output, retirement
from rewarm.cli.common import Common, noun
from rewarm.cli.lazy import compat, pb
from rewarm.cli.listing import PAGE_SIZE, ListFlags, Listing

app = noun("runtime")


@app.command(name="list")
def list_runtimes(*, flags: ListFlags = ListFlags()) -> None:
    """List the runtimes that workers have. `rewarm coverage` lists those that snapshots need.

    $ rewarm runtime list
    """
    headers = ("RUNTIME", "CLASS", "SCHEMA", "WORKERS", "DEFAULT OF", "BUILD", "NAME")
    listing = Listing("runtimes", headers, _row, lambda offered: offered.runtime_id)
    listing.show(flags, lambda client: client.iter_runtimes(page_size=PAGE_SIZE))


@app.command
def get(runtime_id: str, /, *, common: Common = Common()) -> None:
    """Show one runtime. Its JSON can be passed to --runtime.

    $ rewarm runtime get 3f9a0c1d2e4b5a697887 --json > runtime.json

    Args:
        runtime_id: The runtime's id, as `rewarm runtime list` shows it.
    """
    runtime = common.connect().get_runtime(runtime_id=runtime_id).runtime
    values = [("runtime", runtime_id), *output.runtime_fields(runtime)]
    output.details(runtime, values, json=common.json)


@app.command
def block(attribute: str, /, *, reason: str | None = None, common: Common = Common()) -> None:
    """Stop warm and cold starts on every runtime that has an attribute.

    $ rewarm runtime block platform=kvm --reason "under review"

    Args:
        attribute: KEY=VALUE, such as gvisor_asset_hash=DIGEST.
        reason: The reason, shown with each rejection. Default: the existing block's.
    """
    entry = _parse_attribute(attribute)
    client = common.connect()
    if reason is None:
        reasons = {_attribute(item): item.reason for item in client.list_runtime_blocks().blocks}
        value = compat.normalise_value("v1", entry.key, entry.value)
        reason = reasons.get(f"{entry.key}={value}", "")
    response = client.block_runtime(attribute=entry, reason=reason)
    line = f"Blocked {attribute}, which affects {count(response.worker_count, 'worker')}."
    output.result(response, line, json=common.json)


@app.command
def unblock(attribute: str, /, *, common: Common = Common()) -> None:
    """Remove a block, so that its runtimes can start sandboxes again.

    $ rewarm runtime unblock platform=kvm

    Args:
        attribute: The block's KEY=VALUE.
    """
    response = common.connect().unblock_runtime(attribute=_parse_attribute(attribute))
    line = f"Unblocked {attribute}." if response.unblocked else f"No block on {attribute}."
    output.result(response, line, json=common.json)


@app.command
def blocks(*, flags: ListFlags = ListFlags()) -> None:
    """List the blocked attributes.

    $ rewarm runtime blocks
    """
    listing = Listing("blocks", ("ATTRIBUTE", "SINCE", "REASON"), _block_row, _attribute)
    listing.show(flags, lambda client: client.list_runtime_blocks().blocks)


app.command(retirement.retire)
app.command(retirement.reinstate)
app.command(retirement.retirements)


def _row(offered: pb.OfferedRuntime) -> tuple[output.Cell, ...]:
    runtime, counts = offered.runtime, (offered.worker_count, offered.default_worker_count)
    kind = runtime.sandbox_class, runtime.compat_version.schema_version
    build = retirement.format_build(offered.build)
    shown = output.Styled(f"{build} (retired)", "warning") if offered.retired else build
    return offered.runtime_id, *kind, *counts, shown, runtime.name


def _block_row(block: pb.RuntimeBlock) -> tuple[str, ...]:
    return _attribute(block), output.format_time(block.create_time), block.reason


def _attribute(block: pb.RuntimeBlock) -> str:
    return f"{block.attribute.key}={block.attribute.value}"


def _parse_attribute(attribute: str) -> pb.AttributeEntry:
    (key, value), *others = units.parse_pairs("the attribute", [attribute]).items()
    if others:
        raise UsageError("give one attribute, as KEY=VALUE, and repeat the command for each other")
    return pb.AttributeEntry(key=key, value=value)
