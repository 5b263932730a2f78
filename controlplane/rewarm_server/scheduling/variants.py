"""Decides from which of a template's variants each worker starts."""

from collections.abc import Iterator
from typing import NamedTuple

from rewarm import v1 as pb
from rewarm._values.text import format_enum
from rewarm.errors import InvalidArgument
from rewarm_server.fleet.bitmaps import Slots, union
from rewarm_server.fleet.model import Resources
from rewarm_server.fleet.state import Fleet
from rewarm_server.fleet.templates import Template, Variant, class_of
from rewarm_server.scheduling import selection
from rewarm_server.scheduling.selection import Filter, Query


class Readers(NamedTuple):
    """Workers that can restore a variant."""

    variant: Variant
    workers: Slots
    on_default: Slots
    """Those of them that would use their default runtime."""


def find_readers(fleet: Fleet, variant: Variant, scope: Slots) -> Readers:
    runtime, holders = variant.stamp.runtime, variant.holders
    compatible = fleet.runtimes.for_restore(runtime)
    if variant.is_damaged:
        scope = scope & fleet.prefetches.fetched.of(variant.snapshot_id)
    query = Query(runtime, holders=holders, local_only=bool(holders), files=variant.files)
    workers = selection.filter_readers(fleet, query, scope & compatible.workers)
    # The number of a default runtime's offer is its worker's slot.
    return Readers(variant, workers, workers & compatible.offers)


def find_scope(fleet: Fleet, template: Template, version: pb.Template) -> Slots:
    """Return the workers, in any state, that a variant of this version may serve."""
    scope = fleet.runtimes.for_cold_start(class_of(version)).workers
    return scope & fleet.workers.by_pool.of(template.pool) if template.pool else scope


def assign(fleet: Fleet, template: Template, version: pb.Template) -> list[Readers]:
    """Give each worker one of a version's READY variants, if any fits. Every variant is listed.

    A worker prefers a variant for its default runtime, so that upgrades take effect. Among those it
    takes the one that needs the fewest CPU features, so that the others fall out of use. It keeps a
    damaged variant that it has already fetched. Otherwise two workers that cannot read each other's
    variants would keep rebuilding them.
    """
    ready = template.find_variants(version, pb.VARIANT_STATE_READY)
    ready.sort(
        key=lambda it: (not it.is_damaged, not it.store.url, len(it.stamp.runtime.cpu_features))
    )
    remaining, is_retired = find_scope(fleet, template, version), fleet.runtimes.is_retired
    readers = [find_readers(fleet, variant, remaining) for variant in ready]
    if fleet.runtimes.retirements:
        readers = _limit_retired(fleet, readers)
    on_default = []
    for entry in readers:
        on_default.append(entry.on_default & remaining)
        remaining = remaining - entry.on_default
    assigned = []
    for entry, own in sorted(
        zip(readers, on_default, strict=True),
        key=lambda it: is_retired(it[0].variant.stamp.runtime),
    ):
        assigned.append(Readers(entry.variant, own | entry.workers & remaining, own))
        remaining = remaining - entry.workers
    return assigned


def _limit_retired(fleet: Fleet, readers: list[Readers]) -> list[Readers]:
    """Once a new variant can serve, use the retired ones only on workers that are upgraded."""
    is_retired, upgraded = fleet.runtimes.is_retired, fleet.runtimes.with_usable_default()
    new = union(it.workers for it in readers if not is_retired(it.variant.stamp.runtime))
    if not new.intersect(fleet.workers.ready):
        return readers
    return [
        Readers(it.variant, it.workers & upgraded, it.on_default & upgraded)
        if is_retired(it.variant.stamp.runtime)
        else it
        for it in readers
    ]


class VariantChoices:
    """The variants of a template's serving version, divided among the workers."""

    def __init__(self, fleet: Fleet, template: Template) -> None:
        self._fleet, self._template = fleet, template
        self.assigned = assign(fleet, template, template.serving)
        self._variant_filters, fetched = list(self._filters()), fleet.prefetches.fetched
        self._preferred = union(
            it.workers & fetched.of(it.variant.snapshot_id) for it in self.assigned
        )

    @classmethod
    def of(cls, fleet: Fleet, template: Template) -> "VariantChoices":
        cache: dict[str, VariantChoices] = fleet.templates.choices
        if template.id not in cache:
            cache[template.id] = cls(fleet, template)
        return cache[template.id]

    def narrow(self, query: Query) -> Query:
        """Return the query with the template's pool, resources and variants."""
        template = self._template
        if template.pool and query.pool not in ("", template.pool):
            fault = f'is "{query.pool}", but template "{template.id}" is for "{template.pool}"'
            raise InvalidArgument.of([("pool", fault)])
        return query._replace(
            resources=_with_defaults(query.resources, template.resources),
            pool=template.pool or query.pool,
            sandbox_class=class_of(template.serving),
            allow_retired=True,
            variant_filters=self._variant_filters,
            preferred=self._preferred,
        )

    def choose(self, slot: int) -> tuple[Variant, str]:
        """Return a candidate's variant, and the id of its runtime that restores that."""
        index = self._fleet.runtimes
        variant = next(it.variant for it in self.assigned if slot in it.workers)
        choices = index.for_restore(variant.stamp.runtime).choices
        return variant, choices[index.runtime_lists[slot]].decode()

    def _filters(self) -> Iterator[Filter]:
        index, served = self._fleet.runtimes, union(it.workers for it in self.assigned)
        for why, slots in index.cold_only.items():
            yield pb.REJECTION_REASON_COLD_ONLY, self._fleet.workers.all_slots - slots, why
        if index.retirements:
            detail = "its default runtime is retired, so the template no longer starts on it"
            yield pb.REJECTION_REASON_RETIRED, served | index.with_usable_default(), detail
        yield pb.REJECTION_REASON_NO_VARIANT, served, _describe_missing(self._template)


def _with_defaults(given: Resources, defaults: Resources) -> Resources:
    has_gpus = given.gpu_count or given.gpu_type or given.gpu_virtualized
    return (given if has_gpus else defaults)._replace(
        cpu_millis=given.cpu_millis or defaults.cpu_millis,
        memory_bytes=given.memory_bytes or defaults.memory_bytes,
    )


def _describe_missing(template: Template) -> str:
    detail = f'template "{template.id}" has no ready variant for its runtime and snapshot store'
    states = {variant.state for variant in template.variants} - {pb.VARIANT_STATE_READY}
    words = " or ".join(format_enum(pb.VariantState, state) for state in sorted(states))
    return f"{detail}; some of its variants are in the state {words}" if words else detail
