"""Structured logs on standard error: readable on a terminal, JSON otherwise."""

import contextlib
import logging
import os
import sys
from typing import Any

import structlog

from rewarm._app.flags import LogLevel
from rewarm._rpc import request_ids


class _Stderr:
    """A logger that drops lines it cannot write, so that a full disk does not fail calls."""

    def msg(self, line: str) -> None:
        with contextlib.suppress(OSError):
            sys.stderr.write(line + "\n")
            sys.stderr.flush()

    debug = info = warning = error = critical = msg


def configure(level: LogLevel) -> None:
    renderer: structlog.typing.Processor = structlog.processors.JSONRenderer()
    if sys.stderr.isatty():
        # rich's tracebacks would print local variables, which can hold secrets.
        renderer = structlog.dev.ConsoleRenderer(
            colors=not os.environ.get("NO_COLOR"),
            repr_native_str=True,
            exception_formatter=structlog.dev.plain_traceback,
        )
    structlog.configure(
        processors=[
            _add_request_id,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _Stderr(),
    )


def _add_request_id(
    _logger: object, _level: str, line: structlog.typing.EventDict
) -> structlog.typing.EventDict:
    if request_id := request_ids.current():
        line.setdefault("request_id", request_id)
    return line


def library_logger() -> Any:
    """Return structlog's logger if it is configured, or else the stdlib logger "rewarm"."""
    if structlog.is_configured():
        return structlog.get_logger()
    processors = [structlog.processors.KeyValueRenderer(key_order=["event"])]
    return structlog.wrap_logger(logging.getLogger("rewarm"), processors)
