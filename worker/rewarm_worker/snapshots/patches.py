"""Stores a page that has barely changed as its XOR with the base's page. Every call here blocks.

A little work changes a few bytes in each of many pages, such as Python's reference counts. The XOR
of such a page is nearly all zeros, so it compresses to almost nothing.
"""

import contextlib
import operator
from array import array
from bisect import bisect

from rewarm_worker.snapshots import pages
from rewarm_worker.snapshots.pages import PAGE_BYTES, PagedFiles, PageIndex, Run

# Patching is slower than compressing, and the sandbox is paused meanwhile. This is 64 MiB.
_MAX_OBJECTS = 16
# Of a page's 512 words, 31 are compared. An odd step avoids aligning with a struct's size.
_SAMPLE_STEP, _MIN_EQUAL_SAMPLES = 17, 20


class Patcher:
    """Patches a delta's objects against a cached copy of the base, in any order."""

    def __init__(self, cached_base: PagedFiles, index: PageIndex, shared: bytes) -> None:
        self._cached_base = cached_base
        self._index = index
        # A changed page has most likely moved as far as the shared run before it.
        self._starts = array("q", (run.page for run in pages.decode(shared)))
        self._shifts = array("q", [0])
        self._shifts.extend(run.source - run.page for run in pages.decode(shared))
        self._patched: dict[int, bytes] = {}

    @property
    def patched_runs(self) -> bytes:
        """The base page of each patched page, as encoded runs of one page."""
        return b"".join(runs for _, runs in sorted(self._patched.items()))

    def patch(self, number: int, runs: bytes, content: bytearray) -> bytes | bytearray:
        """Return one object of the delta, with a patch in place of each page that has one."""
        if number >= _MAX_OBJECTS:
            return content
        mask, patched = bytearray(len(content)), []
        # The copy can be evicted at any time. The remaining pages are then stored as they are.
        with contextlib.suppress(OSError):
            for run in pages.decode(runs):
                first = run.page + self._shifts[bisect(self._starts, run.page)]
                earlier = memoryview(self._cached_base.read(first, run.length))
                for step in range(len(earlier) // PAGE_BYTES):
                    old, place = earlier[_span(step)], _span(run.source + step)
                    is_similar = _are_similar(old, memoryview(content)[place])
                    # Nothing else has checked the copy, which may be damaged.
                    if is_similar and self._index.has(first + step, old):
                        mask[place] = old
                        patched.append(Run(run.page + step, first + step, 1))
        self._patched[number] = pages.encode(patched)
        return xor(content, mask)


def xor(content: bytes | bytearray, mask: bytearray) -> bytearray:
    """XOR page by page, since one huge integer takes twice as long, and blocks other threads."""
    result, zeros = bytearray(content), bytes(PAGE_BYTES)
    for span in map(_span, range(len(mask) // PAGE_BYTES)):
        if (page := mask[span]) != zeros:
            combined = int.from_bytes(page, "little") ^ int.from_bytes(content[span], "little")
            result[span] = combined.to_bytes(PAGE_BYTES, "little")
    return result


def _are_similar(one: memoryview, other: memoryview) -> bool:
    samples = (page.cast("Q")[::_SAMPLE_STEP].tolist() for page in (one, other))
    return bool(sum(map(operator.eq, *samples)) >= _MIN_EQUAL_SAMPLES)


def _span(page: int) -> slice:
    return slice(page * PAGE_BYTES, (page + 1) * PAGE_BYTES)
