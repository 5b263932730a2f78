"""The parts of a replica that the gateway's handlers work with."""

from rewarm._values.urls import Origin
from rewarm_server.gateway.limits import Limits
from rewarm_server.gateway.upstreams import Upstreams
from rewarm_server.namespaces.registry import Namespaces
from rewarm_server.rpc.auth import Authenticator


class Gateway:
    def __init__(
        self, origin: Origin, authenticator: Authenticator, namespaces: Namespaces, limits: Limits
    ) -> None:
        self.origin = origin
        self.authenticator = authenticator
        self.namespaces = namespaces
        self.signer = namespaces.signer
        self.limits = limits
        self.upstreams = Upstreams(namespaces, limits)
