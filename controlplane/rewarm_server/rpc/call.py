"""The context that a handler receives with its request."""

from collections.abc import Callable
from typing import NamedTuple

from rewarm_server.access.caller import Caller
from rewarm_server.fleet.state import Fleet
from rewarm_server.namespaces.registry import Namespaces
from rewarm_server.operations.context import Namespace
from rewarm_server.store.mirror import Mirror


class Call(NamedTuple):
    caller: Caller
    namespace: Namespace
    namespaces: Namespaces
    time_remaining: Callable[[], float | None]
    may_resume: bool = True
    """Whether a call on a suspended sandbox resumes it, or else fails."""

    @property
    def mirror(self) -> Mirror[Fleet]:
        return self.namespace.mirror
