"""The rewarm-agent command."""

from functools import partial

from rewarm._app import program
from rewarm_agent.settings import Settings

app = program.new_app("rewarm-agent", usage="[OPTIONS]")


@app.default
def run(*, settings: Settings | None = None) -> None:
    """Prepare a machine, check its health, and enroll its GPUs.

    $ rewarm-agent --pool gpu --token-file agent.token
    $ rewarm-agent --health-check /etc/rewarm/check-disks --health-interval 90s
    """
    # These imports are slow, and --help does not need them.
    from rewarm._system import tasks
    from rewarm_agent.daemon import serve

    tasks.run_until_stopped(partial(serve, settings or Settings(), _reload_settings))


def _reload_settings() -> Settings:
    _, arguments, _ = app.parse_args(exit_on_error=False, print_error=False)
    return arguments.arguments.get("settings") or Settings()


def main() -> None:
    program.run(app)
