"""When to read the settings again: on SIGHUP, or once the config file says something new."""

import asyncio
import contextlib
import signal
from collections.abc import Callable
from pathlib import Path

import structlog
from cyclopts import CycloptsError

from rewarm._system.files import expanded
from rewarm.errors import SetupError
from rewarm_agent.settings import Settings

log = structlog.get_logger()

_LOOK_INTERVAL = 0.5
_FIXED = ("machine_id", "pool", "data_dir")


class Reloader:
    def __init__(self, settings: Settings, read: Callable[[], Settings]) -> None:
        self.settings = settings
        self._read = read
        self._loaded = _contents(settings.config)
        self._hangup = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._hangup.set)

    async def reloaded(self) -> None:
        """Returns once `settings` has been read anew. Bad ones are reported, and not taken."""
        while True:
            await self._trigger()
            try:
                fresh = self._read()
                if moved := [
                    key for key in _FIXED if getattr(fresh, key) != getattr(self.settings, key)
                ]:
                    raise SetupError(f"a change of {moved[0]} needs a restart")
            except (SetupError, CycloptsError) as error:
                log.error("not reloaded; the old settings stay", error=str(error))
                continue
            self.settings = fresh
            log.info("reloaded")
            return

    async def _trigger(self) -> None:
        seen = self._loaded
        while not self._hangup.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_INTERVAL):
                    await self._hangup.wait()
            # The same twice, so that a file is not read while an editor is halfway through it.
            last, seen = seen, _contents(self.settings.config)
            if seen == last != self._loaded:
                break
        self._hangup.clear()
        self._loaded = _contents(self.settings.config)


def _contents(path: Path | None) -> bytes | None:
    try:
        return expanded(path).read_bytes() if path else None
    except OSError:
        return None
