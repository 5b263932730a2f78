"""The flags that narrow down the workers, in a query and in a launch alike."""

# No `from __future__ import annotations`: a subclass's module would have to resolve the fields.
from dataclasses import dataclass

from rewarm._app.flags import Pairs
from rewarm._values import units
from rewarm.cli.lazy import pb


@dataclass(frozen=True, kw_only=True)
class Selectors:
    pool: str = ""
    """Only this pool's workers."""
    label: Pairs = ()
    """Only workers with this label. Repeatable."""
    exclude: tuple[str, ...] = ()
    """Never this worker. Repeatable."""

    def select(
        self,
        request: "pb.FindRestoreCandidatesRequest | pb.ReserveRequest | pb.CreateSandboxRequest",
    ) -> None:
        request.pool = self.pool
        request.labels.update(units.parse_pairs("--label", self.label))
        request.exclude_worker_ids.extend(self.exclude)
