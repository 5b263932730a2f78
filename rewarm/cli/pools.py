"""rewarm pool"""

from __future__ import annotations

import time
from typing import Literal

from rewarm._app.flags import SandboxClass
from rewarm._setup_errors import SetupError, UsageError
from rewarm._values.text import count, format_list
from rewarm.cli import inputs, output
from rewarm.cli.common import Common, noun
from rewarm.cli.inputs import STDIN, InputFile
from rewarm.cli.lazy import errors, pb
from rewarm.cli.listing import PAGE_SIZE, ListFlags, Listing

app = noun("pool")
Setting = Literal["sandbox-class", "hostname-template", "thunder-zone"]


@app.command
def apply(
    pool: str,
    /,
    *,
    sandbox_class: SandboxClass | None = None,
    hostname_template: str | None = None,
    thunder_zone: str | None = None,
    clear: tuple[Setting, ...] = (),
    common: Common = Common(),
) -> None:
    """Change a pool's settings. Settings that are left out keep their values.

    $ rewarm pool apply gpu --sandbox-class gvisor --hostname-template gpu-
    $ rewarm pool apply gpu --clear thunder-zone

    Args:
        pool: The pool's name.
        sandbox_class: The only sandbox class that the pool's workers may have.
        hostname_template: Reconcile only the workers whose id is this prefix and a number.
        thunder_zone: The pool's Thunder zone. Other pools with this zone, or this name, share it.
        clear: Remove this setting. Repeatable.
    """
    changes: dict[Setting, str | None] = {
        "sandbox-class": sandbox_class,
        "hostname-template": hostname_template,
        "thunder-zone": thunder_zone,
    }
    for name in clear:
        if changes[name]:
            raise UsageError(f"give either --{name} or --clear {name}")
        changes[name] = ""
    client = common.connect()
    try:
        settings = client.get_pool(name=pool).pool
    except errors.NotFound:
        settings = pb.Pool(name=pool)
    for name, value in changes.items():
        if value is not None:
            setattr(settings, name.replace("-", "_"), value)
    response = client.apply_pool(pool=settings)
    output.result(response, f"Applied pool {pool}.", json=common.json)


@app.command
def get(pool: str, /, *, common: Common = Common()) -> None:
    """Show one pool.

    $ rewarm pool get gpu

    Args:
        pool: The pool's name.
    """
    response = common.connect().get_pool(name=pool)
    _POOLS.print_one(response, response.pool, json=common.json)


@app.command(name="list")
def list_pools(*, flags: ListFlags = ListFlags()) -> None:
    """List the pools that have settings or workers.

    $ rewarm pool list --watch
    """
    _POOLS.show(flags, lambda client: client.iter_pools(page_size=PAGE_SIZE))


@app.command
def delete(pool: str, /, *, common: Common = Common()) -> None:
    """Remove a pool's settings. Its workers stay.

    $ rewarm pool delete gpu

    Args:
        pool: The pool's name.
    """
    response = common.connect().delete_pool(name=pool)
    line = f"Deleted the settings of {pool}." if response.deleted else f"No settings for {pool}."
    output.result(response, line, json=common.json)


@app.command(usage="rewarm pool reconcile [OPTIONS] POOL [FILE]")
def reconcile(
    pool: str,
    file: InputFile = STDIN,
    /,
    *,
    list_time: str | None = None,
    dry_run: bool = False,
    allow_empty: bool = False,
    force: bool = False,
    common: Common = Common(),
) -> None:
    """Delete the pool's workers that are not in a list of live ones.

    A worker that has sent a heartbeat within its last interval is spared.

    $ kubectl get nodes -o name | rewarm pool reconcile gpu --dry-run
    $ rewarm pool reconcile gpu live.txt --list-time 5m

    Args:
        pool: The pool's name.
        file: A file of live worker ids, one per line, or - for standard input.
        list_time: When the list was taken, or how long ago. Later registrations are spared.
        dry_run: Only print what would be deleted.
        allow_empty: Accept an empty list, which deletes all of the pool's workers.
        force: Accept a list that matches no worker, and also delete workers that send heartbeats.
    """
    listed_at = inputs.parse_time(list_time, time.time())
    text, source = inputs.read(file, "the list")
    live = inputs.parse_ids(text, source)
    if not live and not allow_empty:
        raise SetupError(f"{source} has no ids; to empty the pool, pass --allow-empty")
    response = common.connect().reconcile_pool(
        pool=pool,
        live_worker_ids=live,
        list_time=listed_at,
        dry_run=dry_run,
        allow_empty=allow_empty,
        force=force,
    )
    if common.json:
        output.print_json(response)
        return
    for worker_id in response.deleted_worker_ids:
        output.echo(worker_id)
    deleted = count(len(response.deleted_worker_ids), "worker")
    output.warn(f"Would delete {deleted}." if dry_run else f"Deleted {deleted}.")
    if spared := response.spared_worker_ids:
        workers, ids = count(len(spared), "worker"), format_list(spared, 20)
        advice = "Check the list; --force deletes them too."
        output.warn(f"Spared {workers} for a recent heartbeat: {ids}. {advice}")


def _row(pool: pb.Pool) -> tuple[output.Cell, ...]:
    settings = pool.sandbox_class, pool.hostname_template, pool.thunder_zone
    return pool.name, *settings, pool.worker_count, pool.ready_worker_count


_HEADERS = ("POOL", "CLASS", "HOSTNAME TEMPLATE", "THUNDER ZONE", "WORKERS", "READY")
_POOLS = Listing("pools", _HEADERS, _row, lambda pool: pool.name)
