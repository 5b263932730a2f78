"""rewarm NOUN VERB"""

import gc
import sys
from typing import Literal

from cyclopts import Group

from rewarm._app import program, settings
from rewarm.cli import doctor, events, explain, planning, refusals, scheduling, status, up

_SUMMARY = """Find which workers can warm-restore a snapshot, and why others cannot.

$ rewarm up --demo
$ rewarm status
$ rewarm candidates sim-notebook --explain
"""
# A noun's module is imported only when the command line names it.
_NOUNS = {
    "sandbox": ("sandboxes", "Run sandboxes, work in them, and checkpoint, suspend or move them."),
    "template": ("templates", "Keep a set-up sandbox ready to start warm on every worker."),
    "snapshot": ("snapshots", "Record, list and delete snapshots."),
    "worker": ("workers", "List, inspect, drain, evacuate and delete workers."),
    "runtime": ("runtimes", "List, inspect, block and unblock runtimes."),
    "pool": ("pools", "Configure pools, and delete their stale workers."),
    "machine": ("machines", "List and delete the machines that agents report."),
    "thunder": ("thunder", "Show virtual GPUs and their usage, and check the settings."),
    "token": ("tokens", "Issue, list and revoke access tokens."),
    "store": ("store", "Back up the store, or move it."),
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
app["up"].help_epilogue = settings.DAEMON_HELP
app["--help"].group = app["--version"].group = Group("About", sort_key=len(_COMMANDS))


def main() -> None:
    # Collect rarely: a long table is many objects, which every full collection scans.
    gc.set_threshold(20_000, 20, 100)
    # A list's next request must not wait 5 ms for the thread that builds its rows.
    sys.setswitchinterval(0.0002)
    program.run(app, lambda error: refusals.describe(error, app))
