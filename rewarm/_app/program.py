"""What every program shares: settings from three sources, plain errors, and exit statuses.

Whatever --help loads must be quick to import, which gRPC, protobuf and asyncio are not.
"""

import atexit
import enum
import gc
import io
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import cyclopts
from cyclopts import App, ArgumentCollection, CycloptsError, Parameter

import rewarm
from rewarm._app import help_pages
from rewarm._setup_errors import SetupError, UsageError
from rewarm._values.text import printable, quote, without_credentials


class Exit(enum.IntEnum):
    FAILED = 1
    USAGE = 2
    ANSWER_IS_NO = 3
    NOT_FOUND = 4
    NOT_ALLOWED = 5
    UNAVAILABLE = 6
    INTERRUPTED = 128 + signal.SIGINT
    PIPE_CLOSED = 128 + signal.SIGPIPE


_EXITS = {
    "INVALID_ARGUMENT": Exit.USAGE,
    "NOT_FOUND": Exit.NOT_FOUND,
    "UNAUTHENTICATED": Exit.NOT_ALLOWED,
    "PERMISSION_DENIED": Exit.NOT_ALLOWED,
    "UNAVAILABLE": Exit.UNAVAILABLE,
    "DEADLINE_EXCEEDED": Exit.UNAVAILABLE,
}


def new_app(name: str, summary: str | None = None, *, usage: str | None = None) -> App:
    """Flags beat REWARM_* variables, which beat the --config file, which beats the defaults.

    Giving `usage` spares --help a whole pass over the flags, which shows when there are dozens.
    """

    def environment(_: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
        cyclopts.config.Env("REWARM_", command=False)(app, commands, _inheriting(arguments))

    def config_file(_: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
        if named := [each for each in arguments if each.name == "--config" and each.tokens]:
            from rewarm._app import config_files

            path = Path(named[0].tokens[-1].value)
            values = config_files.read(path, app, _inheriting(arguments))
            source = cyclopts.config.Dict(values, use_commands_as_keys=False, source=str(path))
            source(App(), commands, arguments)

    app = App(
        name=name,
        help=summary,
        usage=usage and f"{name} {usage}",
        version=rewarm.__version__,
        config=[environment, config_file, _fold_choices],
        default_parameter=Parameter(negative=(), show_default=_shown_default),
        help_format="plaintext",
        help_formatter=help_pages.Layout(),
        help_epilogue="A flag is also a variable (--some-flag is REWARM_SOME_FLAG) and a key in "
        "the --config file, unless it says what a change hits or stores.",
    )
    return app


def walk(app: App, *path: str) -> Iterator[tuple[tuple[str, ...], App]]:
    """The app and each noun and verb under it, with its words after `path`. Loads them all."""
    yield path, app
    for name in app:
        if not name.startswith("-"):
            yield from walk(app[name], *path, name)


def _fold_choices(_: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """REWARM_LOG_LEVEL=INFO means info."""
    for each in arguments:
        if each.tokens and each.get_choices():
            each.tokens = [token.evolve(value=token.value.strip().lower()) for token in each.tokens]


def _shown_default(value: object) -> str | None:
    return str(value) if isinstance(value, str | int | float | Path) and value else None


def _inheriting(arguments: ArgumentCollection) -> ArgumentCollection:
    """Flags only. With REWARM_WORKER_ID set, a bare `worker delete` must not mean that worker."""
    kept = arguments.copy()
    kept[:] = [
        each
        for each in arguments
        if each.parameter.show_env_var is not False and not each.field_info.is_positional_only
    ]
    return kept


def run(app: App) -> NoReturn:
    """Run a program. A user's mistake gets one line, and never a traceback."""

    def fail(error: object, status: Exit) -> NoReturn:
        print(f"{app.name[0]}: {printable(without_credentials(str(error)))}", file=sys.stderr)
        sys.exit(status)

    _settle_in()
    # What is loaded by now stays, so Python need not search it for cycles; nor anything at exit.
    gc.freeze()
    atexit.register(gc.freeze)
    try:
        app(exit_on_error=False, print_error=False, result_action="return_none")
        sys.stdout.flush()
    except (CycloptsError, UsageError) as error:
        fail(_reworded(error), Exit.USAGE)
    except SetupError as error:
        fail(error, Exit.FAILED)
    except UnicodeEncodeError as error:
        fail(f"{quote(error.object)} is not valid {error.encoding.upper()}", Exit.USAGE)
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED)
    except OSError as error:
        # Python would flush what is left, and complain again, at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            # The reader, such as `head`, has had enough.
            sys.exit(Exit.PIPE_CLOSED)
        fail(error, Exit.FAILED)
    except Exception as error:
        if not isinstance(error, rewarm.RewarmError):
            raise
        fail(f"{error}{_advice(error)}", _EXITS.get(error.code.name, Exit.FAILED))
    sys.exit(0)


def hide_password(flag: str, url: str | None) -> None:
    """Start again with the URL in the environment, if `ps` would show its password."""
    if url and without_credentials(url) != url:
        words = [each for each in sys.orig_argv if each not in (flag, url, f"{flag}={url}")]
        if words != sys.orig_argv:
            name = "REWARM_" + flag.lstrip("-").replace("-", "_").upper()
            os.execve(sys.executable, words, os.environ | {name: url})


def _settle_in() -> None:
    # Compose files and systemd's EnvironmentFile leave variables empty to mean that they are unset.
    for name, value in list(os.environ.items()):
        if name.startswith("REWARM_") and not value.strip():
            del os.environ[name]
    # gRPC's core would add lines of its own to the errors that we report.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _reworded(error: Exception) -> str:
    if isinstance(error, cyclopts.UnknownCommandError):
        word = (error.unused_tokens or [""])[0].partition("=")[0]
        if word.startswith("-"):
            return f"{quote(word)} is no command; flags go after the command"
    if isinstance(error, cyclopts.UnknownOptionError) and error.command_chain:
        is_wrapping = tuple(error.command_chain) in {("sandbox", "run"), ("sandbox", "exec")}
        return str(error) + " The sandbox's own command goes after --." * is_wrapping
    return str(error)


def _advice(error: "rewarm.RewarmError") -> str:
    if error.reason == "INTERNAL":
        return f" (request id {error.request_id})"
    # This is gRPC's own error: the call has reached no server.
    return "; `rewarm doctor` may say why" if error.reason == "UNAVAILABLE" else ""
