"""rewarm sandbox"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator
from typing import Annotated

from cyclopts import Parameter

from rewarm._app.flags import Count, Pairs, Retention, Seconds
from rewarm._setup_errors import UsageError
from rewarm._values import units
from rewarm._values.ids import new_id
from rewarm.cli import inputs, output, progress, sandbox_lifecycle, sandbox_text, sandbox_urls
from rewarm.cli.common import Common, noun
from rewarm.cli.env import parse_variables
from rewarm.cli.lazy import clients, pb
from rewarm.cli.listing import PAGE_SIZE, ListFlags, Listing, Update, follow_stream
from rewarm.cli.sandbox_flags import (
    EgressFlags,
    LaunchFlags,
    LifecycleFlags,
    PlacementFlags,
    ResourceFlags,
    SpecFlags,
)

app = noun("sandbox")
_FlagGroup = LaunchFlags | ResourceFlags | EgressFlags | LifecycleFlags | PlacementFlags
app.command(sandbox_lifecycle.suspend)
app.command(sandbox_lifecycle.resume)
app.command(sandbox_lifecycle.move)
app.command(sandbox_lifecycle.update)
app.command(sandbox_urls.url)


@app.command(usage="rewarm sandbox run [OPTIONS] [SANDBOX_ID] [-- COMMAND...]")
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
        allow_cold_start: Start cold, with the set-up, if no worker has the template ready.
        attach: Print the sandbox's output until it ends, and exit with its status.
    """
    # The parser takes the first word after -- for the id if there is none before it.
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
    if template and spec.sandbox_class == SpecFlags.sandbox_class:
        request.spec.sandbox_class = ""
    _create(request, (launch, resources, egress, lifecycle, placement), attach, common)


@app.command(usage="rewarm sandbox restore [OPTIONS] SNAPSHOT_ID [SANDBOX_ID]")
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
        sandbox_id: The new sandbox's id. Default: one made from the snapshot's.
        allow_cold_start: Start cold if no worker can restore the snapshot.
        launch.on_restore: A line for the sandbox's sh to run after each restore. Default: the
            snapshot's.
        resources.cpu: The sandbox's CPUs: 2, 0.5 or 500m. Default: the snapshot's.
        resources.memory: The sandbox's memory: 512Mi or 2G. Default: the snapshot's.
        egress.deny_egress: Deny this range; longest prefix wins. Repeatable. Either flag replaces
            the snapshot's lists.
        attach: Print the sandbox's output until it ends, and exit with its status.
    """
    request = pb.CreateSandboxRequest(
        sandbox_id=sandbox_id or new_id(snapshot_id),
        snapshot_id=snapshot_id,
        allow_cold_start=allow_cold_start,
    )
    _create(request, (launch, resources, egress, lifecycle, placement), attach, common)


@app.command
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
    with common.connect() as client, progress.show(client, sandbox_id):
        response = client.with_options(timeout=math.inf).checkpoint_sandbox(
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


@app.command(name="exec", usage="rewarm sandbox exec [OPTIONS] SANDBOX_ID -- COMMAND...")
def execute(
    sandbox_id: str,
    /,
    *command: str,
    interactive: Annotated[bool, Parameter(alias="-i")] = False,
    tty: Annotated[bool, Parameter(alias="-t")] = False,
    no_stdin: Annotated[bool, Parameter(alias="-n")] = False,
    timeout: Seconds | None = None,
    env: Annotated[tuple[str, ...], Parameter(alias="-e")] = (),
    workdir: Annotated[str, Parameter(alias="-w")] = "",
    user: Annotated[str, Parameter(alias="-u")] = "",
    common: Common = Common(),
) -> None:
    """Run a command in a sandbox, and exit with its status. It gets any input that is piped in.

    $ rewarm sandbox exec web -- ls -l /tmp
    $ rewarm sandbox exec -it web -- sh
    $ cat job.py | rewarm sandbox exec web --timeout 5m -e API_KEY -- python3 -

    Args:
        sandbox_id: The sandbox's id.
        command: The command to run, after --.
        interactive: Pass on standard input even if it is a terminal, or the calling shell's script.
        tty: Give the command a terminal.
        no_stdin: Leave standard input unread, as in a `while read` loop.
        timeout: Kill the command and its children after this long, and exit with 124.
        env: NAME passes your variable on. Use NAME=VALUE only if it is no secret. Repeatable.
        workdir: The command's working directory. Default: the sandbox's.
        user: USER or USER:GROUP, by name or number. Default: the image's user.
    """
    from rewarm.cli import execs

    if not command:
        raise UsageError("give a command after --, as in `rewarm sandbox exec SANDBOX_ID -- ls`")
    # Without --, the parser would take the -i of `rm -i FILE` for its own flag.
    if tuple(sys.argv[-len(command) :]) != command:
        raise UsageError("put -- before the command, and rewarm's own flags before that")
    if interactive and no_stdin:
        raise UsageError("give only one of --interactive and --no-stdin")
    request = pb.ExecSandboxRequest(
        sandbox_id=sandbox_id,
        command=command,
        env=parse_variables(env),
        working_dir=workdir,
        user=user,
        timeout=inputs.duration(timeout),
    )
    client = common.connect_for_sandbox()
    sys.exit(
        execs.run(
            client, request, interactive=interactive, tty=tty, no_stdin=no_stdin, json=common.json
        )
    )


@app.command(name="cp")
def copy(
    source: str,
    target: str,
    /,
    *,
    follow_link: Annotated[bool, Parameter(alias="-L")] = False,
    user: Annotated[str, Parameter(alias="-u")] = "",
    common: Common = Common(),
) -> None:
    """Copy a file or a folder into or out of a sandbox, with its modes, owners and times.

    $ rewarm sandbox cp app.py web:/srv/
    $ rewarm sandbox cp web:/srv/results/. out

    Args:
        source: A local path, or SANDBOX_ID:PATH. FOLDER/. stands for the folder's contents.
        target: The copy's path, or an existing folder to copy into.
        follow_link: If SOURCE is a symbolic link, copy what it points to.
        user: The owner to give the copies in the sandbox, as USER or USER:GROUP.
    """
    from rewarm.cli import copying

    copying.copy(source, target, follow_link=follow_link, user=user, common=common)


@app.command(name="ps")
def list_processes(sandbox_id: str, /, *, common: Common = Common()) -> None:
    """List the execs and processes that run in a sandbox, and the last ones that have ended.

    $ rewarm sandbox ps web

    Args:
        sandbox_id: The sandbox's id.
    """
    headers = ("PROCESS", "PID", "STATE", "TTY", "STARTED", "COMMAND")
    processes = common.connect_for_sandbox().list_processes(sandbox_id=sandbox_id).processes
    listing = Listing("processes", headers, _process_row, lambda process: process.process_id)
    listing.print([*processes], json=common.json)


@app.command
def logs(
    sandbox_id: str,
    /,
    *,
    follow: Annotated[bool, Parameter(alias="-f")] = False,
    previous: Annotated[bool, Parameter(alias="-p")] = False,
    back: Count = 0,
    common: Common = Common(),
) -> None:
    """Print a sandbox's output.

    $ rewarm sandbox logs web --follow

    Args:
        sandbox_id: The sandbox's id.
        follow: Keep printing until the sandbox ends, through any suspend or move.
        previous: Print the output of the sandbox that had this id before, as before a restore.
        back: Like --previous, but go this many sandboxes back, up to 8.
    """
    request = pb.StreamLogsRequest(
        sandbox_id=sandbox_id, follow=follow, previous=back or int(previous)
    )
    for chunk in common.connect().stream_logs(request):
        output.print_chunk(chunk, json=common.json)


@app.command
def stop(
    sandbox_id: str, /, *, grace_period: Seconds | None = None, common: Common = Common()
) -> None:
    """Stop a sandbox. If it is suspended, its memory and files are deleted.

    $ rewarm sandbox stop web --grace-period 90s

    Args:
        sandbox_id: The sandbox's id.
        grace_period: The time between SIGTERM and SIGKILL. Default: 10s.
    """
    response = (
        common.connect()
        .with_options(timeout=clients.SLOW_TIMEOUT)
        .stop_sandbox(sandbox_id=sandbox_id, grace_period=inputs.duration(grace_period))
    )
    line = f"No sandbox {sandbox_id}."
    if response.HasField("sandbox"):
        line = f"Sandbox {sandbox_id}: {sandbox_text.format_state(response.sandbox)}."
    output.result(response, line, json=common.json)


@app.command
def get(sandbox_id: str, /, *, common: Common = Common()) -> None:
    """Show one sandbox.

    $ rewarm sandbox get web

    Args:
        sandbox_id: The sandbox's id.
    """
    response = common.connect().get_sandbox(sandbox_id=sandbox_id)
    output.details(response, sandbox_text.list_fields(response.sandbox), json=common.json)


@app.command(name="list")
def list_sandboxes(
    *,
    worker: str = "",
    metadata: Pairs = (),
    include_ended: Annotated[bool, Parameter(name=["--all", "-a"])] = False,
    flags: ListFlags = ListFlags(),
) -> None:
    """List sandboxes, including suspended ones.

    $ rewarm sandbox list --worker gpu-3 --all --watch
    $ rewarm sandbox list --metadata user=ada

    Args:
        worker: Only this worker's sandboxes.
        metadata: Only sandboxes with this metadata. Repeatable.
        include_ended: Include sandboxes that have ended.
    """
    empty = "" if include_ended else "No sandboxes; try --all."
    wanted = units.parse_pairs("--metadata", metadata)
    request = pb.ListSandboxesRequest(
        worker_id=worker, metadata=wanted, include_ended=include_ended, page_size=PAGE_SIZE
    )
    listing = Listing(
        "sandboxes",
        sandbox_text.HEADERS,
        sandbox_text.to_row,
        lambda sandbox: sandbox.sandbox_id,
        empty,
    )
    if flags.watch:
        listing.watch(flags, lambda client: _stream_updates(client, request))
    else:
        listing.print(list(flags.connect().iter_sandboxes(request)), json=flags.json)


def _stream_updates(
    client: clients.Client, request: pb.ListSandboxesRequest
) -> Iterator[Update[pb.Sandbox]]:
    """Yield updates from the server's stream, since a poll would miss a short-lived sandbox."""
    from rewarm._values.sandboxes import has_ended

    def is_listed(sandbox: pb.Sandbox) -> bool:
        is_on_worker = request.worker_id in ("", sandbox.worker_id)
        return is_on_worker and (request.include_ended or not has_ended(sandbox))

    stream = client.watch_sandboxes(metadata=request.metadata)
    updates = follow_stream(stream, lambda change: change.sandbox, is_listed)
    initial = next(updates).present
    if request.include_ended:
        # The stream's initial list has no sandbox that has ended.
        initial = [*filter(has_ended, client.iter_sandboxes(request)), *initial]
    yield Update(initial)
    yield from updates


def _process_row(process: pb.Process) -> tuple[output.Cell, ...]:
    state = "running"
    if process.HasField("exit_code"):
        state = "timed-out" if process.timed_out else f"exited ({process.exit_code})"
    tty, started = "yes" if process.has_tty else "", output.format_time(process.start_time)
    return process.process_id, process.pid, state, tty, started, process.command_line


def _create(
    request: pb.CreateSandboxRequest, flags: Iterable[_FlagGroup], attach: bool, common: Common
) -> None:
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
