"""rewarm NOUN VERB"""

from typing import Literal

from cyclopts import Group

from rewarm._app import program, settings
from rewarm.cli import doctor, events, explain, planning, scheduling, status, up

_SUMMARY = """Which workers can warm-restore a snapshot, and why others cannot.

$ rewarm up --demo
$ rewarm status
$ rewarm candidates sim-notebook --explain
"""
# Each is loaded only when it is named.
_NOUNS = {
    "sandbox": ("sandboxes", "Run, checkpoint and restore sandboxes."),
    "snapshot": ("snapshots", "Keep the catalogue of snapshots."),
    "worker": ("workers", "List, inspect, drain and delete workers."),
    "runtime": ("runtimes", "List, inspect, block and unblock runtimes."),
    "pool": ("pools", "Set up pools, and clear them of ghosts."),
    "machine": ("machines", "List and delete the machines that agents report."),
    "thunder": ("thunder", "See virtual GPUs, and check the settings for them."),
    "token": ("tokens", "Issue, list and revoke access tokens."),
    "store": ("store", "Back up the store, or move it."),
    "simulate": ("simulate", "Run stand-ins against the real API."),
}


def completion(shell: Literal["bash", "zsh", "fish", "powershell"], /) -> None:
    """Print a shell's script for completing commands and flags.

    $ rewarm completion bash > ~/.local/share/bash-completion/completions/rewarm
    $ rewarm completion zsh > "${fpath[1]}/_rewarm"
    $ rewarm completion fish > ~/.config/fish/completions/rewarm.fish
    """
    print(app.generate_completion(shell=shell))


_COMMANDS = {
    "This host": (up.up, doctor.doctor, completion),
    "Ask the fleet": (
        status.status,
        scheduling.candidates,
        explain.explain,
        planning.coverage,
        planning.plan,
        planning.baseline,
        events.events,
    ),
    "Schedule by hand": (scheduling.reserve, scheduling.release, scheduling.report_restore),
}

app = program.new_app("rewarm", _SUMMARY, is_daemon=False)
_manage = Group("Manage", sort_key=1.5)
for place, (noun, (module, summary)) in enumerate(_NOUNS.items()):
    app.command(f"rewarm.cli.{module}:app", name=noun, help=summary, group=_manage, sort_key=place)
for order, (title, commands) in enumerate(_COMMANDS.items()):
    group = Group(title, sort_key=order)
    for place, command in enumerate(commands):
        app.command(command, group=group, sort_key=place)
app["up"].help_epilogue = settings.DAEMON_HELP
app["--help"].group = app["--version"].group = Group("About", sort_key=len(_COMMANDS))


def main() -> None:
    program.run(app)
