"""The identity behind a call, and the workers and machines that it may act for."""

from dataclasses import dataclass

from rewarm import v1 as pb
from rewarm._values.text import format_enum
from rewarm._values.times import seconds
from rewarm.errors import PermissionDenied
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet


@dataclass(frozen=True, slots=True)
class Caller:
    token_id: str
    role: pb.Role.ValueType
    namespace: str = ""
    """Empty for the root admin and for a viewer of all namespaces. They choose one per call."""
    pool: str = ""
    subject_id: str = ""
    expire_time: float = 0

    @classmethod
    def from_token(cls, token: pb.Token) -> "Caller":
        scope = token.namespace, token.pool, token.subject_id
        return cls(token.token_id, token.role, *scope, seconds(token.expire_time))

    @property
    def role_name(self) -> str:
        return format_enum(pb.Role, self.role)

    def has_expired(self, now: float) -> bool:
        return 0 < self.expire_time <= now

    def check_worker(self, worker_id: str, pool: str | None) -> None:
        """Raise unless the caller may act for the worker. `pool=None` skips the pool's check."""
        self._check(pb.ROLE_WORKER, "worker", worker_id, pool)

    def find_worker(self, fleet: Fleet, worker_id: str) -> Worker:
        """Return a registered worker. Raise unless the caller may act for it."""
        # Check the id first, so that a confined token cannot learn which workers exist.
        self.check_worker(worker_id, None)
        worker = fleet.worker(worker_id)
        self.check_worker(worker_id, worker.pool)
        return worker

    def check_machine(self, machine_id: str, pool: str | None) -> None:
        self._check(pb.ROLE_AGENT, "machine", machine_id, pool)

    def _check(self, role: int, noun: str, subject_id: str, pool: str | None) -> None:
        if self.pool and self.role != role:
            message = f"a token of the role {self.role_name} may not act for a {noun}"
            raise PermissionDenied("ROLE_NOT_ALLOWED", message)
        if self.subject_id and subject_id != self.subject_id:
            message = f'this token is confined to {noun} "{self.subject_id}", not "{subject_id}"'
            raise PermissionDenied(f"NOT_YOUR_{noun.upper()}", message)
        if self.pool and pool not in (None, self.pool):
            message = f'this token is confined to pool "{self.pool}"; "{subject_id}" is outside it'
            raise PermissionDenied("NOT_YOUR_POOL", message)


ROOT = Caller("root", pb.ROLE_ADMIN)
ANONYMOUS = Caller("anonymous", pb.ROLE_ADMIN)
"""The caller of every request under --no-auth."""
