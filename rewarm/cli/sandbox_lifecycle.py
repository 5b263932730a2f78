"""rewarm sandbox checkpoint, suspend, resume, move and update"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Literal

from rewarm._app.flags import Pairs, Retention
from rewarm._setup_errors import UsageError
from rewarm._values import units
from rewarm.cli import inputs, output, progress, sandbox_text
from rewarm.cli.common import Common
from rewarm.cli.lazy import clients, pb
from rewarm.cli.sandbox_flags import EgressFlags, LifecycleFlags

Setting = Literal["timeout", "idle-timeout", "allow-reboot", "metadata", "egress"]


def checkpoint(
    sandbox_id: str,
    snapshot_id: str,
    /,
    *,
    leave_running: bool = False,
    ttl: Retention | None = None,
    label: Pairs = (),
    common: Common = Common(),
) -> None:
    """Save a sandbox as a snapshot. The sandbox ends once the snapshot is stored.

    $ rewarm sandbox checkpoint web web-warm --ttl 7d

    Args:
        sandbox_id: The sandbox's id.
        snapshot_id: The id to give the new snapshot.
        leave_running: Keep the sandbox running afterwards.
        ttl: How long to keep the snapshot, with a unit, such as 7d. Default: for ever.
        label: A label for the snapshot. Repeatable.
    """
    with _connect(common, sandbox_id) as client:
        response = client.checkpoint_sandbox(
            sandbox_id=sandbox_id,
            snapshot_id=snapshot_id,
            leave_running=leave_running,
            ttl=inputs.duration(ttl),
            labels=units.parse_pairs("--label", label),
        )
    snapshot = response.snapshot
    where = f"on {snapshot.worker_id} alone" if snapshot.local_only else f"at {snapshot.location}"
    line = f"Snapshot {snapshot_id} ({units.format_bytes(snapshot.size_bytes)}) is {where}."
    output.result(response, line + output.describe_expiry(snapshot), json=common.json)


def suspend(sandbox_id: str, /, *, common: Common = Common()) -> None:
    """Save a sandbox and free its capacity. The next exec, cp, ps or URL request resumes it.

    $ rewarm sandbox suspend web

    Args:
        sandbox_id: The sandbox's id.
    """
    with _connect(common, sandbox_id) as client:
        response = client.suspend_sandbox(sandbox_id=sandbox_id)
    output.result(response, _describe(response.sandbox), json=common.json)


def resume(sandbox_id: str, /, *, force: bool = False, common: Common = Common()) -> None:
    """Resume a suspended sandbox. While no worker can take it, this waits for up to a minute.

    $ rewarm sandbox resume web

    Args:
        sandbox_id: The sandbox's id.
        force: Resume it even if another launch has claimed it. Unless that launch's host is dead,
            the sandbox may then run twice.
    """
    with _connect(common, sandbox_id) as client:
        response = client.resume_sandbox(sandbox_id=sandbox_id, force=force)
    output.result(response, _describe(response.sandbox), json=common.json)


def move(sandbox_id: str, /, *, worker: str = "", common: Common = Common()) -> None:
    """Move a sandbox to another worker, with its memory. If that fails, it stays where it was.

    $ rewarm sandbox move web --worker gpu-4

    Args:
        sandbox_id: The sandbox's id.
        worker: The worker to move it to. Default: any other that fits.
    """
    with _connect(common, sandbox_id) as client:
        response = client.move_sandbox(sandbox_id=sandbox_id, worker_id=worker)
    output.result(response, _describe(response.sandbox), json=common.json)


def update(
    sandbox_id: str,
    /,
    *,
    lifecycle: LifecycleFlags = LifecycleFlags(),
    metadata: Pairs = (),
    egress: EgressFlags = EgressFlags(),
    clear: tuple[Setting, ...] = (),
    common: Common = Common(),
) -> None:
    """Change a sandbox's settings, without resuming it. Settings left out keep their values.

    $ rewarm sandbox update web --timeout 2h --on-timeout suspend
    $ rewarm sandbox update web --clear timeout --metadata user=ada

    Args:
        sandbox_id: The sandbox's id.
        lifecycle.timeout: Stop or suspend the sandbox this long from now.
        lifecycle.on_timeout: What happens at the timeout.
        lifecycle.idle_timeout: Suspend the sandbox once it has been idle for this long.
        metadata: Replace all of the metadata with these pairs. Repeatable.
        egress.deny_egress: Deny connections to this IPv4 range. The longest matching prefix wins.
            Repeatable. This flag or --allow-egress replaces both of the sandbox's lists.
        clear: Remove this setting. Repeatable.
    """
    request = build_update(lifecycle, metadata, egress, clear)
    request.sandbox_id = sandbox_id
    response = common.connect_for_sandbox().update_sandbox(request)
    actions = sandbox_text.describe_lifecycle(response.sandbox)
    line = f"Updated {sandbox_id}." + (f" It {actions}." if actions else "")
    output.result(response, line, json=common.json)


def build_update(
    lifecycle: LifecycleFlags,
    metadata: tuple[str, ...],
    egress: EgressFlags,
    clear: tuple[Setting, ...],
) -> pb.UpdateSandboxRequest:
    is_set: dict[Setting, bool] = {
        "timeout": lifecycle.timeout is not None or bool(lifecycle.on_timeout),
        "idle-timeout": lifecycle.idle_timeout is not None,
        "allow-reboot": lifecycle.allow_reboot,
        "metadata": bool(metadata),
        "egress": egress != EgressFlags(),
    }
    if both := [name for name in clear if is_set[name]]:
        raise UsageError(f"--clear {both[0]} cannot be given with a flag that sets it")
    if not (clear or any(is_set.values())):
        raise UsageError("give a setting to change, such as --timeout or --metadata, or --clear")
    # A timeout of 0 counts as given, although it equals False.
    fields = [
        name
        for name, value in asdict(lifecycle).items()
        if value is not None and value is not False
    ]
    fields += ["timeout", "on_timeout"] if "timeout" in clear else []
    fields += ["idle_timeout"] if "idle-timeout" in clear else []
    fields += ["allow_reboot"] if "allow-reboot" in clear else []
    rules = pb.Egress(allow=egress.allow_egress, deny=egress.deny_egress)
    return pb.UpdateSandboxRequest(
        lifecycle=lifecycle.to_lifecycle() if fields else None,
        lifecycle_fields=fields,
        metadata=units.parse_pairs("--metadata", metadata),
        clear_metadata="metadata" in clear,
        egress=rules if is_set["egress"] or "egress" in clear else None,
    )


@contextlib.contextmanager
def _connect(common: Common, sandbox_id: str) -> Iterator[clients.Client]:
    """Yield a client without a deadline, and show the sandbox's progress meanwhile."""
    client = common.connect()
    try:
        with progress.show(client, sandbox_id):
            yield client.with_options(timeout=math.inf)
    except KeyboardInterrupt:
        output.warn(f"The server may still finish it; see `rewarm sandbox get {sandbox_id}`.")
        raise


def _describe(sandbox: pb.Sandbox) -> str:
    state = sandbox_text.format_state(sandbox)
    where = f" on {sandbox.worker_id}" if sandbox.worker_id else ""
    return f"Sandbox {sandbox.sandbox_id}: {state}{where}.{sandbox_text.describe_ports(sandbox)}"
