"""How the CLI describes a sandbox."""

from __future__ import annotations

from collections.abc import Iterator

from rewarm._values import units
from rewarm._values.text import format_enum
from rewarm.cli import output, progress
from rewarm.cli.lazy import pb, times

HEADERS = ("SANDBOX", "STATE", "WORKER", "START", "SOURCE", "PORTS", "NOTE")


def to_row(sandbox: pb.Sandbox) -> tuple[str, ...]:
    start = format_enum(pb.StartKind, sandbox.start)
    notes = sandbox.state_reason, *sandbox.warnings, describe_lifecycle(sandbox)
    source = f"template {sandbox.template_id}" if sandbox.template_id else sandbox.source
    where = sandbox.worker_id, start, source, _format_ports(sandbox)
    return sandbox.sandbox_id, format_state(sandbox), *where, "; ".join(filter(None, notes))


def list_fields(sandbox: pb.Sandbox) -> list[tuple[str, output.Cell]]:
    constraints, template = sandbox.constraints, sandbox.template_id
    is_suspended = sandbox.state == pb.SANDBOX_STATE_SUSPENDED
    gpus, is_virtual = output.format_gpus(sandbox.resources), sandbox.resources.gpu_virtualized
    return [
        ("sandbox", sandbox.sandbox_id),
        ("uid", sandbox.uid),
        ("generation", sandbox.generation or ""),
        ("state", format_state(sandbox)),
        ("reason", sandbox.state_reason),
        ("progress", progress.describe(sandbox.progress)),
        ("worker", sandbox.worker_id),
        ("start", describe_start(sandbox)),
        ("template", template and f"{template}, version {sandbox.template_version}"),
        ("restored from", sandbox.snapshot_id),
        ("last snapshot", sandbox.last_snapshot_id),
        ("source", sandbox.source),
        ("command", sandbox.command_line),
        ("metadata", output.format_labels(sandbox.metadata)),
        ("lifecycle", describe_lifecycle(sandbox)),
        ("only in pool", constraints.pool),
        ("only with labels", output.format_labels(constraints.labels)),
        ("cannot suspend", constraints.no_checkpoint_reason),
        ("cannot move", constraints.no_checkpoint_reason or constraints.pinned_reason),
        ("cpus", units.format_cpus(sandbox.resources.cpu_millis)),
        ("memory", units.format_bytes(sandbox.resources.memory_bytes)),
        ("gpus", "" if is_virtual else ", ".join(sandbox.gpu_ids) or gpus),
        ("virtual gpus", gpus if is_virtual else ""),
        ("ports", _format_ports(sandbox)),
        ("allow egress", ", ".join(sandbox.egress.allow)),
        ("deny egress", ", ".join(sandbox.egress.deny)),
        ("runtime", sandbox.runtime_id),
        ("launched", output.format_time(sandbox.create_time)),
        ("suspended", output.format_time(sandbox.handover.create_time) if is_suspended else ""),
        ("ended", output.format_time(sandbox.end_time)),
        *(("warning", output.Styled(warning, "warning")) for warning in sandbox.warnings),
    ]


def format_state(sandbox: pb.Sandbox) -> str:
    word = format_enum(pb.SandboxState, sandbox.state)
    return f"{word} ({sandbox.exit_code})" if sandbox.HasField("exit_code") else word


def describe_start(sandbox: pb.Sandbox) -> str:
    if sandbox.cold_reason:
        return f"cold, because {sandbox.cold_reason}"
    if sandbox.is_from_standby:
        return "warm, from a standby"
    return format_enum(pb.StartKind, sandbox.start)


def describe_ports(sandbox: pb.Sandbox) -> str:
    """Return the published ports, to append to a sentence, or "" if there are none."""
    return f" Ports: {_format_ports(sandbox)}" if sandbox.endpoints else ""


def describe_lifecycle(sandbox: pb.Sandbox) -> str:
    """Return what the sandbox's lifecycle will do, or "" if it will do nothing."""
    from rewarm._values.sandboxes import has_ended

    return "" if has_ended(sandbox) else ", and ".join(_iter_actions(sandbox))


def _iter_actions(sandbox: pb.Sandbox) -> Iterator[str]:
    lifecycle, when = sandbox.lifecycle, output.format_time(sandbox.timeout_time)
    if when and lifecycle.on_timeout != pb.TIMEOUT_ACTION_SUSPEND:
        yield f"stops at {when}"
    elif when and sandbox.state == pb.SANDBOX_STATE_SUSPENDED:
        yield f"suspends {units.format_seconds(times.seconds(lifecycle.timeout))} after a resume"
    elif when:
        yield f"suspends at {when}"
    if idle_timeout := times.seconds(lifecycle.idle_timeout):
        yield f"suspends when idle for {units.format_seconds(idle_timeout)}"
    if lifecycle.allow_reboot:
        yield "reboots if its runtime is retired"


def _format_ports(sandbox: pb.Sandbox) -> str:
    return ", ".join(f"{endpoint.port} at {endpoint.address}" for endpoint in sandbox.endpoints)
