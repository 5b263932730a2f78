"""rewarm pool"""

import time
from collections.abc import Iterable
from typing import Annotated

from cyclopts import App

from rewarm import v1 as pb
from rewarm.cli import inputs, output
from rewarm.cli.common import Common
from rewarm.cli.inputs import STDIN, InputFile
from rewarm.errors import SetupError
from rewarm.flags import EXPLICIT
from rewarm.text import count

app = App("pool", help="Set up pools, and clear them of ghosts.")


@app.command
def apply(
    name: str,
    /,
    *,
    sandbox_class: str = "",
    hostname_template: str = "",
    thunder_zone: str = "",
    common: Common = Common(),
) -> None:
    """Set all of a pool's settings. Those left out are cleared.

    Args:
        sandbox_class: The only class that its workers may have.
        hostname_template: Reconcile only ids that are this text and an ordinal, as with gpu-.
        thunder_zone: Share this zone at Thunder with the pools that name it, or are named so.
    """
    pool = pb.Pool(
        name=name,
        sandbox_class=sandbox_class,
        hostname_template=hostname_template,
        thunder_zone=thunder_zone,
    )
    with common.connect() as client:
        response = client.apply_pool(pool=pool)
    output.result(response, f"Applied pool {name}.", json=common.json)


@app.command
def get(name: str, /, *, common: Common = Common()) -> None:
    """Show one pool."""
    with common.connect() as client:
        response = client.get_pool(name=name)
    if common.json:
        output.as_json(response)
    else:
        _show([response.pool])


@app.command(name="list")
def list_pools(*, common: Common = Common()) -> None:
    """List the pools that have settings or workers."""
    with common.connect() as client:
        pools = list(client.iter_pools(page_size=1000))
    if common.json:
        output.as_json(pb.ListPoolsResponse(pools=pools))
    else:
        _show(pools)


@app.command
def delete(name: str, /, *, common: Common = Common()) -> None:
    """Remove a pool's settings. Its workers stay."""
    with common.connect() as client:
        response = client.delete_pool(name=name)
    line = f"Deleted the settings of {name}." if response.deleted else f"No settings for {name}."
    output.result(response, line, json=common.json)


@app.command
def reconcile(
    pool: Annotated[str, EXPLICIT],
    file: InputFile = STDIN,
    *,
    list_time: str | None = None,
    dry_run: bool = False,
    allow_empty: Annotated[bool, EXPLICIT] = False,
    common: Common = Common(),
) -> None:
    """Delete the pool's workers that are not in a list of live ones.

    For example: `kubectl get pods -o name | rewarm pool reconcile gpu`

    Args:
        pool: The pool.
        file: The live ids, one a line, or - for standard input.
        list_time: When the list was taken, or how long ago. Later registrations are spared.
        dry_run: Only say what would be deleted.
        allow_empty: Accept an empty list, which deletes them all.
    """
    listed_at = inputs.moment(list_time, time.time())
    text, source = inputs.read(file, "the list")
    live = inputs.parse_ids(text, source)
    if not live and not allow_empty:
        raise SetupError(
            f"{source} has no ids; to delete all of the pool's workers, say --allow-empty"
        )
    with common.connect() as client:
        response = client.reconcile_pool(
            pool=pool,
            live_worker_ids=live,
            list_time=listed_at,
            dry_run=dry_run,
            allow_empty=allow_empty,
        )
    if common.json:
        output.as_json(response)
        return
    for worker_id in response.deleted_worker_ids:
        output.say(worker_id)
    ghosts = count(len(response.deleted_worker_ids), "worker")
    output.warn(f"Would delete {ghosts}." if dry_run else f"Deleted {ghosts}.")


def _show(pools: Iterable[pb.Pool]) -> None:
    rows = (
        (
            each.name,
            each.sandbox_class,
            each.hostname_template,
            each.thunder_zone,
            each.worker_count,
            each.ready_worker_count,
        )
        for each in pools
    )
    output.table(
        ("POOL", "CLASS", "HOSTNAME TEMPLATE", "THUNDER ZONE", "WORKERS", "READY"),
        rows,
        "No pools.",
    )
