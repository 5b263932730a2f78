"""What every program shares: settings from three sources, plain errors, and clean stops."""

import asyncio
import difflib
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

import cyclopts
import uvloop
from cyclopts import App, ArgumentCollection, CycloptsError, Parameter

from rewarm.errors import RewarmError, SetupError
from rewarm.files import read_toml
from rewarm.text import printable, quote, without_credentials

EXIT_FAILED, EXIT_USAGE, EXIT_INTERRUPTED = 1, 2, 130
# For a flag that says what a change hits. REWARM_POOL on a worker's host must not drain that pool.
EXPLICIT = Parameter(show_env_var=False)


def new_app(name: str, summary: str) -> App:
    """Flags beat REWARM_* variables, which beat the --config file, which beats the defaults."""

    def environment(_: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
        cyclopts.config.Env("REWARM_", command=False)(app, commands, _inheriting(arguments))

    def config_file(_: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
        named = [each for each in arguments if each.name == "--config" and each.tokens]
        if named:
            path = Path(named[0].tokens[-1].value)
            values = _config_values(path, app, {each.name for each in _inheriting(arguments)})
            source = cyclopts.config.Dict(values, use_commands_as_keys=False, source=str(path))
            source(App(), commands, arguments)

    app = App(
        name=name,
        help=summary,
        version=lambda: version("rewarm"),
        config=[environment, config_file],
        default_parameter=Parameter(negative=()),
        help_epilogue="Each flag is also a variable (--some-flag is REWARM_SOME_FLAG), "
        "and a key in the --config file.",
    )
    return app


def _inheriting(arguments: ArgumentCollection) -> ArgumentCollection:
    kept = arguments.copy()
    kept[:] = [each for each in arguments if each.parameter.show_env_var is not False]
    return kept


def _config_values(path: Path, app: App, flags: set[str]) -> dict[str, object]:
    """The file's values for these flags. It may also hold those of the program's other commands."""
    values = {}
    for key, value in read_toml(path, "the config file").items():
        name = key.strip().lower().replace("_", "-")
        if f"--{name}" in flags:
            values[name] = value
        elif f"--{name}" not in (known := set(_all_flags(app))):
            close = difflib.get_close_matches(f"--{name}", known, n=1)
            hint = f"; did you mean {close[0][2:].replace('-', '_')}?" if close else ""
            raise SetupError(f"the config file {path} has an unknown key {quote(key)}{hint}")
    return values


def _all_flags(app: App) -> Iterator[str]:
    if app.default_command:
        yield from (argument.name for argument in app.assemble_argument_collection())
    for name in app:
        if not name.startswith("-"):
            yield from _all_flags(app[name])


def run(app: App) -> NoReturn:
    """Run a program. A user's mistake gets one line, and never a traceback."""

    def fail(error: Exception, status: int) -> NoReturn:
        print(f"{app.name[0]}: {printable(without_credentials(str(error)))}", file=sys.stderr)
        sys.exit(status)

    # gRPC's core would add lines of its own to the errors that we report.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        app(exit_on_error=False, print_error=False, result_action="return_none")
        sys.stdout.flush()
    except CycloptsError as error:
        fail(error, EXIT_USAGE)
    except (SetupError, RewarmError) as error:
        fail(error, EXIT_FAILED)
    except UnicodeEncodeError as error:
        fail(SetupError(f"{quote(error.object)} is not valid {error.encoding.upper()}"), EXIT_USAGE)
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would flush, and complain, at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    sys.exit(0)


def run_until_stopped(main: Callable[[asyncio.Event], Awaitable[None]]) -> None:
    """Run a daemon's main coroutine, with an event that SIGTERM and SIGINT set."""

    async def with_signals() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await main(stop)

    uvloop.run(with_signals())


async def until_set(stop: asyncio.Event, *jobs: Awaitable[object]) -> None:
    await first_of(stop.wait(), *jobs)


async def first_of(*jobs: Awaitable[object]) -> None:
    """Run the jobs until one ends, cancel the others, and raise that one's error if it had one."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
