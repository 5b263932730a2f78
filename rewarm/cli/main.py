"""rewarm NOUN VERB"""

from rewarm import program
from rewarm.cli import (
    machines,
    planning,
    pools,
    runtimes,
    sandboxes,
    scheduling,
    simulate,
    snapshots,
    store,
    thunder,
    tokens,
    up,
    workers,
)

app = program.new_app("rewarm", "Which workers can warm-restore a snapshot, and why others cannot.")
for noun in (
    sandboxes,
    workers,
    machines,
    snapshots,
    runtimes,
    pools,
    tokens,
    thunder,
    store,
    simulate,
):
    app.command(noun.app)
for command in (
    up.up,
    scheduling.candidates,
    scheduling.reserve,
    scheduling.release,
    scheduling.report_restore,
    planning.coverage,
    planning.plan,
    planning.baseline,
    planning.events,
):
    app.command(command)


def main() -> None:
    program.run(app)
