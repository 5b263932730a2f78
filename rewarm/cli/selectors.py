"""The flags that select workers, in both queries and launches."""

# This file has no `from __future__ import annotations`: cyclopts would then look up the fields'
# types in the module of each subclass, which does not import them.
from dataclasses import dataclass

from rewarm._app.flags import Pairs, Words
from rewarm._values import units
from rewarm.cli.lazy import pb


@dataclass(frozen=True, kw_only=True)
class SelectorFlags:
    pool: str = ""
    """Use only this pool's workers."""
    label: Pairs = ()
    """Use only workers with this label. Repeatable."""
    exclude: Words = ()
    """Do not use this worker. Repeatable."""

    def apply_selectors(
        self,
        request: "pb.FindRestoreCandidatesRequest | pb.ReserveRequest | pb.CreateSandboxRequest",
    ) -> None:
        request.pool = self.pool
        request.labels.update(units.parse_pairs("--label", self.label))
        request.exclude_worker_ids.extend(self.exclude)
