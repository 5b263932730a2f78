"""What every list shares: a table, --json and --watch."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING, Annotated, Any, Generic, NamedTuple, TypeVar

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
_POLL_BACKOFF_FACTOR = 5


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ListFlags(Common):
    watch: Annotated[bool, Parameter(alias="-w")] = False
    """Keep running, and print each entry that is added, changed or removed, until Ctrl-C."""


class Update(NamedTuple, Generic[Item]):
    present: Sequence[Item]
    removed: Sequence[Item] | None = None
    """The removed entries, or None if `present` is the whole list."""


@dataclass(frozen=True)
class Listing(Generic[Item]):
    """How to print one kind of entry: as a table, as JSON, or as a stream of changes."""

    field: str
    """The list's key in JSON, as in the API's response."""
    headers: Sequence[str]
    row: Callable[[Item], Sequence[Cell]]
    key: Callable[[Item], Hashable]
    empty: str = ""
    append_only: bool = False
    """If set, a watch reports no removals: entries leave the list only by getting too old."""

    def show(self, flags: ListFlags, fetch: Callable[[clients.Client], Iterable[Item]]) -> None:
        if flags.watch:
            self.watch(flags, lambda client: poll(lambda: fetch(client)))
            return
        client = flags.connect()
        self.print(fetch(client), json=flags.json)

    def print(self, items: Iterable[Item], *, json: bool = False) -> None:
        if json:
            output.print_json({self.field: list(items)})
        else:
            output.table(self.headers, self._rows(iter(items)), self.empty or f"No {self.field}.")

    def _rows(self, items: Iterator[Item]) -> Iterator[Sequence[Cell]]:
        """Build each page's rows in a thread, while the server builds the next page."""
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as thread:
            pages = iter(lambda: list(islice(items, PAGE_SIZE)), [])
            return chain.from_iterable(thread.map(lambda page: [*map(self.row, page)], pages))

    def print_one(self, response: Message, item: Item, *, json: bool) -> None:
        values = zip(map(str.lower, self.headers), self.row(item), strict=True)
        output.details(response, values, json=json)

    def watch(
        self, flags: ListFlags, follow: Callable[[clients.Client], Iterator[Update[Item]]]
    ) -> None:
        """Print changes until interrupted. After an outage, reconnect and print what was missed."""
        import tenacity

        entries: dict[Hashable, Item] = {}
        table = _StreamingTable(("CHANGE", *self.headers))
        has_started = is_connected = False

        def attempt(client: clients.Client) -> None:
            nonlocal has_started, is_connected
            for update in follow(client):
                changes = self.apply_update(entries, update)
                if flags.json:
                    for change, item in changes:
                        output.print_json({"change": change, "object": item}, one_line=True)
                elif changes:
                    table.add([(change, *self.row(item)) for change, item in changes])
                elif not has_started:
                    output.warn(self.empty or f"No {self.field} yet.")
                has_started = is_connected = True

        def warn_once(state: tenacity.RetryCallState) -> None:
            nonlocal is_connected
            if is_connected and state.outcome:
                output.warn(f"Trying again: {state.outcome.exception()}")
            is_connected = False

        client = flags.connect()
        tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: has_started and _is_transient(error)),
            wait=tenacity.wait_fixed(_POLL_SECONDS),
            before_sleep=warn_once,
        )(attempt, client)

    def apply_update(
        self, entries: dict[Hashable, Item], update: Update[Item]
    ) -> list[tuple[str, Item]]:
        """Apply an update to `entries`, and return the changes."""
        present, changes = {self.key(item): item for item in update.present}, []
        keys = entries.keys() - present if update.removed is None else map(self.key, update.removed)
        for key in keys:
            if (item := entries.pop(key, None)) is not None and not self.append_only:
                changes.append(("removed", item))
        for key, item in present.items():
            if entries.get(key) != item:
                changes.append(("changed" if key in entries else "added", item))
        entries |= present
        return changes


def poll(fetch: Callable[[], Iterable[Item]]) -> Iterator[Update[Item]]:
    """Yield the whole list again and again, for an RPC that has no watch stream."""
    while True:
        start = time.monotonic()
        items = list(fetch())
        elapsed = time.monotonic() - start
        yield Update(items)
        time.sleep(max(_POLL_SECONDS, elapsed * _POLL_BACKOFF_FACTOR))


def follow_stream(
    stream: Iterator[Any], get_item: Callable[[Any], Item], is_listed: Callable[[Item], bool]
) -> Iterator[Update[Item]]:
    """Yield the initial list of a Watch RPC as one update, and then an update for each change."""
    initial = list[Item]()
    for message in stream:
        items = (get_item(change) for change in message.changes if not change.deleted)
        initial += filter(is_listed, items)
        if message.synced:
            break
    yield Update(initial)
    for message in stream:
        for change in message.changes:
            item = get_item(change)
            yield (
                Update([item], []) if is_listed(item) and not change.deleted else Update([], [item])
            )


def _is_transient(error: BaseException) -> bool:
    from rewarm.client.replicas import is_retryable

    return isinstance(error, errors.Aborted) or is_retryable(error)


class _StreamingTable:
    """A table that is printed in batches. Later rows align with earlier ones."""

    def __init__(self, headers: Sequence[str]) -> None:
        self._unprinted: list[Sequence[Cell]] = [output.header_row(headers)]
        self._ruler = ["-" * len("removed"), *headers[1:]]

    def add(self, rows: Sequence[Sequence[Cell]]) -> None:
        batch, self._unprinted = [self._ruler, *self._unprinted, *rows], []
        print("\n".join(output.format_rows(batch)[1:]), flush=True)
        self._ruler = ["-" * width for width in output.column_widths(batch)]
