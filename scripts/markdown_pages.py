"""Renders and writes the generated pages of the docs."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from generate import ROOT


def render_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (headers, *rows)]
    head, *body = (f"| {line} |" for line in lines)
    return "\n".join([head, "|---" * len(headers) + "|", *body])


def write_pages(pages: Mapping[Path, str | None], *, check: bool) -> None:
    """Write the pages that have changed, and delete those that are None. `check` only compares."""
    stale = {
        path: text
        for path, text in sorted(pages.items())
        if text != (path.read_text("utf-8") if path.exists() else None)
    }
    if check and stale:
        names = ", ".join(str(path.relative_to(ROOT)) for path in stale)
        sys.exit(f"generated docs are out of date ({names}): run `make generate`")
    for path, text in stale.items():
        if text is None:
            path.unlink()
        else:
            path.parent.mkdir(exist_ok=True)
            path.write_text(text, "utf-8")
