"""Sets of workers, as compressed bitmaps of their slot numbers.

Intersecting two sets of 100,000 workers takes about a microsecond. So a query narrows the whole
fleet step by step, and costs the same whether one worker is left or all of them.
"""

from collections.abc import Hashable, Iterable
from functools import reduce
from operator import or_
from typing import Generic, TypeVar

from pyroaring import AbstractBitMap, BitMap, FrozenBitMap

Slots = AbstractBitMap
"""A set of slots. A reader must neither change it nor keep it across an `await`."""
NO_SLOTS: Slots = FrozenBitMap()

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


def union(sets: Iterable[Slots]) -> BitMap:
    return BitMap().union(*sets, NO_SLOTS)


def assign(members: BitMap, slot: int, is_member: bool) -> None:
    if is_member:
        members.add(slot)
    else:
        members.discard(slot)


def toggle_member(groups: dict[str, tuple[str, ...]], key: str, member: str) -> None:
    """Add a member to a group that is too small for a bitmap, or remove it if it is there."""
    if key not in groups:
        groups[key] = (member,)
    elif members := set(groups.pop(key)) ^ {member}:
        groups[key] = tuple(sorted(members))


class Groups(dict[Key, BitMap]):
    """Sets of slots by key. A key is deleted with its last member."""

    def of(self, key: Key) -> Slots:
        return self.get(key, NO_SLOTS)

    def add(self, key: Key, slot: int) -> None:
        try:
            self[key].add(slot)
        except KeyError:
            self[key] = BitMap([slot])

    def discard(self, key: Key, slot: int) -> None:
        self[key].discard(slot)
        if not self[key]:
            del self[key]

    def move(self, slot: int, old: Iterable[Key], new: Iterable[Key]) -> None:
        before, after = set(old), set(new)
        for key in before - after:
            self.discard(key, slot)
        for key in after - before:
            self.add(key, slot)

    def switch(self, slot: int, old: Key | None, new: Key | None) -> None:
        """Move a slot that is in at most one group. None or an empty key means no group."""
        if old and old != new:
            self.discard(old, slot)
        if new:
            self.add(new, slot)


class SparseGroups(Generic[Key]):
    """Sets of slots by key, where most keys have one member, as a host's own label does.

    Such a key holds just the slot, since the smallest bitmap costs 250 bytes.
    """

    def __init__(self) -> None:
        self._members: dict[Key, BitMap | int] = {}

    def __len__(self) -> int:
        return len(self._members)

    def of(self, key: Key) -> Slots:
        members = self._members.get(key, NO_SLOTS)
        return BitMap([members]) if isinstance(members, int) else members

    def add(self, key: Key, slot: int) -> None:
        members = self._members.setdefault(key, slot)
        if not isinstance(members, int):
            members.add(slot)
        elif members != slot:
            self._members[key] = BitMap([members, slot])

    def discard(self, key: Key, slot: int) -> None:
        """Remove a slot, which must be a member."""
        members = self._members[key]
        if isinstance(members, int) or len(members) == 1:
            del self._members[key]
        else:
            members.discard(slot)


class BitSlicedIndex:
    """A number for each slot, indexed to find the slots with at least some amount without a scan.

    There is one set for each binary digit, and a negative number counts as 0. The results for
    recently queried amounts are cached and kept up to date, since sandboxes come in few sizes. So
    the digits are rarely read, and are updated in bulk.
    """

    _CACHED_AMOUNTS = 32
    _MAX_PENDING = 1024

    def __init__(self) -> None:
        self.values = Column(0)
        self._digits: list[BitMap] = []
        # For each slot whose digits are outdated, this holds the number that they still show.
        self._pending: dict[int, int] = {}
        self._cache: dict[int, BitMap] = {}

    def set(self, slot: int, value: int) -> None:
        old = self.values.replace(slot, value)
        if value == old:
            return
        self._pending.setdefault(slot, old)
        if len(self._pending) == self._MAX_PENDING:
            self._update_digits()
        for amount, members in self._cache.items():
            if (old >= amount) != (value >= amount):
                assign(members, slot, value >= amount)

    def _update_digits(self) -> None:
        values, pending, self._pending = self.values, self._pending, {}
        flips = [(slot, max(0, old) ^ max(0, values[slot])) for slot, old in pending.items()]
        flipped = reduce(or_, (bits for _, bits in flips), 0)
        self._digits += [BitMap() for _ in range(len(self._digits), flipped.bit_length())]
        for digit in range(flipped.bit_length()):
            if flipped & (bit := 1 << digit):
                self._digits[digit] ^= BitMap([slot for slot, bits in flips if bits & bit])

    def total(self, slots: Slots) -> int:
        self._update_digits()
        counts = (slots.intersection_cardinality(members) for members in self._digits)
        return sum(count << digit for digit, count in enumerate(counts))

    def at_least(self, amount: int) -> Slots:
        """Return the slots whose number is at least `amount`, which must be above 0."""
        if amount not in self._cache:
            if len(self._cache) == self._CACHED_AMOUNTS:
                del self._cache[next(iter(self._cache))]
            self._cache[amount] = self._compare(amount)
        return self._cache[amount]

    def _compare(self, amount: int) -> BitMap:
        """Compute `at_least` digit by digit, starting at the amount's lowest set bit."""
        self._update_digits()
        if amount.bit_length() > len(self._digits):
            return BitMap()
        lowest = (amount & -amount).bit_length() - 1
        result = self._digits[lowest] | NO_SLOTS
        for digit in range(lowest + 1, len(self._digits)):
            if amount >> digit & 1:
                result &= self._digits[digit]
            else:
                result |= self._digits[digit]
        return result


class Column(list[Value]):
    """A value for each slot. A list takes a third of a dict's memory, and fewer cache misses."""

    def __init__(self, empty: Value) -> None:
        self._empty = empty

    def replace(self, slot: int, value: Value) -> Value:
        """Set a slot's value, and return the previous one."""
        if slot >= len(self):
            self.extend([self._empty] * (slot + 64 - len(self)))
        old, self[slot] = self[slot], value
        return old
