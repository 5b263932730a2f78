"""The flags that every command takes."""

from __future__ import annotations

import atexit
import math
from dataclasses import dataclass

from cyclopts import App, Parameter

from rewarm.cli.lazy import clients
from rewarm.client.local import LocalConnection

# Coverage of a large catalogue, or reconciling a large pool, outlasts an ordinary timeout.
_TIMEOUT = 60


def noun(name: str) -> App:
    """Create the group of commands for one noun. Its summary is in `main`."""
    return App(name, version_flags=())


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Common(LocalConnection):
    json: bool = False
    """Print JSON, for scripts."""

    def connect(self) -> clients.Client:
        """Create a client, which is closed when the program exits."""
        pinned = self.pinned()
        client = clients.Client(pinned.server, **pinned.options())
        atexit.register(client.close)
        # An interactive user should hear at once that the server is down, so nothing is retried.
        return client.with_options(timeout=_TIMEOUT, stream_timeout=math.inf, retry=False)

    def connect_for_sandbox(self) -> clients.Client:
        """Create a client for calls that wait for a sandbox to start, checkpoint, move or resume.

        It has no deadline, since those can take any time. The server itself ends a wait for
        capacity after a minute.
        """
        return self.connect().with_options(timeout=math.inf)
