"""What every list shares: a table, --json and --watch."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Generic, NamedTuple, TypeVar

from cyclopts import Parameter

from rewarm.cli import output
from rewarm.cli.common import Common
from rewarm.cli.lazy import clients, errors
from rewarm.cli.output import Cell

if TYPE_CHECKING:
    from google.protobuf.message import Message

Item = TypeVar("Item", bound="Message")

PAGE_SIZE = 1000
_POLL_SECONDS = 1.0
# A list that is slow to fetch is fetched less often, so that a watch never keeps a server busy.
_REST_FACTOR = 5


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ListFlags(Common):
    watch: Annotated[bool, Parameter(alias="-w")] = False
    """Go on, and print each entry that is added, changed or removed, until Ctrl-C."""


class Update(NamedTuple, Generic[Item]):
    present: Sequence[Item]
    removed: Sequence[Item] | None = None
    """None if `present` is the whole list."""


@dataclass(frozen=True)
class Listing(Generic[Item]):
    field: str
    """Its key in JSON, as in the API's response."""
    headers: Sequence[str]
    row: Callable[[Item], Sequence[Cell]]
    key: Callable[[Item], Hashable]
    empty: str = ""
    only_grows: bool = False
    """An entry that drops out has merely become too old to list."""

    def show(self, flags: ListFlags, fetch: Callable[[clients.Client], Iterable[Item]]) -> None:
        if flags.watch:
            self.watch(flags, lambda client: polled(lambda: fetch(client)))
            return
        with flags.connect() as client:
            self.print(list(fetch(client)), json=flags.json)

    def print(self, items: Sequence[Item], *, json: bool = False) -> None:
        if json:
            output.as_json({self.field: items})
        else:
            output.table(self.headers, map(self.row, items), self.empty or f"No {self.field}.")

    def watch(
        self, flags: ListFlags, follow: Callable[[clients.Client], Iterator[Update[Item]]]
    ) -> None:
        """Once it has begun, it outlasts the server's restarts, and tells what it has missed."""
        import tenacity

        known: dict[Hashable, Item] = {}
        growing, has_begun, is_in_touch = _GrowingTable(("CHANGE", *self.headers)), False, False

        def attempt(client: clients.Client) -> None:
            nonlocal has_begun, is_in_touch
            for update in follow(client):
                changes = self.absorb(known, update)
                if flags.json:
                    for word, item in changes:
                        output.as_json({"change": word, "object": item}, one_line=True)
                elif changes:
                    growing.add([(word, *self.row(item)) for word, item in changes])
                elif not has_begun:
                    output.warn(self.empty or f"No {self.field} yet.")
                has_begun = is_in_touch = True

        def note_trouble(state: tenacity.RetryCallState) -> None:
            nonlocal is_in_touch
            if is_in_touch and state.outcome:
                output.warn(f"Trying again: {state.outcome.exception()}")
            is_in_touch = False

        with flags.connect() as client:
            tenacity.Retrying(
                retry=tenacity.retry_if_exception(lambda error: has_begun and _may_pass(error)),
                wait=tenacity.wait_fixed(_POLL_SECONDS),
                before_sleep=note_trouble,
            )(attempt, client)

    def absorb(self, known: dict[Hashable, Item], update: Update[Item]) -> list[tuple[str, Item]]:
        """Bring `known` up to date, and give what that took."""
        present, changes = {self.key(item): item for item in update.present}, []
        gone = known.keys() - present if update.removed is None else map(self.key, update.removed)
        for key in gone:
            if (item := known.pop(key, None)) is not None and not self.only_grows:
                changes.append(("removed", item))
        for key, item in present.items():
            if known.get(key) != item:
                changes.append(("changed" if key in known else "added", item))
        known |= present
        return changes


def polled(fetch: Callable[[], Iterable[Item]]) -> Iterator[Update[Item]]:
    while True:
        start = time.monotonic()
        items = list(fetch())
        took = time.monotonic() - start
        yield Update(items)
        time.sleep(max(_POLL_SECONDS, took * _REST_FACTOR))


def _may_pass(error: BaseException) -> bool:
    from rewarm.client.replicas import is_the_replicas_fault

    return isinstance(error, errors.Aborted) or is_the_replicas_fault(error)


class _GrowingTable:
    """Later rows keep to the columns of earlier ones."""

    def __init__(self, headers: Sequence[str]) -> None:
        self._unprinted: list[Sequence[Cell]] = [[output.Styled(each, "bold") for each in headers]]
        self._ruler = ["-" * len("removed"), *headers[1:]]

    def add(self, rows: Sequence[Sequence[Cell]]) -> None:
        every, self._unprinted = [self._ruler, *self._unprinted, *rows], []
        print("\n".join(output.lines(every)[1:]), flush=True)
        self._ruler = ["-" * width for width in output.widths(every)]
