"""Which shards the leader looks at next for leases that have run out.

No log tells of them, so it has to ask each shard. That is most of what an idle namespace costs,
and so it asks often only while leases are being set, or are running out.
"""

import itertools

VISIT_INTERVAL = 0.5
# Of 256 shards, each then has its turn once in 4 s, or once in 16 s.
_BUSY_SHARDS, _QUIET_SHARDS = 32, 8
_BUSY_VISITS = 120


class SweepSchedule:
    def __init__(self, shards: int) -> None:
        self._turns = itertools.cycle(range(shards))
        self._busy_visits = 0

    def speed_up(self) -> None:
        """For the next minute."""
        self._busy_visits = _BUSY_VISITS

    def next_visit(self) -> list[int]:
        shards = _BUSY_SHARDS if self._busy_visits else _QUIET_SHARDS
        self._busy_visits = max(0, self._busy_visits - 1)
        return list(itertools.islice(self._turns, shards))
