"""The parts of the status page. Each is a function that loads the data for an HTML template."""

from collections.abc import Awaitable, Callable

from rewarm_server.web.pages import (
    evacuations,
    events,
    overview,
    plan,
    sandboxes,
    templates,
    workers,
    zones,
)
from rewarm_server.web.visit import Context, Visit

# The key is the page's path, and the name of its HTML template. The overview's path is empty.
PAGES: dict[str, Callable[[Visit], Awaitable[Context]]] = {
    "overview": overview.load,
    "workers": workers.load_list,
    "worker": workers.load_one,
    "sandboxes": sandboxes.load_list,
    "sandbox": sandboxes.load_one,
    "templates": templates.load,
    "evacuations": evacuations.load,
    "zones": zones.load,
    "events": events.load,
    "plan": plan.load,
}
