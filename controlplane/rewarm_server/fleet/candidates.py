"""Each worker's entry in an answer, encoded ahead of time.

Building ten Candidate messages would cost more than finding them. Encoded messages merge when
joined, and a runtime id has a fixed length and comes last. So an answer is, for each worker, its
encoded entry up to the runtime id, and then the id.
"""

from collections.abc import Iterable

from rewarm import v1 as pb
from rewarm_server.fleet.bitmaps import Column
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.runtime_index import CompatibleWorkers, RuntimeIndex


class Candidates:
    def __init__(self, runtimes: RuntimeIndex) -> None:
        self._lineups = runtimes.lineups
        self._heads = Column(b"")

    def set(self, slot: int, worker: Worker | None) -> None:
        if worker is None:
            self._heads.replace(slot, b"")
            return
        answer, any_id = pb.FindRestoreCandidatesResponse(), worker.default_runtime.id
        answer.candidates.add(worker_id=worker.id, address=worker.address, runtime_id=any_id)
        self._heads.replace(slot, answer.SerializeToString().removesuffix(any_id.encode()))

    def encode(self, slots: Iterable[int], reach: CompatibleWorkers) -> bytes:
        """The `candidates` of a FindRestoreCandidatesResponse, or of a QueryResult."""
        heads, lineups, matched = self._heads, self._lineups, reach.matched
        return b"".join([heads[slot] + matched[lineups[slot]] for slot in slots])
