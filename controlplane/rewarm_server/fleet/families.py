"""Workers by CPU feature, so that a match costs the same however many runtimes differ in those."""

from pyroaring import BitMap, FrozenBitMap

from rewarm.compat import Runtime
from rewarm_server.fleet.bitmaps import NOBODY, Groups, Slots, assign, union

Offers = Slots
"""A set of offers. An offer is one runtime of one worker: its place in the lineup, and the slot."""

_SLOT_BITS = 24
_ALL_SLOTS = FrozenBitMap(range(1 << _SLOT_BITS))


def offer(place: int, slot: int) -> int:
    return place << _SLOT_BITS | slot


def workers_of(offers: Offers) -> BitMap:
    places = range((offers.max() >> _SLOT_BITS) + 1) if offers else ()
    return union(offers.shift(-offer(place, 0)) & _ALL_SLOTS for place in places)


def family_key(runtime: Runtime) -> tuple[object, ...]:
    return runtime.sandbox_class, runtime.schema_version, runtime.exact


class Family:
    """The offers of runtimes that differ only in CPU features."""

    def __init__(self, first: Runtime) -> None:
        self.by_runtime = Groups[Runtime]()
        self._all = BitMap()
        # CPUs share most features, so only an offer's differences from the first are indexed.
        self._usual = first.cpu_features
        self._lacking, self._having = Groups[str](), Groups[str]()

    def move(self, number: int, runtime: Runtime, *, is_offered: bool) -> None:
        """Add an offer, or remove it."""
        features = runtime.cpu_features
        for groups, keys in (
            (self._lacking, self._usual - features),
            (self._having, features - self._usual),
        ):
            groups.move(number, *(((), keys) if is_offered else (keys, ())))
        self.by_runtime.switch(number, *((None, runtime) if is_offered else (runtime, None)))
        assign(self._all, number, is_offered)

    def restoring(self, need: Runtime) -> Offers:
        """Give the offers for which `Runtime.restores` holds. The need is of this family."""
        if not need.schema_version:
            return NOBODY
        unusual = map(self._having.of, need.cpu_features - self._usual)
        lacking = map(self._lacking.of, need.cpu_features.intersection(self._lacking))
        return self._all.intersection(self._all, *unusual) - union(lacking)
