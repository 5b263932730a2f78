"""Recent events."""

from collections.abc import Callable, Iterator

from rewarm import v1 as pb
from rewarm_server.web import paging
from rewarm_server.web.params import parse_enum
from rewarm_server.web.visit import Context, Visit


async def load(visit: Visit) -> Context:
    params = visit.params
    kind = parse_enum("kind", params.kind, pb.EventKind)

    def matches(event: pb.Event) -> bool:
        return (
            kind in (0, event.kind)
            and params.pool in ("", event.pool)
            and params.worker in ("", event.worker_id)
            and params.sandbox in ("", event.sandbox_id)
        )

    return {"found": await find(visit, matches, params.after)}


async def find(
    visit: Visit, matches: Callable[[pb.Event], bool], before: str = ""
) -> paging.Found[pb.Event]:
    """Return a page of events, the newest first. The history is bounded, so all is searched."""

    def read(before: str) -> Iterator[tuple[str, pb.Event | None]]:
        for name, event in visit.fleet.history.newest_first(before):
            yield name, visit.redacted(event) if matches(event) else None

    return await paging.search(read, before)
