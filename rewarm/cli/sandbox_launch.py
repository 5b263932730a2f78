"""rewarm sandbox run and restore"""

from __future__ import annotations

import sys
from collections.abc import Iterable

from rewarm._values.ids import new_id
from rewarm.cli import inputs, output, progress, sandbox_text
from rewarm.cli.common import Common
from rewarm.cli.lazy import clients, pb
from rewarm.cli.sandbox_flags import (
    EgressFlags,
    LaunchFlags,
    LifecycleFlags,
    PlacementFlags,
    ResourceFlags,
    SpecFlags,
)

_FlagGroup = LaunchFlags | ResourceFlags | EgressFlags | LifecycleFlags | PlacementFlags


def run(
    sandbox_id: str | None = None,
    /,
    *command: str,
    template: str = "",
    allow_cold_start: bool = False,
    spec: SpecFlags = SpecFlags(),
    launch: LaunchFlags = LaunchFlags(),
    resources: ResourceFlags = ResourceFlags(),
    egress: EgressFlags = EgressFlags(),
    lifecycle: LifecycleFlags = LifecycleFlags(),
    placement: PlacementFlags = PlacementFlags(),
    attach: bool = False,
    common: Common = Common(),
) -> None:
    """Start a sandbox from a template, an image or a folder.

    $ rewarm sandbox run --template py -e API_KEY
    $ rewarm sandbox run web --image python --port 8000 -- python -m http.server
    $ rewarm sandbox run --image alpine --cpu 0.5 --memory 2G --attach -- date
    $ rewarm sandbox run box --image python --no-command --metadata user=ada --idle-timeout 5m

    Args:
        sandbox_id: The sandbox's id. Default: a new one.
        command: The command to run instead of the image's entrypoint. Put it after --.
        template: Start warm from this template, which also gives the defaults of the other flags.
        allow_cold_start: If no worker has the template ready, start cold and run its set-up.
        attach: Print the sandbox's output until it ends, and exit with its status.
    """
    # With no id before --, the parser takes the command's first word as the id. Undo that.
    if sandbox_id is not None and inputs.follows_double_dash(sandbox_id, *command):
        command = sandbox_id, *command
        sandbox_id = None
    if sandbox_id is None:
        sandbox_id = new_id("sandbox")
    request = pb.CreateSandboxRequest(
        sandbox_id=sandbox_id,
        spec=spec.spec(command),
        template_id=template,
        allow_cold_start=allow_cold_start,
    )
    # The flag's default must not override the template's class.
    if template and not spec.sandbox_class:
        request.spec.sandbox_class = ""
    _create(request, (launch, resources, egress, lifecycle, placement), attach, common)


def restore(
    snapshot_id: str,
    sandbox_id: str | None = None,
    /,
    *,
    allow_cold_start: bool = False,
    launch: LaunchFlags = LaunchFlags(),
    resources: ResourceFlags = ResourceFlags(),
    egress: EgressFlags = EgressFlags(),
    lifecycle: LifecycleFlags = LifecycleFlags(),
    placement: PlacementFlags = PlacementFlags(),
    attach: bool = False,
    common: Common = Common(),
) -> None:
    """Start a sandbox from a snapshot, with its memory as it was.

    $ rewarm sandbox restore web-warm web --exclude gpu-3
    $ rewarm sandbox restore web-warm -e SHARD=2 --metadata user=ada

    Args:
        snapshot_id: The snapshot to restore.
        sandbox_id: The new sandbox's id. Default: the snapshot's id with a random suffix.
        allow_cold_start: Start cold if no worker can restore the snapshot.
        launch.on_restore: A shell command to run in the sandbox after each restore. Default: the
            snapshot's.
        resources.cpu: The sandbox's CPUs, such as 2, 0.5 or 500m. Default: the snapshot's.
        resources.memory: The sandbox's memory, such as 512Mi or 2G. Default: the snapshot's.
        egress.deny_egress: Deny connections to this IPv4 range. The longest matching prefix wins.
            Repeatable. This flag or --allow-egress replaces both of the snapshot's lists.
        attach: Print the sandbox's output until it ends, and exit with its status.
    """
    request = pb.CreateSandboxRequest(
        sandbox_id=sandbox_id or new_id(snapshot_id),
        snapshot_id=snapshot_id,
        allow_cold_start=allow_cold_start,
    )
    _create(request, (launch, resources, egress, lifecycle, placement), attach, common)


def _create(
    request: pb.CreateSandboxRequest, flags: Iterable[_FlagGroup], attach: bool, common: Common
) -> None:
    """Apply the flags, start the sandbox, and with `attach`, follow it and exit as it does."""
    for group in flags:
        group.apply_to(request)
    client = common.connect()
    with progress.show(client, request.sandbox_id):
        response = client.with_options(timeout=clients.SLOW_TIMEOUT).create_sandbox(request)
    sandbox = response.sandbox
    for warning in sandbox.warnings:
        output.warn(f"Warning: {warning}.")
    start, ports = sandbox_text.describe_start(sandbox), sandbox_text.describe_ports(sandbox)
    line = f"Started {sandbox.sandbox_id} on {sandbox.worker_id}: {start}.{ports}"
    if not attach:
        output.result(response, line, json=common.json)
        return
    output.warn(line)
    try:
        for chunk in client.stream_logs(sandbox_id=sandbox.sandbox_id, follow=True):
            output.print_chunk(chunk, json=common.json)
    except KeyboardInterrupt:
        output.warn(f"Still running; `rewarm sandbox stop {sandbox.sandbox_id}` stops it.")
        raise
    ended = client.get_sandbox(sandbox_id=sandbox.sandbox_id).sandbox
    if ended.state != pb.SANDBOX_STATE_EXITED or ended.state_reason:
        state = sandbox_text.format_state(ended)
        output.warn(f"Sandbox {ended.sandbox_id}: {state}. {ended.state_reason}".strip())
    sys.exit(ended.exit_code if ended.HasField("exit_code") else 1)
