"""The status page: what it is asked for, what it shows, and its HTML."""

import base64
import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from datetime import UTC, datetime
from typing import Generic, TypeVar
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup
from sortedcontainers import SortedList

from rewarm._values import text, units
from rewarm.compat import Runtime
from rewarm.errors import InvalidArgument, RewarmError
from rewarm_server import validation
from rewarm_server.fleet.state import Fleet
from rewarm_server.fleet.worker_index import LOST_IN_MASS_LOSS
from rewarm_server.operations.context import Namespace
from rewarm_server.planning import summary
from rewarm_server.rpc import redaction
from rewarm_server.scheduling import rejections
from rewarm_server.time_slicing import TimeSlicer
from rewarm_server.web import grid
from rewarm_server.web.coverage_cache import Count

POOLS, GROUPS, RUNTIMES = 10, 25, 6
"""On one page."""

_DIGEST = re.compile("([0-9a-f]{8})[0-9a-f]{32,}")

T = TypeVar("T")


@dataclass(frozen=True)
class Wanted:
    """The page's query string. Pages count from 1."""

    namespace: str = ""
    pool: str = ""
    runtime: str = ""
    pools_page: int = 1
    groups_page: int = 1
    runtimes_page: int = 1

    @classmethod
    def parse(cls, query: Mapping[str, str]) -> "Wanted":
        def name(key: str) -> str:
            given = query.get(key, "").strip()
            return given and validation.check_id(key, given)

        def page(key: str) -> int:
            given = query.get(key, "1")
            if not (given.isdecimal() and len(given) < 10 and int(given)):
                raise InvalidArgument.of([(key, f"{text.quote(given)} is not a page's number")])
            return int(given)

        return cls(
            namespace=name("namespace"),
            pool=name("pool"),
            runtime=name("runtime"),
            pools_page=page("pools_page"),
            groups_page=page("groups_page"),
            runtimes_page=page("runtimes_page"),
        )

    def link(self, **changes: str | int) -> str:
        """Relative, so that it works behind a proxy's prefix."""
        values = asdict(self) | changes
        changed = (each.name for each in fields(self) if values[each.name] != each.default)
        return "?" + urlencode({name: values[name] for name in changed})


class Part(Generic[T]):
    """One page of a list. A list can shrink, so a page beyond its end is the last one."""

    def __init__(self, everything: Sequence[T], number: int, size: int) -> None:
        self.total = len(everything)
        self.pages = max(1, math.ceil(self.total / size))
        self.number = min(number, self.pages)
        self.start = (self.number - 1) * size
        self.shown = everything[self.start : self.start + size]


async def status(
    namespace: Namespace,
    count: Count,
    wanted: Wanted,
    other_namespaces: Sequence[str],
    *,
    is_viewer: bool,
) -> str:
    fleet, slicer = await namespace.mirror.latest(), TimeSlicer()
    needed = [each for each in count.runtimes if each.counts.runtime.id.startswith(wanted.runtime)]
    columns = Part(needed, wanted.runtimes_page, RUNTIMES)
    focus = needed[0].counts.runtime if wanted.runtime and len(needed) == 1 else None
    groups = Part(await grid.groups(fleet, wanted.pool, focus, slicer), wanted.groups_page, GROUPS)
    needs = [await grid.column(fleet, each.counts, slicer) for each in columns.shown]
    rows = [await grid.row(fleet, group, needs, slicer) for group in groups.shown]
    if is_viewer:
        for rejection in (each for row in rows for cell in row.cells for each in cell.against):
            redaction.redact(rejection)
    pools = Part(await _pools(fleet, slicer), wanted.pools_page, POOLS)
    await slicer.pause()
    return _templates.get_template("status.html").render(
        wanted=wanted,
        name=namespace.name,
        other_namespaces=other_namespaces,
        now=datetime.now(UTC),
        count=count,
        fleet=fleet,
        total=summary.tally(fleet, fleet.workers.everyone),
        is_purge_paused=LOST_IN_MASS_LOSS in fleet.workers.by_status,
        pools=pools,
        tallies=[
            summary.tally(fleet, fleet.workers.by_pool.of(each), each) for each in pools.shown
        ],
        columns=columns,
        names={each.runtime.id: _name(fleet, each.runtime) for each in needs},
        focus=focus,
        groups=groups,
        rows=rows,
    )


def compile_templates() -> None:
    """Before any call waits, since this cannot pause."""
    for name in _templates.list_templates(["html"]):
        _templates.get_template(name)


def refusal(error: RewarmError, request_id: str) -> str:
    return _templates.get_template("refusal.html").render(error=error, request_id=request_id)


async def _pools(fleet: Fleet, slicer: TimeSlicer) -> list[str]:
    ranked: SortedList[tuple[tuple[int, int], str]] = SortedList()
    for pool in list(fleet.workers.by_pool):
        await slicer.pause()
        ranked.add((summary.worst_first(fleet, fleet.workers.by_pool.of(pool)), pool))
    return [pool for _, pool in ranked]


def _name(fleet: Fleet, runtime: Runtime) -> str:
    """The counts of snapshots hold no names, but a worker with the same runtime may have one."""
    for worker in fleet.workers.among(fleet.runtimes.offering.of(runtime.id)):
        return next(each.name for each in worker.runtimes if each.runtime == runtime)
    return ""


def _brief(detail: str) -> str:
    """A reason for a cell, with its digests cut short, unless two would then look alike."""
    starts = _DIGEST.findall(detail)
    cut = _DIGEST.sub(r"\1…", detail) if len(set(starts)) == len(starts) else detail
    return text.shorten(cut, 300)


def _as_text(value: object) -> object:
    """Escaping stops markup. This stops what would reorder or hide the text around it."""
    return text.printable(value) if type(value) is str else value


_loader = jinja2.PackageLoader(__package__)
_templates = jinja2.Environment(
    loader=_loader,
    autoescape=True,
    finalize=_as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= {
    "number": "{:,}".format,
    "of": text.count,
    "shorten": text.shorten,
    "brief": _brief,
    "bytes": units.format_bytes,
    "word": rejections.word,
}
_STYLE = _loader.get_source(_templates, "style.css")[0]
_templates.globals["style"] = Markup(_STYLE)
_STYLE_DIGEST = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
HEADERS = {
    # The one image is an empty icon, without which a browser would ask for its own.
    "Content-Security-Policy": f"default-src 'none'; style-src 'sha256-{_STYLE_DIGEST}'; "
    "img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
