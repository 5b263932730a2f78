"""The zones of virtual GPUs, as Thunder last listed them. A page view never calls Thunder."""

from rewarm_server.fleet import zone_capacity
from rewarm_server.time_slicing import collect_in_slices
from rewarm_server.web.paging import Page
from rewarm_server.web.visit import Context, Visit


async def load(visit: Visit) -> Context:
    fleet = visit.fleet
    zones = sorted((entry.zone for entry in fleet.thunder.zones.values()), key=lambda it: it.name)
    page = Page(zones, visit.params.zones_page)
    rows = ((zone, zone_capacity.describe(fleet, zone.zone_id)) for zone in page.shown)
    return {
        "has_thunder": fleet.zones is not None,
        "impaired_count": len(fleet.thunder.impaired),
        "zones": page,
        "rows": await collect_in_slices(rows),
    }
