"""Describes how ready a template is, now and after a planned change."""

from copy import copy

from rewarm import v1 as pb
from rewarm._values.text import count
from rewarm_server.fleet.bitmaps import Slots, union
from rewarm_server.fleet.families import Offers, workers_of
from rewarm_server.fleet.state import Fleet
from rewarm_server.fleet.templates import Template, class_of
from rewarm_server.scheduling import variants
from rewarm_server.templates import rollout, standbys


def describe(fleet: Fleet, template: Template) -> pb.Template:
    described, worker_counts = copy(template.wanted), {}
    targets = rollout.find_targets(fleet, template, template.wanted)
    for version in template.versions:
        for variant, workers, on_default in variants.assign(fleet, template, version):
            worker_counts[variant.snapshot_id] = workers.intersection_cardinality(targets)
            if template.id in fleet.templates.prefetched_ids:
                on_default = on_default & fleet.prefetches.answered.of(variant.snapshot_id)
            if template.serving is template.wanted:
                described.ready_worker_count += on_default.intersection_cardinality(targets)
    for entry in sorted(template.record.variants, key=lambda entry: -entry.variant.version):
        described.variants.append(entry.variant)
        described.variants[-1].worker_count = worker_counts.get(entry.variant.snapshot_id, 0)
    described.serving_version, described.worker_count = template.serving.version, len(targets)
    if not targets:
        described.warnings.append(_describe_no_targets(template))
    if sum(it.version == described.version for it in template.variants) >= rollout.MAX_VARIANTS:
        limit = f"it has reached the limit of {count(rollout.MAX_VARIANTS, 'variant')}"
        described.warnings.append(f"{limit}; workers that share a --snapshot-store need fewer")
    described.ready_standby_count = standbys.count_ready(fleet, template)
    described.warnings.extend(filter(None, [standbys.explain_shortage(fleet, template)]))
    return described


def cover(fleet: Fleet, template: Template) -> pb.TemplateCoverage:
    targets = rollout.find_targets(fleet, template, template.serving)
    warm = union(it.workers for it in variants.assign(fleet, template, template.serving))
    return pb.TemplateCoverage(
        template_id=template.id,
        worker_count=len(targets),
        warm_worker_count=warm.intersection_cardinality(targets),
        is_failing=template.is_failing,
    )


def worst_first(row: pb.TemplateCoverage) -> tuple[bool, int, bool]:
    return bool(row.warm_worker_count), row.warm_worker_count - row.worker_count, not row.is_failing


def forecast(
    fleet: Fleet, template: Template, removed: Slots, dropped: Offers
) -> pb.TemplateImpact | None:
    """Return the effect of removing these workers and offers, or None if there is none."""
    scope = variants.find_scope(fleet, template, template.serving) & fleet.workers.ready
    assigned = variants.assign(fleet, template, template.serving)
    before = union(it.workers for it in assigned) & scope
    after = union(
        variants.find_readers(fleet, it.variant, before - removed).workers
        & workers_of(fleet.runtimes.for_restore(it.variant.stamp.runtime).offers - dropped)
        for it in assigned
    )
    remaining = rollout.find_targets(fleet, template, template.serving) - removed - dropped
    impact = pb.TemplateImpact(
        is_interrupted=bool(remaining) and not after,
        template_id=template.id,
        workers_before=len(before),
        workers_after=len(after),
    )
    return impact if after != before else None


def _describe_no_targets(template: Template) -> str:
    where = f'pool "{template.pool}"' if template.pool else "the fleet"
    spec, needs = template.wanted.spec, [f"takes {class_of(template.wanted)} snapshots"]
    needs += ["allows its mounts"] if spec.mounts else []
    needs += ["offers virtual GPUs"] if spec.resources.gpu_virtualized else []
    return f"{where} has no READY rewarm-worker that {' and '.join(needs)}"
