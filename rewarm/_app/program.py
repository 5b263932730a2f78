"""The entry point that every program shares: help pages, one-line errors and exit statuses.

Whatever --help loads must be quick to import, which gRPC, protobuf and asyncio are not.
"""

import atexit
import enum
import gc
import io
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import cyclopts
from cyclopts import App, CycloptsError, Parameter

from rewarm._app import settings
from rewarm._app.variables import variable_name
from rewarm._setup_errors import SetupError, UsageError
from rewarm._values.text import printable, quote, redact_secrets
from rewarm._version import __version__


class Exit(enum.IntEnum):
    FAILED = 1
    USAGE = 2
    ANSWER_IS_NO = 3
    NOT_FOUND = 4
    NOT_ALLOWED = 5
    UNAVAILABLE = 6
    INTERRUPTED = 128 + signal.SIGINT
    PIPE_CLOSED = 128 + signal.SIGPIPE


_EXIT_STATUSES = {
    "INVALID_ARGUMENT": Exit.USAGE,
    "NOT_FOUND": Exit.NOT_FOUND,
    "UNAUTHENTICATED": Exit.NOT_ALLOWED,
    "PERMISSION_DENIED": Exit.NOT_ALLOWED,
    "UNAVAILABLE": Exit.UNAVAILABLE,
    "DEADLINE_EXCEEDED": Exit.UNAVAILABLE,
}


class _App(App):
    def help_print(self, *args: Any, **kwargs: Any) -> None:
        """Print help. Only a terminal gets it wrapped, so that grep finds a whole flag."""
        import textwrap

        from rich.console import Console

        # Choosing the formatter imports it, which would cost every other command 10 ms.
        self.help_formatter = "plain"
        page = io.StringIO()
        kwargs["console"] = Console(file=page, width=10_000, emoji=False, highlight=False)
        super().help_print(*args, **kwargs)
        width = Console().width if sys.stdout.isatty() else 10_000
        for line in page.getvalue().splitlines():
            # An example stays on one line, so that it can be pasted.
            if len(line) > width and not line.startswith("$ "):
                indent = " " * 6 * line.startswith(" ")
                line = textwrap.fill(line, width, subsequent_indent=indent, break_on_hyphens=False)
            print(line)


def new_app(
    name: str, summary: str | None = None, *, usage: str | None = None, is_daemon: bool = True
) -> App:
    """Create a program's root command.

    Every flag of a daemon is a setting. In the CLI, only those marked with `SETTING` are.
    Passing `usage` saves --help a pass over the flags, which is slow when there are dozens.
    """
    defaults = Parameter(negative=(), show_default=_format_default, show_env_var=is_daemon)
    app = _App(
        name=name,
        help=summary,
        usage=usage and f"{name} {usage}",
        version=__version__,
        default_parameter=defaults,
        help_format="plaintext",
        help_epilogue=settings.DAEMON_HELP if is_daemon else settings.CLI_HELP,
    )
    app.config = [lambda _, *args: settings.load(app, *args), settings.normalize]
    return app


def _format_default(value: object) -> str | None:
    return str(value) if isinstance(value, str | int | float | Path) and value else None


def run(app: App, describe_refusal: Callable[[Any], str] = str) -> NoReturn:
    """Run a program and exit. A user's mistake is reported in one line, without a traceback."""

    def fail(error: object, status: Exit) -> NoReturn:
        print(f"{app.name[0]}: {printable(redact_secrets(str(error)))}", file=sys.stderr)
        sys.exit(status)

    _prepare_process()
    # Freezing spares the garbage collector from scanning the loaded modules, now and at exit.
    gc.freeze()
    atexit.register(gc.freeze)
    try:
        app(exit_on_error=False, print_error=False, result_action="return_none")
        sys.stdout.flush()
    except (CycloptsError, UsageError) as error:
        fail(_describe_usage_error(error), Exit.USAGE)
    except SetupError as error:
        fail(error, Exit.FAILED)
    except UnicodeEncodeError as error:
        fail(f"{quote(error.object)} is not valid {error.encoding.upper()}", Exit.USAGE)
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED)
    except OSError as error:
        # Otherwise Python would flush the rest at exit, and report the error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            # The reader, such as `head`, has closed the pipe.
            sys.exit(Exit.PIPE_CLOSED)
        fail(_describe_os_error(error), Exit.FAILED)
    except Exception as error:
        from rewarm.errors import RewarmError

        if not isinstance(error, RewarmError):
            raise
        # The reason UNAVAILABLE is gRPC's own, and means that the call reached no server.
        hints = {
            "INTERNAL": f" (request id {error.request_id})",
            "UNAVAILABLE": "; `rewarm doctor` may say why",
        }
        fail(
            f"{describe_refusal(error)}{hints.get(error.reason, '')}",
            _EXIT_STATUSES.get(error.code.name, Exit.FAILED),
        )
    sys.exit(0)


def hide_password(flag: str, url: str | None) -> None:
    """Re-execute with the URL in the environment, if `ps` would show its password."""
    if url and redact_secrets(url) != url:
        words = [word for word in sys.orig_argv if word not in (flag, url, f"{flag}={url}")]
        if words != sys.orig_argv:
            os.execve(sys.executable, words, os.environ | {variable_name(flag): url})


def _prepare_process() -> None:
    # gRPC's core would print its own lines next to our errors.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _describe_os_error(error: OSError) -> str:
    problem = error.strerror or str(error)
    return problem if error.filename is None else f'"{error.filename}": {problem}'


def _describe_usage_error(error: Exception) -> str:
    if isinstance(error, cyclopts.UnknownCommandError):
        word = (error.unused_tokens or [""])[0].partition("=")[0]
        if word.startswith("-"):
            return f"{quote(word)} is not a command; flags go after the command"
        import difflib

        # cyclopts' own suggestions would leave out the nouns, whose class differs from the root's.
        names = [name for name in error.app or () if not name.startswith("-")]
        close = difflib.get_close_matches(word, names, n=1)
        advice = f'did you mean "{close[0]}"?' if close else f"the commands are {', '.join(names)}"
        return f"{quote(word)} is not a command; {advice}"
    if isinstance(error, cyclopts.UnknownOptionError) and error.command_chain:
        takes_command = tuple(error.command_chain) in {("sandbox", "run"), ("sandbox", "exec")}
        return str(error) + " The sandbox's own command goes after --." * takes_command
    return str(error)
