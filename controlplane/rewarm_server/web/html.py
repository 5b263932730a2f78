"""Renders the status page's HTML, in which users' text stays text."""

import base64
import hashlib
import re
import time
from functools import partial

import jinja2
from google.protobuf.timestamp_pb2 import Timestamp
from markupsafe import Markup

from rewarm import v1 as pb
from rewarm._values import text, units
from rewarm.errors import RewarmError
from rewarm_server.sandboxes import records
from rewarm_server.scheduling import rejections
from rewarm_server.web.visit import Context, Visit

_DIGEST = re.compile("([0-9a-f]{8})[0-9a-f]{32,}")
# A worker may report any time, and gmtime raises on one that is too far off.
_END_OF_9999 = 253_402_300_799


def render(page: str, visit: Visit, other_namespaces: list[str], context: Context) -> str:
    return _templates.get_template(f"{page}.html").render(
        context,
        page=page,
        params=visit.params,
        name=visit.namespace.name,
        other_namespaces=other_namespaces,
        now=Timestamp(seconds=int(time.time())),
        runtime_name=visit.runtime_name,
        find_sandbox=partial(records.get, visit.fleet),
        evacuation_count=len(visit.fleet.evacuations),
    )


def render_error(error: RewarmError, request_id: str, *, is_from_link: bool) -> str:
    template = _templates.get_template("error.html")
    return template.render(error=error, request_id=request_id, is_from_link=is_from_link)


def compile_templates() -> None:
    """Compile the templates at start-up, since compiling blocks the event loop."""
    for name in _templates.list_templates(["html"]):
        _templates.get_template(name)


def _format_time(value: Timestamp) -> str:
    utc = time.gmtime(min(max(value.seconds, 0), _END_OF_9999))
    return time.strftime("%Y-%m-%d %H:%M:%S", utc)


def _abbreviate(detail: str) -> str:
    """Shorten a rejection's detail. Digests are abbreviated, unless two would look the same."""
    prefixes = _DIGEST.findall(detail)
    abbreviated = _DIGEST.sub(r"\1…", detail) if len(set(prefixes)) == len(prefixes) else detail
    return text.shorten(abbreviated, 300)


def _escape_unprintable(value: object) -> object:
    """Escape characters that could reorder or hide nearby text. HTML escaping leaves them."""
    return text.printable(value) if type(value) is str else value


_loader = jinja2.PackageLoader(__package__)
_templates = jinja2.Environment(
    loader=_loader,
    autoescape=True,
    finalize=_escape_unprintable,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= {
    "number": "{:,}".format,
    "count_of": text.count,
    "shorten": text.shorten,
    "abbreviate": _abbreviate,
    "bytes": units.format_bytes,
    "word": rejections.reason_name,
    "cpus": units.format_cpus,
    "enum": lambda value, kind: text.format_enum(kind, value),
    "time": _format_time,
}
_templates.globals["pb"] = pb
_STYLE = _loader.get_source(_templates, "style.css")[0]
_templates.globals["style"] = Markup(_STYLE)
_STYLE_DIGEST = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
HEADERS = {
    # The only image is an empty icon, which stops browsers from requesting /favicon.ico.
    "Content-Security-Policy": f"default-src 'none'; style-src 'sha256-{_STYLE_DIGEST}'; "
    "img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
