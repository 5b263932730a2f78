"""Rewarm's Python client. `rewarm.v1` has the messages, `rewarm.compat` the matching rules."""

import importlib
from typing import TYPE_CHECKING

from rewarm._version import __version__ as __version__

__all__ = ["AsyncClient", "BackgroundRegistration", "Client", "Registration", "RewarmError", "Tls"]

if TYPE_CHECKING:
    from rewarm.client.background import BackgroundRegistration
    from rewarm.client.channel import Tls
    from rewarm.client.clients import AsyncClient, Client
    from rewarm.client.registration import Registration
    from rewarm.errors import RewarmError
else:
    # These load on first use, so that a program's --help does not have to import gRPC.
    _MODULES = {
        "AsyncClient": "client.clients",
        "BackgroundRegistration": "client.background",
        "Client": "client.clients",
        "Registration": "client.registration",
        "RewarmError": "errors",
        "Tls": "client.channel",
    }

    def __getattr__(name):
        if name in _MODULES:
            return getattr(importlib.import_module(f"rewarm.{_MODULES[name]}"), name)
        if name in ("compat", "errors", "v1"):
            return importlib.import_module(f"rewarm.{name}")
        raise AttributeError(f"module 'rewarm' has no attribute {name!r}")

    def __dir__():
        return [*globals(), *__all__]
