"""The status page's query string, and the links that carry it from page to page."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any
from urllib.parse import urlencode

from rewarm._values.text import format_enum, quote
from rewarm.errors import InvalidArgument
from rewarm_server import validation

_FREE_TEXT = "after", "metadata"


@dataclass(frozen=True)
class Params:
    """Each page reads the parameters that apply to it. Page numbers count from 1."""

    namespace: str = ""
    id: str = ""
    """A page's one worker or sandbox. In a list, the start of the ids to show."""
    pool: str = ""
    runtime: str = ""
    worker: str = ""
    sandbox: str = ""
    state: str = ""
    kind: str = ""
    metadata: str = ""
    after: str = ""
    """The key after which a list goes on."""
    pools_page: int = 1
    templates_page: int = 1
    groups_page: int = 1
    runtimes_page: int = 1
    sandboxes_page: int = 1
    zones_page: int = 1

    @classmethod
    def parse(cls, query: Mapping[str, str]) -> "Params":
        given = (field.name for field in fields(cls) if field.name in query)
        return cls(**{key: _parse_value(key, query[key].strip()) for key in given})

    def link(self, **changes: str | int) -> str:
        """Return a link to the same page with these changes."""
        values = asdict(self) | changes
        changed = (field.name for field in fields(self) if values[field.name] != field.default)
        return "?" + urlencode({name: values[name] for name in changed})

    def to(self, page: str, **values: str) -> str:
        """Return a link to another page. Links are relative, so they work under a prefix."""
        return page + Params(self.namespace).link(**values).removesuffix("?")


def parse_enum(key: str, word: str, kind: Any) -> int:
    """Return the value of an enum's word, such as "ready", or 0 if the word is empty."""
    values: dict[str, int] = {format_enum(kind, value): value for value in kind.values()[1:]}
    if word and word not in values:
        raise InvalidArgument.of([(key, f"{quote(word)} is not one of {', '.join(values)}")])
    return values.get(word, 0)


def _parse_value(key: str, value: str) -> Any:
    if key.endswith("_page"):
        if value.isdecimal() and len(value) < 10 and int(value):
            return int(value)
        raise InvalidArgument.of([(key, f"{quote(value)} is not a page number")])
    if key not in _FREE_TEXT:
        return value and validation.check_id(key, value)
    if not value.isprintable():
        raise InvalidArgument.of([(key, f"{quote(value)} has a control character")])
    return value
