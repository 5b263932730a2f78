"""Indexes workers by distinct runtime, so that matching never iterates over workers."""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from rewarm import compat
from rewarm import v1 as pb
from rewarm.compat import Runtime
from rewarm_server.fleet.bitmaps import NO_SLOTS, Column, Groups, Slots, union
from rewarm_server.fleet.families import Family, Offers, family_key, offer, workers_of
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.runtimes import CACHED_RUNTIMES, build_of

Block = tuple[str, str]


class RuntimeChoices(dict[str, bytes]):
    """Maps a worker's list of runtime ids to the first usable one, so the default wins a tie."""

    def __init__(self, is_usable: Callable[[str], bool]) -> None:
        self._is_usable = is_usable

    def __missing__(self, runtime_ids: str) -> bytes:
        self[runtime_ids] = next(filter(self._is_usable, runtime_ids.split())).encode()
        return self[runtime_ids]


@dataclass(slots=True)
class CompatibleWorkers:
    """The workers whose runtimes match one kind of start, whatever their state or capacity."""

    offers: Offers
    """The offers that match and are not blocked."""
    choices: RuntimeChoices
    workers: Slots
    blocked: dict[Block, Slots]
    """The workers whose matching runtimes are all blocked, by block."""
    cold_only: dict[str, Slots]
    """The workers that match but cannot restore snapshots, by reason."""
    rejections: list[pb.Rejection] | None = None
    """Why the other workers do not match. Computed on first use."""


class RuntimeIndex:
    def __init__(self) -> None:
        self.by_id: dict[str, Runtime] = {}
        self.by_runtime = Groups[str]()
        self.by_default = Groups[str]()
        self.cold_only = Groups[str]()
        """The workers that cannot restore snapshots, by reason."""
        self.runtime_lists = Column("")
        """Each worker's runtime ids in order, joined by spaces. Equal lists share one string."""
        self.blocks: dict[Block, pb.RuntimeBlock] = {}
        self.retirements: dict[str, pb.Retirement] = {}
        """The retirements, by build."""
        self._families: dict[tuple[object, ...], Family] = {}
        # The caches are filled on first use, and cleared when a runtime or a block changes.
        self._blocked: dict[Family, dict[Block, Offers]] = {}
        self._cache: dict[str, CompatibleWorkers] = {}
        self._usable_defaults: dict[str, Slots] = {}

    def move(self, slot: int, old: Worker | None, new: Worker | None) -> None:
        old_reason = old.cold_only_reason if old else ""
        new_reason = new.cold_only_reason if new else ""
        if old_reason != new_reason:
            self.cold_only.switch(slot, old_reason, new_reason)
            self._clear_caches()
        before = [named.runtime for named in old.runtimes] if old else []
        after = [named.runtime for named in new.runtimes] if new else []
        if before == after:
            return
        self.by_default.switch(slot, before[0].id if old else "", after[0].id if new else "")
        self.runtime_lists.replace(slot, sys.intern(" ".join([it.id for it in after])))
        self._clear_caches()
        if before:
            self._remove(slot, before)
        for position, runtime in enumerate(after):
            if (family := self._families.get(key := family_key(runtime))) is None:
                family = self._families[key] = Family(runtime)
            family.add(offer(position, slot), runtime)
            self.by_runtime.add(runtime.id, slot)
            self.by_id.setdefault(runtime.id, runtime)

    def _remove(self, slot: int, runtimes: list[Runtime]) -> None:
        self.by_runtime.move(slot, [runtime.id for runtime in runtimes], ())
        for position, runtime in enumerate(runtimes):
            family = self._families[key := family_key(runtime)]
            family.remove(offer(position, slot), runtime)
            if not family.by_runtime:
                del self._families[key]
            if runtime.id not in self.by_runtime:
                self.by_id.pop(runtime.id, None)

    def set_blocks(
        self, blocks: Iterable[pb.RuntimeBlock], retirements: Iterable[pb.Retirement] = ()
    ) -> None:
        self.blocks = {(block.attribute.key, block.attribute.value): block for block in blocks}
        self.retirements = {retirement.build: retirement for retirement in retirements}
        self._clear_caches()

    def is_retired(self, runtime: Runtime) -> bool:
        return bool(self.retirements) and build_of(runtime) in self.retirements

    def find_build(self, runtime_id: str) -> str:
        """Return the build of a runtime that a worker has or a retirement names, or else ""."""
        if runtime := self.by_id.get(runtime_id):
            return build_of(runtime)
        naming = (it.build for it in self.retirements.values() if runtime_id in it.runtime_ids)
        return next(naming, "")

    def with_usable_default(self, architecture: str = "") -> Slots:
        """Return the workers whose default runtime is not retired, on this or any architecture."""
        if architecture not in self._usable_defaults:
            self._usable_defaults[architecture] = union(
                self.by_default.of(runtime.id)
                for runtime in self.by_id.values()
                if not self.is_retired(runtime)
                and architecture in ("", runtime.attribute(compat.ARCHITECTURE))
            )
        return self._usable_defaults[architecture]

    def for_restore(self, required: Runtime) -> CompatibleWorkers:
        """Return the workers that have a runtime that restores `required`."""
        if cached := self._cache.get(required.id):
            return cached
        family = self._families.get(family_key(required))
        matching = family.compatible_offers(required) if family else NO_SLOTS
        if family and self.blocks and family not in self._blocked:
            self._blocked[family] = self._by_block(family.by_runtime)
        blocked = self._blocked.get(family, {}) if family else {}
        return self._compute(
            required.id, matching, blocked, lambda ours: ours.restores(required), self.cold_only
        )

    def for_cold_start(self, sandbox_class: str) -> CompatibleWorkers:
        """Return the workers whose default runtime is of this class, or of any if it is empty."""
        if cached := self._cache.get(sandbox_class):
            return cached

        def matches(runtime: Runtime) -> bool:
            return sandbox_class in ("", runtime.sandbox_class)

        # A default runtime is at position 0, so the number of its offer is the slot.
        runtimes = filter(matches, self.by_id.values())
        defaults = {runtime: self.by_default.of(runtime.id) for runtime in runtimes}
        matching = union(defaults.values())
        return self._compute(sandbox_class, matching, self._by_block(defaults), matches, {})

    def offers_of(self, runtime_ids: Iterable[str]) -> Offers:
        runtimes = (self.by_id[runtime_id] for runtime_id in runtime_ids)
        return union(self._families[family_key(r)].by_runtime[r] for r in runtimes)

    def affected_by(self, block: Block) -> Slots:
        blocked = (runtime for runtime in self.by_id.values() if _first_block(runtime, [block]))
        return union(self.by_runtime[runtime.id] for runtime in blocked)

    def _clear_caches(self) -> None:
        self._cache.clear()
        self._blocked.clear()
        self._usable_defaults.clear()

    def _by_block(self, offers: Mapping[Runtime, Offers]) -> dict[Block, Offers]:
        groups: dict[Block, list[Offers]] = {}
        for runtime, members in offers.items():
            if block := _first_block(runtime, self.blocks):
                groups.setdefault(block, []).append(members)
        return {block: union(members) for block, members in groups.items()}

    def _compute(
        self,
        key: str,
        matching: Offers,
        by_block: Mapping[Block, Offers],
        matches: Callable[[Runtime], bool],
        cold_only: Mapping[str, Slots],
    ) -> CompatibleWorkers:
        def is_usable(runtime_id: str) -> bool:
            runtime = self.by_id[runtime_id]
            return matches(runtime) and not _first_block(runtime, self.blocks)

        usable = matching - union(by_block.values())
        workers = workers_of(usable)
        excluded: dict[str, Slots] = {why: workers & slots for why, slots in cold_only.items()}
        blocked: dict[Block, Slots] = {
            block: workers_of(matching & offers) - workers
            for block, offers in by_block.items()
            if matching.intersect(offers)
        }
        if len(self._cache) == CACHED_RUNTIMES:
            self._cache.clear()
        self._cache[key] = CompatibleWorkers(
            usable, RuntimeChoices(is_usable), workers - union(excluded.values()), blocked, excluded
        )
        return self._cache[key]


def _first_block(runtime: Runtime, blocks: Iterable[Block]) -> Block | None:
    for key, value in blocks:
        if (key, compat.normalise_value(runtime.schema_version, key, value)) in runtime.attributes:
            return key, value
    return None
