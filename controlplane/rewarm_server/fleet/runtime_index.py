"""Workers by distinct runtime, so that matching never looks at a worker."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rewarm import compat
from rewarm import v1 as pb
from rewarm.compat import Runtime
from rewarm_server.fleet.bitmaps import Column, Groups, Slots, union
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.runtimes import CACHED_RUNTIMES

Block = tuple[str, str]


class Matched(dict[str, bytes]):
    """For a lineup, the id of the runtime to start with. The default is first, and wins a tie."""

    def __init__(self, usable: frozenset[str]) -> None:
        self._usable = usable

    def __missing__(self, lineup: str) -> bytes:
        self[lineup] = next(each for each in lineup.split() if each in self._usable).encode()
        return self[lineup]


@dataclass(slots=True)
class Reach:
    """The workers whose runtimes suit one kind of start, whatever their state or room."""

    runtime_ids: frozenset[str]
    """The runtimes that suit it, and are not blocked."""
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
        # By the attributes that must be equal, so that a need is compared with few runtimes.
        self._alike: dict[tuple[tuple[str, str], ...], list[Runtime]] = {}
        self._reaches: dict[str, Reach] = {}

    def move(self, slot: int, old: Worker | None, new: Worker | None) -> None:
        was, now = old.cold_only_reason if old else "", new.cold_only_reason if new else ""
        if was != now:
            self.cold_only.switch(slot, was, now)
            self._reaches.clear()
        before = [named.runtime for named in old.runtimes] if old else []
        after = [named.runtime for named in new.runtimes] if new else []
        if before == after:
            return
        self.offering.move(slot, (each.id for each in before), (each.id for each in after))
        self.defaulting.switch(slot, before[0].id if old else "", after[0].id if new else "")
        self.lineups.replace(slot, sys.intern(" ".join(each.id for each in after)))
        self._reaches.clear()
        for runtime in {*before, *after}:
            if runtime.id not in self.offering:
                del self.by_id[runtime.id]
                self._alike[runtime.exact].remove(runtime)
                if not self._alike[runtime.exact]:
                    del self._alike[runtime.exact]
            elif runtime.id not in self.by_id:
                self.by_id[runtime.id] = runtime
                self._alike.setdefault(runtime.exact, []).append(runtime)

    def set_blocks(self, blocks: Iterable[pb.RuntimeBlock]) -> None:
        self.blocks = {(each.attribute.key, each.attribute.value): each for each in blocks}
        self._reaches.clear()

    def warm(self, need: Runtime) -> Reach:
        """Who has a runtime that restores this one."""
        return self._reaches.get(need.id) or self._reach(
            need.id, self._matching(need), self.offering
        )

    def cold(self, sandbox_class: str) -> Reach:
        """Whose default runtime is of this class, or with "" of any."""
        if reach := self._reaches.get(sandbox_class):
            return reach
        suited = [each for each in self.by_id.values() if sandbox_class in ("", each.sandbox_class)]
        return self._reach(sandbox_class, suited, self.defaulting)

    def having(self, block: Block) -> Slots:
        hit = (each for each in self.by_id.values() if _first_block(each, [block]))
        return union(self.offering[runtime.id] for runtime in hit)

    def _matching(self, need: Runtime) -> list[Runtime]:
        return [each for each in self._alike.get(need.exact, ()) if each.restores(need)]

    def _reach(self, key: str, suited: Sequence[Runtime], members: Groups[str]) -> Reach:
        by_block: dict[Block | None, list[str]] = {}
        for runtime in suited:
            by_block.setdefault(_first_block(runtime, self.blocks), []).append(runtime.id)
        usable = frozenset(by_block.pop(None, ()))
        workers = union(map(members.of, usable))
        cold_only = self.cold_only if members is self.offering else {}
        unable: dict[str, Slots] = {why: workers & slots for why, slots in cold_only.items()}
        blocked: dict[Block, Slots] = {
            block: union(map(members.of, ids)) - workers for block, ids in by_block.items() if block
        }
        if len(self._reaches) == CACHED_RUNTIMES:
            self._reaches.clear()
        self._reaches[key] = Reach(
            usable, Matched(usable), workers - union(unable.values()), blocked, unable
        )
        return self._reaches[key]


def _first_block(runtime: Runtime, blocks: Iterable[Block]) -> Block | None:
    for key, value in blocks:
        if (key, compat.normalise_value(runtime.schema_version, key, value)) in runtime.attributes:
            return key, value
    return None
