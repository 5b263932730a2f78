"""Indexes workers by CPU feature, so that matching does not slow down with more CPU models."""

from pyroaring import BitMap, FrozenBitMap

from rewarm.compat import Runtime
from rewarm_server.fleet.bitmaps import NO_SLOTS, Groups, Slots, union

Offers = Slots
"""A set of offers. An offer is one runtime of one worker, numbered by list position and slot."""

_SLOT_BITS = 24
_ALL_SLOTS = FrozenBitMap(range(1 << _SLOT_BITS))


def offer(position: int, slot: int) -> int:
    return position << _SLOT_BITS | slot


def workers_of(offers: Offers) -> BitMap:
    positions = range((offers.max() >> _SLOT_BITS) + 1) if offers else ()
    return union(offers.shift(-offer(position, 0)) & _ALL_SLOTS for position in positions)


def family_key(runtime: Runtime) -> tuple[object, ...]:
    return runtime.sandbox_class, runtime.schema_version, runtime.exact


class Family:
    """The offers of runtimes that differ only in CPU features."""

    def __init__(self, first: Runtime) -> None:
        self.by_runtime = Groups[Runtime]()
        self._all = BitMap()
        # CPUs share most features, so only an offer's differences from the first are indexed.
        self._common = first.cpu_features
        self._lacking, self._having = Groups[str](), Groups[str]()
        # A runtime's new offers are indexed together on the next use, which speeds up a load.
        self._unindexed: dict[str, Runtime] = {}

    def add(self, number: int, runtime: Runtime) -> None:
        self.by_runtime.add(runtime, number)
        self._unindexed[runtime.id] = runtime

    def remove(self, number: int, runtime: Runtime) -> None:
        self._index_features()
        self._lacking.move(number, self._common - runtime.cpu_features, ())
        self._having.move(number, runtime.cpu_features - self._common, ())
        self.by_runtime.discard(runtime, number)
        self._all.discard(number)

    def _index_features(self) -> None:
        while self._unindexed:
            _, runtime = self._unindexed.popitem()
            offers = self.by_runtime[runtime]
            self._all |= offers
            for feature in self._common ^ runtime.cpu_features:
                groups = self._lacking if feature in self._common else self._having
                groups[feature] = offers | groups.of(feature)

    def compatible_offers(self, required: Runtime) -> Offers:
        """Return the offers for which `Runtime.restores` holds. `required` is in this family."""
        if not required.schema_version:
            return NO_SLOTS
        self._index_features()
        extra = map(self._having.of, required.cpu_features - self._common)
        lacking = map(self._lacking.of, required.cpu_features.intersection(self._lacking))
        return self._all.intersection(self._all, *extra) - union(lacking)
