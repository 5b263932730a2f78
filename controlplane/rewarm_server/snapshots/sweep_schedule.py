"""Chooses the shards that the leader polls next for expired leases.

Shards have no log, so each must be polled. That is most of an idle namespace's cost, so polling is
frequent only while leases are being set or are expiring.
"""

import itertools

VISIT_INTERVAL = 0.5
# With 256 shards, each is polled every 4 s when busy, and every 16 s otherwise.
_BUSY_SHARDS, _QUIET_SHARDS = 32, 8
_BUSY_VISITS = 120


class SweepSchedule:
    def __init__(self, shards: int) -> None:
        self._shard_numbers = itertools.cycle(range(shards))
        self._busy_visits = 0

    def speed_up(self) -> None:
        """Poll at the busy rate for the next minute."""
        self._busy_visits = _BUSY_VISITS

    def next_visit(self) -> list[int]:
        shards = _BUSY_SHARDS if self._busy_visits else _QUIET_SHARDS
        self._busy_visits = max(0, self._busy_visits - 1)
        return list(itertools.islice(self._shard_numbers, shards))
