"""Reloading the settings, on SIGHUP or when the config file's contents change."""

import asyncio
import contextlib
import signal
from collections.abc import Callable
from pathlib import Path

import structlog
from cyclopts import CycloptsError

from rewarm._app import logs
from rewarm._system.files import expand_home
from rewarm.errors import SetupError
from rewarm_agent.settings import Settings

log = structlog.get_logger()

_POLL_INTERVAL = 0.5
_NOT_RELOADABLE = ("machine_id", "pool", "data_dir")


class Reloader:
    def __init__(self, settings: Settings, read: Callable[[], Settings]) -> None:
        self.settings = settings
        self._read = read
        self._loaded = _read_bytes(settings.config)
        self._hangup = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._hangup.set)

    async def wait_for_reload(self) -> None:
        """Return once `settings` has been reloaded. Invalid settings are logged and ignored."""
        while True:
            await self._wait_for_change()
            try:
                fresh = self._read()
                fresh.check()
                for key in _NOT_RELOADABLE:
                    if getattr(fresh, key) != getattr(self.settings, key):
                        raise SetupError(f"a change of {key} needs a restart")
            except (SetupError, CycloptsError) as error:
                log.error("not reloaded; the old settings stay", error=str(error))
                continue
            self.settings = fresh
            logs.configure(fresh.log_level)
            log.info("reloaded")
            return

    async def _wait_for_change(self) -> None:
        seen = self._loaded
        while not self._hangup.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_INTERVAL):
                    await self._hangup.wait()
            # Wait for two equal reads, so that a half-written file is not loaded.
            last, seen = seen, _read_bytes(self.settings.config)
            if seen == last != self._loaded:
                break
        self._hangup.clear()
        self._loaded = _read_bytes(self.settings.config)


def _read_bytes(path: Path | None) -> bytes | None:
    try:
        return expand_home(path).read_bytes() if path else None
    except OSError:
        return None
