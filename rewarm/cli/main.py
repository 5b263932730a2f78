"""rewarm NOUN VERB"""

import gc
import sys
from typing import Literal

from cyclopts import Group

from rewarm._app import program, settings
from rewarm.cli import doctor, events, explain, planning, refusals, scheduling, status, up

_SUMMARY = """Run, snapshot and move sandboxes, and find the workers that can restore them.

$ rewarm up --demo
$ rewarm status
$ rewarm candidates sim-notebook --explain
"""
# A noun's module is imported only when the command line names it.
_NOUNS = {
    "sandbox": ("sandboxes", "Run sandboxes, work in them, and checkpoint, suspend or move them."),
    "template": ("templates", "Set a sandbox up once, and keep it ready on every worker."),
    "snapshot": ("snapshots", "Record, list, inspect and delete snapshots, or reindex them."),
    "worker": ("workers", "List, inspect, drain, evacuate and delete workers."),
    "runtime": ("runtimes", "List, inspect, block and retire runtimes."),
    "pool": ("pools", "Configure pools, and delete their stale workers."),
    "machine": ("machines", "List, drain and delete the machines that agents report."),
    "thunder": ("thunder", "Show virtual GPUs and their usage, and revoke their clients."),
    "token": ("tokens", "Issue, list and revoke access tokens."),
    "store": ("store", "Export or import the control plane's store."),
    "simulate": ("simulate", "Simulate a fleet of workers, or Thunder Compute."),
}


def completion(shell: Literal["bash", "zsh", "fish", "powershell"], /) -> None:
    """Print a shell completion script.

    $ rewarm completion bash > ~/.local/share/bash-completion/completions/rewarm
    $ rewarm completion zsh > "${fpath[1]}/_rewarm"
    $ rewarm completion fish > ~/.config/fish/completions/rewarm.fish

    Args:
        shell: The shell to print the script for.
    """
    print(app.generate_completion(shell=shell))


_COMMANDS = {
    "This host": (up.up, doctor.doctor, completion),
    "Query the fleet": (
        status.status,
        scheduling.candidates,
        explain.explain,
        planning.coverage,
        planning.plan,
        planning.baseline,
        events.events,
    ),
    "Schedule manually": (scheduling.reserve, scheduling.release, scheduling.report_restore),
}

app = program.new_app("rewarm", _SUMMARY, is_daemon=False)
_manage = Group("Manage", sort_key=1.5)
for index, (noun, (module, summary)) in enumerate(_NOUNS.items()):
    app.command(f"rewarm.cli.{module}:app", name=noun, help=summary, group=_manage, sort_key=index)
for order, (title, commands) in enumerate(_COMMANDS.items()):
    group = Group(title, sort_key=order)
    for index, command in enumerate(commands):
        app.command(command, group=group, sort_key=index)
app["candidates"].usage = "rewarm candidates [OPTIONS] [SNAPSHOT_ID...]"
app["explain"].usage = "rewarm explain [OPTIONS] [SNAPSHOT_ID] WORKER_ID"
app["baseline"].usage = "rewarm baseline [OPTIONS] [POOL]"
app["up"].help_epilogue = settings.DAEMON_HELP
app["--help"].group = app["--version"].group = Group("About", sort_key=len(_COMMANDS))


def main() -> None:
    # Collect garbage rarely: a long table has many objects, and a full collection scans them all.
    gc.set_threshold(20_000, 20, 100)
    # Switch threads often, so that building a page's rows does not delay the request for the next.
    sys.setswitchinterval(0.0002)
    program.run(app, lambda error: refusals.describe(error, app))
