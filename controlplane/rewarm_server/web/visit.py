"""What a page is built from: who asks, for what, and the fleet."""

from copy import copy
from typing import NamedTuple, TypeVar

from google.protobuf.message import Message

from rewarm_server.access.caller import Caller
from rewarm_server.fleet.state import Fleet
from rewarm_server.operations.context import Namespace
from rewarm_server.rpc.redaction import redact_for
from rewarm_server.web.coverage_cache import CoverageCache
from rewarm_server.web.params import Params

M = TypeVar("M", bound=Message)

Context = dict[str, object]
"""The variables of a page's HTML template."""


class Visit(NamedTuple):
    caller: Caller
    namespace: Namespace
    fleet: Fleet
    params: Params
    coverage_cache: CoverageCache

    def redacted(self, message: M) -> M:
        """Return a copy of a message, as the API would send it to this caller."""
        redact_for(self.caller, shown := copy(message))
        return shown

    def runtime_name(self, runtime_id: str) -> str:
        """Return a worker's name for the runtime, or "" if no worker has it."""
        for worker in self.fleet.workers.in_slots(self.fleet.runtimes.by_runtime.of(runtime_id)):
            return next(named.name for named in worker.runtimes if named.runtime.id == runtime_id)
        return ""
