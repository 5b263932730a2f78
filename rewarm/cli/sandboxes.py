"""rewarm sandbox"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Annotated

from cyclopts import Parameter

from rewarm._app.flags import Count, Integer, Pairs, Seconds
from rewarm._setup_errors import UsageError
from rewarm._values import units, urls
from rewarm.cli import inputs, output, sandbox_launch, sandbox_lifecycle, sandbox_text
from rewarm.cli.common import Common, noun
from rewarm.cli.env import parse_variables
from rewarm.cli.lazy import clients, pb
from rewarm.cli.listing import PAGE_SIZE, ListFlags, Listing, Update, follow_stream

app = noun("sandbox")
app.command(sandbox_launch.run, usage="rewarm sandbox run [OPTIONS] [SANDBOX_ID] [-- COMMAND...]")
app.command(
    sandbox_launch.restore, usage="rewarm sandbox restore [OPTIONS] SNAPSHOT_ID [SANDBOX_ID]"
)
app.command(sandbox_lifecycle.checkpoint)
app.command(sandbox_lifecycle.suspend)
app.command(sandbox_lifecycle.resume)
app.command(sandbox_lifecycle.move)
app.command(sandbox_lifecycle.update)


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
    """Run a command in a sandbox, and exit with its status.

    The command gets any input that is piped in.

    $ rewarm sandbox exec web -- ls -l /tmp
    $ rewarm sandbox exec -it web -- sh
    $ cat job.py | rewarm sandbox exec web --timeout 5m -e API_KEY -- python3 -

    Args:
        sandbox_id: The sandbox's id.
        command: The command to run, after --.
        interactive: Pass on standard input even if it is a terminal, or a script piped to a shell.
        tty: Give the command a terminal.
        no_stdin: Leave standard input unread, as in a `while read` loop.
        timeout: Kill the command and its children after this long, and exit with 124.
        env: Set NAME=VALUE. For a secret, give only NAME to pass on your own variable. Repeatable.
        workdir: The command's working directory. Default: the sandbox's.
        user: Run as this USER or USER:GROUP, by name or number. Default: the image's user.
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
    """List the commands that are running in a sandbox, and those that ended most recently.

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
    """Print the output of a sandbox's main command.

    $ rewarm sandbox logs web --follow

    Args:
        sandbox_id: The sandbox's id.
        follow: Keep printing until the sandbox ends, through any suspend or move.
        previous: Print the output of the previous sandbox with this id, as from before a restore.
        back: Like --previous, but go this many sandboxes back, up to 8.
    """
    request = pb.StreamLogsRequest(
        sandbox_id=sandbox_id, follow=follow, previous=back or int(previous)
    )
    for chunk in common.connect().stream_logs(request):
        output.print_chunk(chunk, json=common.json)


@app.command
def url(sandbox_id: str, port: Integer, /, *, path: str = "/", common: Common = Common()) -> None:
    """Print a URL that reaches a port of a sandbox, and wakes it. The URL holds a secret token.

    $ rewarm sandbox url web 8000
    $ rewarm sandbox url web 8000 --path /docs

    Args:
        sandbox_id: The sandbox's id.
        port: The TCP port in the sandbox. It need not be published.
        path: The path and query of the URL.
    """
    response = common.connect().get_sandbox_url(sandbox_id=sandbox_id, port=port)
    link = urls.with_token(response.url, path, response.access_token)
    output.result(response, link, json=common.json)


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
        worker: List only this worker's sandboxes.
        metadata: List only sandboxes with this metadata. Repeatable.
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
