"""A channel that can be replaced without cutting off the calls that are on it."""

import asyncio
import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

_closing: set[asyncio.Task[None]] = set()


class RenewableChannel:
    """A blocking or async channel. A replaced one is closed when its last call ends."""

    def __init__(self, open_channel: Callable[[], Any]) -> None:
        self._open = open_channel
        self._current = open_channel()
        self._calls = {self._current: 0}
        # The lock is reentrant, since the garbage collector can end an abandoned stream anywhere.
        self._lock = threading.RLock()

    @property
    def channels(self) -> list[Any]:
        """The channels that are still open."""
        return list(self._calls)

    @contextlib.contextmanager
    def using(self) -> Iterator[Any]:
        with self._lock:
            self._calls[channel := self._current] += 1
        try:
            yield channel
        finally:
            with self._lock:
                self._calls[channel] -= 1
                self._close_if_unused(channel)

    def renew(self) -> None:
        """Open a new channel for later calls."""
        with self._lock:
            self._calls[channel := self._open()] = 0
            self._replace(channel)

    def retire(self) -> None:
        """Close the channel once its calls have ended. It takes no new ones."""
        with self._lock:
            self._replace(None)

    def _replace(self, channel: Any) -> None:
        earlier, self._current = self._current, channel
        self._close_if_unused(earlier)

    def _close_if_unused(self, channel: Any) -> None:
        if channel is not self._current and self._calls.get(channel) == 0:
            del self._calls[channel]
            if inspect.iscoroutine(closing := channel.close()):
                _closing.add(task := asyncio.create_task(closing))
                task.add_done_callback(_closing.discard)
