"""Sets of workers, as compressed bitmaps of their slot numbers.

Intersecting two sets of 100,000 workers takes about a microsecond. So a query narrows the whole
fleet step by step, and costs the same whether one worker is left or all of them.
"""

from collections.abc import Hashable, Iterable
from typing import TypeVar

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
    if members := set(groups.pop(key, ())) ^ {member}:
        groups[key] = tuple(sorted(members))


class Groups(dict[Key, BitMap]):
    """Sets of slots by key. A key is deleted with its last member."""

    def of(self, key: Key) -> Slots:
        return self.get(key, NO_SLOTS)

    def move(self, slot: int, old: Iterable[Key], new: Iterable[Key]) -> None:
        before, after = set(old), set(new)
        for key in before - after:
            self[key].discard(slot)
            if not self[key]:
                del self[key]
        for key in after - before:
            if key not in self:
                self[key] = BitMap()
            self[key].add(slot)

    def switch(self, slot: int, old: Key | None, new: Key | None) -> None:
        """Move a slot that is in at most one group. None or an empty key means no group."""
        self.move(slot, [old] if old else [], [new] if new else [])


class BitSlicedIndex:
    """A number for each slot, indexed to find the slots with at least some amount without a scan.

    There is one set for each binary digit. The results for recently queried amounts are cached and
    kept up to date, since sandboxes come in few sizes.
    """

    _CACHED_AMOUNTS = 32

    def __init__(self) -> None:
        self._values = Column(0)
        self._digits: list[BitMap] = []
        self._cache: dict[int, BitMap] = {}

    def set(self, slot: int, value: int) -> None:
        old = self._values.replace(slot, value)
        if value == old:
            return
        while len(self._digits) < value.bit_length():
            self._digits.append(BitMap())
        changed = old ^ value
        while changed:
            digit = changed.bit_length() - 1
            assign(self._digits[digit], slot, bool(value >> digit & 1))
            changed ^= 1 << digit
        for amount, members in self._cache.items():
            if (old >= amount) != (value >= amount):
                assign(members, slot, value >= amount)

    def total(self, slots: Slots) -> int:
        counts = (slots.intersection_cardinality(members) for members in self._digits)
        return sum(count << digit for digit, count in enumerate(counts))

    def at_least(self, amount: int) -> Slots:
        """Return the slots whose number is at least `amount`, which must be above 0."""
        if amount.bit_length() > len(self._digits):
            return NO_SLOTS
        if amount not in self._cache:
            if len(self._cache) == self._CACHED_AMOUNTS:
                del self._cache[next(iter(self._cache))]
            self._cache[amount] = self._compare(amount)
        return self._cache[amount]

    def _compare(self, amount: int) -> BitMap:
        """Compute `at_least` digit by digit, starting at the amount's lowest set bit."""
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
        self.extend([self._empty] * (slot + 1 - len(self)))
        old, self[slot] = self[slot], value
        return old
