"""Workers by distinct runtime, so that matching never looks at a worker."""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from rewarm import compat
from rewarm import v1 as pb
from rewarm.compat import Runtime
from rewarm_server.fleet.bitmaps import NOBODY, Column, Groups, Slots, union
from rewarm_server.fleet.families import Family, Offers, family_key, offer, workers_of
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.runtimes import CACHED_RUNTIMES

Block = tuple[str, str]


class Matched(dict[str, bytes]):
    """For a lineup, the id of the runtime to start with. The default is first, and wins a tie."""

    def __init__(self, is_usable: Callable[[str], bool]) -> None:
        self._is_usable = is_usable

    def __missing__(self, lineup: str) -> bytes:
        self[lineup] = next(filter(self._is_usable, lineup.split())).encode()
        return self[lineup]


@dataclass(slots=True)
class CompatibleWorkers:
    """The workers whose runtimes suit one kind of start, whatever their state or room."""

    offers: Offers
    """The offers that suit it, and are not blocked."""
    matched: Matched
    workers: Slots
    blocked: dict[Block, Slots]
    """Workers that would suit it but for a block."""
    cold_only: dict[str, Slots]
    """Workers that would suit it, but restore nothing; by their reason."""
    rejections: list[pb.Rejection] | None = None
    """Why all the others do not; filled in when first asked for."""


class RuntimeIndex:
    def __init__(self) -> None:
        self.by_id: dict[str, Runtime] = {}
        self.offering = Groups[str]()
        self.defaulting = Groups[str]()
        self.cold_only = Groups[str]()
        """By their reason."""
        self.lineups = Column("")
        """For each slot, its worker's runtime ids in order. Equal ones share one string."""
        self.blocks: dict[Block, pb.RuntimeBlock] = {}
        self._families: dict[tuple[object, ...], Family] = {}
        # Both are worked out when first asked for, and forgotten at any change.
        self._blocked: dict[Family, dict[Block, Offers]] = {}
        self._reaches: dict[str, CompatibleWorkers] = {}

    def move(self, slot: int, old: Worker | None, new: Worker | None) -> None:
        was, now = old.cold_only_reason if old else "", new.cold_only_reason if new else ""
        if was != now:
            self.cold_only.switch(slot, was, now)
            self._forget()
        before = [named.runtime for named in old.runtimes] if old else []
        after = [named.runtime for named in new.runtimes] if new else []
        if before == after:
            return
        self.offering.move(slot, (each.id for each in before), (each.id for each in after))
        self.defaulting.switch(slot, before[0].id if old else "", after[0].id if new else "")
        self.lineups.replace(slot, sys.intern(" ".join(each.id for each in after)))
        self._forget()
        for place, runtime in enumerate(before):
            family = self._families[key := family_key(runtime)]
            family.move(offer(place, slot), runtime, is_offered=False)
            if not family.by_runtime:
                del self._families[key]
            if runtime.id not in self.offering:
                self.by_id.pop(runtime.id, None)
        for place, runtime in enumerate(after):
            if (key := family_key(runtime)) not in self._families:
                self._families[key] = Family(runtime)
            self._families[key].move(offer(place, slot), runtime, is_offered=True)
            self.by_id.setdefault(runtime.id, runtime)

    def set_blocks(self, blocks: Iterable[pb.RuntimeBlock]) -> None:
        self.blocks = {(each.attribute.key, each.attribute.value): each for each in blocks}
        self._forget()

    def warm(self, need: Runtime) -> CompatibleWorkers:
        """Who has a runtime that restores this one."""
        if reach := self._reaches.get(need.id):
            return reach
        family = self._families.get(family_key(need))
        suited = family.restoring(need) if family else NOBODY
        blocked = self._blocked_in(family) if family and self.blocks else {}
        return self._reach(
            need.id, suited, blocked, lambda each: each.restores(need), self.cold_only
        )

    def cold(self, sandbox_class: str) -> CompatibleWorkers:
        """Whose default runtime is of this class, or with "" of any."""
        if reach := self._reaches.get(sandbox_class):
            return reach

        def suits(runtime: Runtime) -> bool:
            return sandbox_class in ("", runtime.sandbox_class)

        # A default comes first in its lineup, so the number of its offer is the slot.
        defaults = {
            each: self.defaulting.of(each.id) for each in self.by_id.values() if suits(each)
        }
        suited = union(defaults.values())
        return self._reach(sandbox_class, suited, self._by_block(defaults), suits, {})

    def offers_of(self, runtime_ids: Iterable[str]) -> Offers:
        runtimes = (self.by_id[each] for each in runtime_ids)
        return union(self._families[family_key(each)].by_runtime[each] for each in runtimes)

    def having(self, block: Block) -> Slots:
        hit = (each for each in self.by_id.values() if _first_block(each, [block]))
        return union(self.offering[runtime.id] for runtime in hit)

    def _forget(self) -> None:
        self._reaches.clear()
        self._blocked.clear()

    def _blocked_in(self, family: Family) -> dict[Block, Offers]:
        if family not in self._blocked:
            self._blocked[family] = self._by_block(family.by_runtime)
        return self._blocked[family]

    def _by_block(self, offers: Mapping[Runtime, Offers]) -> dict[Block, Offers]:
        found: dict[Block, list[Offers]] = {}
        for runtime, members in offers.items():
            if block := _first_block(runtime, self.blocks):
                found.setdefault(block, []).append(members)
        return {block: union(members) for block, members in found.items()}

    def _reach(
        self,
        key: str,
        suited: Offers,
        by_block: Mapping[Block, Offers],
        suits: Callable[[Runtime], bool],
        cold_only: Mapping[str, Slots],
    ) -> CompatibleWorkers:
        def is_usable(runtime_id: str) -> bool:
            runtime = self.by_id[runtime_id]
            return suits(runtime) and not _first_block(runtime, self.blocks)

        usable = suited - union(by_block.values())
        workers = workers_of(usable)
        unable: dict[str, Slots] = {why: workers & slots for why, slots in cold_only.items()}
        blocked: dict[Block, Slots] = {
            block: workers_of(suited & offers) - workers
            for block, offers in by_block.items()
            if suited.intersect(offers)
        }
        if len(self._reaches) == CACHED_RUNTIMES:
            self._reaches.clear()
        self._reaches[key] = CompatibleWorkers(
            usable, Matched(is_usable), workers - union(unable.values()), blocked, unable
        )
        return self._reaches[key]


def _first_block(runtime: Runtime, blocks: Iterable[Block]) -> Block | None:
    for key, value in blocks:
        if (key, compat.normalise_value(runtime.schema_version, key, value)) in runtime.attributes:
            return key, value
    return None
