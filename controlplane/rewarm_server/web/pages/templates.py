"""Templates, each with its variant for each runtime."""

from collections.abc import Iterator

from rewarm_server.fleet.templates import Template
from rewarm_server.templates import status
from rewarm_server.time_slicing import collect_in_slices
from rewarm_server.web import paging
from rewarm_server.web.visit import Context, Visit

TEMPLATES_PER_PAGE = 10
VARIANTS_PER_TEMPLATE = 8


async def load(visit: Visit) -> Context:
    fleet, params, by_id = visit.fleet, visit.params, visit.fleet.templates.by_id

    def ids_after(after: str) -> Iterator[str]:
        return by_id.irange(after, inclusive=(False, True))

    def read(after: str) -> Iterator[tuple[str, Template | None]]:
        for template_id in paging.with_prefix(params.id, ids_after, after):
            template = by_id[template_id]
            runtime_ids = (entry.variant.runtime_id for entry in template.record.variants)
            matches = not params.runtime or params.runtime in runtime_ids
            yield template_id, template if matches else None

    found = await paging.search(read, params.after, TEMPLATES_PER_PAGE)
    described = (visit.redacted(status.describe(fleet, template)) for template in found.items)
    return {
        "found": paging.Found(await collect_in_slices(described), found.after),
        "max_variants": VARIANTS_PER_TEMPLATE,
    }
