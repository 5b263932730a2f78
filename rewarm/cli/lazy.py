"""Slow imports that --help does not need. Each module loads when it is first used."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["clients", "compat", "errors", "files", "json_format", "pb", "times"]

if TYPE_CHECKING:
    from google.protobuf import json_format

    from rewarm import compat, errors
    from rewarm import v1 as pb
    from rewarm._system import files
    from rewarm._values import times
    from rewarm.client import clients
else:

    class _Module:
        def __init__(self, name):
            self._name = name

        def __getattr__(self, attribute):
            return getattr(importlib.import_module(self._name), attribute)

    clients = _Module("rewarm.client.clients")
    compat = _Module("rewarm.compat")
    errors = _Module("rewarm.errors")
    files = _Module("rewarm._system.files")
    json_format = _Module("google.protobuf.json_format")
    pb = _Module("rewarm.v1")
    times = _Module("rewarm._values.times")
