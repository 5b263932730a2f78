"""Each worker's Candidate message, encoded ahead of time.

Building ten Candidate messages would cost more than finding them. Encoded messages merge when
concatenated, and a runtime id has a fixed length and comes last. So a response is, for each worker,
its encoded message up to the runtime id, and then the id.
"""

from collections.abc import Iterable

from rewarm import v1 as pb
from rewarm_server.fleet.bitmaps import Column
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.runtime_index import CompatibleWorkers, RuntimeIndex


class Candidates:
    def __init__(self, runtimes: RuntimeIndex) -> None:
        self._id_lists = runtimes.runtime_lists
        self._prefixes = Column(b"")

    def set(self, slot: int, worker: Worker | None) -> None:
        prefix = b""
        if worker:
            response, any_id = pb.FindRestoreCandidatesResponse(), worker.default_runtime.id
            response.candidates.add(worker_id=worker.id, address=worker.address, runtime_id=any_id)
            prefix = response.SerializeToString().removesuffix(any_id.encode())
        self._prefixes.replace(slot, prefix)

    def encode(self, slots: Iterable[int], compatible: CompatibleWorkers) -> bytes:
        """Encode the `candidates` field of a FindRestoreCandidatesResponse or a QueryResult."""
        prefixes, id_lists, choices = self._prefixes, self._id_lists, compatible.choices
        return b"".join([prefixes[slot] + choices[id_lists[slot]] for slot in slots])
