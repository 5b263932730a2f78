"""Indexes templates, their variants, and the workers that have fetched each variant."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from heapq import nlargest
from typing import Any, NamedTuple

from sortedcontainers import SortedDict

from rewarm import v1 as pb
from rewarm._values.sandboxes import DEFAULT_CLASS, DEFAULT_CPU_MILLIS, DEFAULT_MEMORY_BYTES
from rewarm._values.times import seconds
from rewarm.errors import NotFound
from rewarm_server.fleet.bitmaps import Groups, Slots
from rewarm_server.fleet.model import Resources, SnapshotFiles, Worker
from rewarm_server.fleet.runtimes import NamedRuntime
from rewarm_server.fleet.worker_index import WorkerIndex
from rewarm_server.v1 import records_pb2 as records
from rewarm_server.v1.records_pb2 import PrefetchRecord, TemplateRecord, VariantRecord

# Workers fetch the variants of this many templates ahead of need: those applied last.
MAX_PREFETCHED = 256
IN_USE = pb.VARIANT_STATE_BUILDING, pb.VARIANT_STATE_READY


class StoreRef(NamedTuple):
    """A snapshot store. One without a URL is a worker's own folder."""

    url: str
    store_id: str
    worker_id: str = ""

    @classmethod
    def shared_or_own(cls, worker: Worker) -> "StoreRef":
        """Return the snapshot store to which the worker's checkpoints go."""
        if worker.snapshot_store:
            return cls(worker.snapshot_store, worker.snapshot_store_id)
        return cls("", worker.local_store_id, worker.id)

    @classmethod
    def from_record(cls, record: records.StoreRef) -> "StoreRef":
        return cls(record.url, record.store_id, record.worker_id)

    def to_record(self) -> records.StoreRef:
        return records.StoreRef(**self._asdict())

    def find_workers(self, workers: WorkerIndex) -> Slots:
        if self.url:
            return workers.with_snapshot_store(self.url, self.store_id)
        return workers.current_holders([self.worker_id], self.store_id)


class Variant(NamedTuple):
    snapshot_id: str
    version: int
    state: pb.VariantState.ValueType
    stamp: NamedRuntime
    store: StoreRef
    files: SnapshotFiles
    location: str
    is_damaged: bool

    @classmethod
    def from_record(cls, record: VariantRecord) -> "Variant":
        variant, store = record.variant, StoreRef.from_record(record.store)
        files = SnapshotFiles(
            store.url,
            store.store_id,
            record.format,
            tuple(record.mount_roots),
            record.has_virtual_gpus,
        )
        stamp = NamedRuntime.from_record(record.runtime)
        return cls(
            variant.snapshot_id,
            variant.version,
            variant.state,
            stamp,
            store,
            files,
            record.location,
            record.is_damaged,
        )

    @property
    def holders(self) -> tuple[str, ...]:
        """The worker that has the only copy, if the snapshot is local_only."""
        return () if self.store.url else (self.store.worker_id,)


class Template:
    """A template's record, parsed. Readers must not change it."""

    def __init__(self, record: TemplateRecord) -> None:
        self.record = record
        self.wanted = record.wanted
        self.serving = record.serving if record.HasField("serving") else record.wanted
        self.id, self.pool = self.wanted.template_id, self.wanted.pool
        self.is_deleted = not self.wanted.HasField("spec")
        self.variants = [Variant.from_record(variant) for variant in record.variants]

    @cached_property
    def resources(self) -> Resources:
        """The resources of a sandbox that starts from the serving version."""
        return resources_of(self.serving)

    @property
    def versions(self) -> list[pb.Template]:
        return [self.wanted] if self.serving is self.wanted else [self.wanted, self.serving]

    @property
    def is_failing(self) -> bool:
        """Whether a build has failed, and no retry has succeeded yet."""
        return any(entry.variant.failure_count for entry in self.record.variants)

    def find_variants(self, version: pb.Template, *states: int) -> list[Variant]:
        return [it for it in self.variants if it.version == version.version and it.state in states]


def class_of(version: pb.Template) -> str:
    return version.spec.sandbox_class or DEFAULT_CLASS


def resources_of(version: pb.Template) -> Resources:
    given = Resources.from_proto(version.spec.resources)
    return given._replace(
        cpu_millis=given.cpu_millis or DEFAULT_CPU_MILLIS,
        memory_bytes=given.memory_bytes or DEFAULT_MEMORY_BYTES,
    )


class TemplateTable:
    def __init__(self) -> None:
        self.by_id: SortedDict[str, Template] = SortedDict()
        self.deleted: dict[str, Template] = {}
        """The deletions, which are kept so that an old copy cannot bring a template back."""
        self.owners: dict[str, str] = {}
        """The template of each variant that is BUILDING or READY, by snapshot id."""
        self.unused: dict[str, float] = {}
        """The time of each pending clean-up of a variant or its build, by snapshot id."""
        self.ready_counts = Counter[tuple[str, tuple[str, ...], SnapshotFiles | None]]()
        """The number of READY variants, by runtime id, holders and files."""
        self.choices: dict[str, Any] = {}
        """A cache of each template's VariantChoices. Changes to the fleet clear it."""
        self.changed_ids: set[str] = set()
        """The templates that have changed since the leader's last pass."""
        self._prefetched_ids: frozenset[str] | None = None

    def get(self, template_id: str) -> Template | None:
        """Return the template, or its deletion."""
        return self.by_id.get(template_id) or self.deleted.get(template_id)

    def find(self, template_id: str) -> Template:
        if template := self.by_id.get(template_id):
            return template
        raise NotFound("TEMPLATE_NOT_FOUND", f'template "{template_id}" is unknown')

    @property
    def prefetched_ids(self) -> frozenset[str]:
        if self._prefetched_ids is None:
            latest = nlargest(MAX_PREFETCHED, self.by_id.values(), key=update_time)
            self._prefetched_ids = frozenset(template.id for template in latest)
        return self._prefetched_ids

    def clear_choices(self, snapshot_ids: Iterable[str]) -> None:
        """Clear the cached choices of the templates that have these variants."""
        for snapshot_id in snapshot_ids:
            self.choices.pop(self.owners.get(snapshot_id, ""), None)

    def set(self, template_id: str, value: bytes | None) -> None:
        old = self.by_id.pop(template_id, None) or self.deleted.pop(template_id, None)
        new = Template(TemplateRecord.FromString(value)) if value else None
        self.choices.pop(template_id, None)
        self.changed_ids.discard(template_id)
        if not (old and new and update_time(old) == update_time(new)):
            self._prefetched_ids = None
        if old:
            self._count_ready(old, -1)
            for variant in old.variants:
                self.owners.pop(variant.snapshot_id, None)
        if new:
            self.changed_ids.add(template_id)
            self._count_ready(new, 1)
            (self.deleted if new.is_deleted else self.by_id)[template_id] = new
            self.owners |= {it.snapshot_id: new.id for it in new.variants if it.state in IN_USE}

    def _count_ready(self, template: Template, change: int) -> None:
        for variant in template.variants:
            if variant.state == pb.VARIANT_STATE_READY:
                key = variant.stamp.runtime.id, variant.holders, variant.files
                self.ready_counts[key] += change
                if not self.ready_counts[key]:
                    del self.ready_counts[key]


def update_time(template: Template) -> float:
    return seconds(template.wanted.update_time)


class PrefetchIndex:
    """The workers that have fetched or skipped each variant, by snapshot id."""

    def __init__(self) -> None:
        self.records: dict[str, PrefetchRecord] = {}
        self.fetched = Groups[str]()
        self.answered = Groups[str]()
        """The workers that have either fetched or skipped the variant."""

    def set(self, worker_id: str, value: bytes | None, workers: WorkerIndex) -> Iterable[str]:
        """Set a worker's record, and return the snapshots that it has gained or lost."""
        worker = workers.get(worker_id)
        before = self.find(worker)
        if worker:
            self.move(workers.slots[worker_id], worker, None)
        self.records.pop(worker_id, None)
        if value:
            self.records[worker_id] = PrefetchRecord.FromString(value)
        if worker:
            self.move(workers.slots[worker_id], None, worker)
        return {*before.fetched_snapshot_ids} ^ {*self.find(worker).fetched_snapshot_ids}

    def move(self, slot: int, old: Worker | None, new: Worker | None) -> None:
        if not self.records:
            return
        before, after = self.find(old), self.find(new)
        self.fetched.move(slot, before.fetched_snapshot_ids, after.fetched_snapshot_ids)
        self.answered.move(slot, answered_ids(before), answered_ids(after))

    def find(self, worker: Worker | None) -> PrefetchRecord:
        """Return the worker's record, or an empty one if it has lost its data folder since."""
        record = self.records.get(worker.id) if worker else None
        is_valid = worker and record and record.local_store_id == worker.local_store_id
        return record if record and is_valid else PrefetchRecord()


def answered_ids(record: PrefetchRecord) -> list[str]:
    return [*record.fetched_snapshot_ids, *record.skipped_snapshot_ids]
