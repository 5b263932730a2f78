"""Signal handlers that last for one block."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

_FATAL = signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT


@contextlib.contextmanager
def handling(number: int, handler: Callable[[int, Any], object]) -> Iterator[None]:
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


@contextlib.contextmanager
def exiting_cleanly() -> Iterator[None]:
    """Turn a fatal signal into SystemExit, so that the block cleans up as it does after Ctrl-C."""
    is_exiting = False

    def exit_once(number: int, _: object) -> None:
        nonlocal is_exiting
        # A closed terminal sends SIGHUP twice, and the second must not interrupt the cleanup.
        if not is_exiting:
            is_exiting = True
            sys.exit(128 + number)

    with contextlib.ExitStack() as stack:
        for number in _FATAL:
            # An ignored signal stays ignored, as under nohup.
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.enter_context(handling(number, exit_once))
        yield
