"""Finds the pages that a snapshot shares with its base. Every call here blocks.

A snapshot's files are one sequence of 4 KiB pages. Pages are matched by digest and not by position,
since they move within a file from one checkpoint to the next.
"""

import heapq
import mmap
import os
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from rewarm_worker.v1 import File

PAGE_BYTES = 4096
DIGEST_BYTES = 16
# An object holds 4 MiB. Larger ones transfer no faster, and take more memory.
OBJECT_PAGES = 1024
OBJECT_BYTES = OBJECT_PAGES * PAGE_BYTES
# This is 512 GiB, whose digests and index take 5 GiB of a worker's memory.
MAX_PAGES = 2**27
_RUN = struct.Struct("<III")
RUN_BYTES = _RUN.size


class Run(NamedTuple):
    """A snapshot's `length` pages from `page` on are a layer's pages from `source` on."""

    page: int
    source: int
    length: int


class PagedFiles:
    """A folder's files as one sequence of pages. Zeros fill the last page of each file.

    A thread outlives a cancelled call, so each read and write opens descriptors of its own.
    """

    def __init__(self, folder: Path, files: Iterable[File]) -> None:
        self.page_count = 0
        self._files: list[tuple[Path, int, int]] = []
        for file in files:
            self._files.append((folder / file.name, self.page_count * PAGE_BYTES, file.size_bytes))
            self.page_count += -(-file.size_bytes // PAGE_BYTES)

    def create(self) -> None:
        for path, _, size in self._files:
            with path.open("wb") as stream:
                # Writing to reserved blocks is faster than to a hole.
                if size:
                    os.posix_fallocate(stream.fileno(), 0, size)

    def gather(self, runs: bytes) -> bytearray:
        """Return the pages of one object, given its runs from `split_by_object`."""
        content = bytearray(count_pages(runs) * PAGE_BYTES)
        for descriptor, offset, span in self._spans(runs, os.O_RDONLY):
            if os.preadv(descriptor, [piece := memoryview(content)[span]], offset) < len(piece):
                raise OSError("a file of the snapshot is shorter than its manifest says")
        return content

    def scatter(self, runs: bytes, content: bytes | bytearray) -> None:
        """Write the pages of one object to their places."""
        for descriptor, offset, span in self._spans(runs, os.O_WRONLY):
            piece = memoryview(content)[span]
            while piece:
                written = os.pwrite(descriptor, piece, offset)
                piece, offset = piece[written:], offset + written

    def scatter_from(self, base: "PagedFiles", number: int, runs: bytes) -> None:
        """Copy the pages of one object from a base's files, in the kernel."""
        for path, file_start, size in base._files:
            # Where the file starts, counted from the start of the object.
            origin = file_start - number * OBJECT_BYTES
            if origin >= OBJECT_BYTES or origin + size <= 0:
                continue
            with path.open("rb", buffering=0) as source:
                for descriptor, offset, span in self._spans(runs, os.O_WRONLY):
                    start, end = max(span.start, origin), min(span.stop, origin + size)
                    os.lseek(descriptor, offset + start - span.start, os.SEEK_SET)
                    while start < end and (
                        sent := os.sendfile(
                            descriptor, source.fileno(), start - origin, end - start
                        )
                    ):
                        start += sent

    def read(self, first: int, length: int) -> bytearray:
        """Return up to `length` pages."""
        return self.gather(_RUN.pack(first, 0, max(0, min(length, self.page_count - first))))

    def read_object(self, number: int) -> bytearray:
        """Return the pages that this object has if the files are stored whole."""
        return self.read(number * OBJECT_PAGES, OBJECT_PAGES)

    def _spans(self, runs: bytes, flags: int) -> Iterator[tuple[int, int, slice]]:
        """Yield an open file, an offset in it, and the bytes of the object that belong there."""
        for path, file_start, size in self._files:
            descriptor = None
            try:
                for page, source, length in _RUN.iter_unpack(runs):
                    start = max(page * PAGE_BYTES, file_start)
                    end = min((page + length) * PAGE_BYTES, file_start + size)
                    if start < end:
                        descriptor = os.open(path, flags) if descriptor is None else descriptor
                        shift = (source - page) * PAGE_BYTES
                        yield descriptor, start - file_start, slice(start + shift, end + shift)
            finally:
                if descriptor is not None:
                    os.close(descriptor)


class PageIndex:
    """A base's pages by digest, in 24 bytes a page. A dict would take five times as much."""

    def __init__(self, digests: memoryview) -> None:
        self._digests = digests
        self.page_count = len(digests) // DIGEST_BYTES
        # An open-addressing table of page numbers plus one, in which 0 is a free slot.
        self._slots = allocate(4 * (2 * self.page_count + 1)).cast("I")
        for page in reversed(range(self.page_count)):
            self._slots[self._find_slot(_digest_at(digests, page))] = page + 1

    def has(self, page: int, content: memoryview) -> bool:
        """Return whether the base has this content at this page."""
        return digest_pages(content) == _digest_at(self._digests, page)

    def match(self, digests: memoryview) -> Iterator[Run]:
        """Yield, in order, the runs of these pages that the base has."""
        first = source = length = 0
        for page in range(len(digests) // DIGEST_BYTES):
            digest = _digest_at(digests, page)
            if length and digest == _digest_at(self._digests, source + length):
                length += 1
                continue
            if length:
                yield Run(first, source, length)
            first, source = page, self._slots[self._find_slot(digest)] - 1
            length = int(source >= 0)
        if length:
            yield Run(first, source, length)

    def _find_slot(self, digest: bytes) -> int:
        # Python's hash has a secret seed, so a sandbox cannot choose pages that share a slot.
        slot = hash(digest) % len(self._slots)
        while (entry := self._slots[slot]) and _digest_at(self._digests, entry - 1) != digest:
            slot = (slot + 1) % len(self._slots)
        return slot


def allocate(size: int) -> memoryview:
    """Return zeros that take memory only once written, and give it all back when freed.

    Once malloc has freed a large block, it keeps twice that size in reserve for each thread.
    """
    return memoryview(mmap.mmap(-1, size + 1, flags=mmap.MAP_PRIVATE))[:size]


def digest_pages(content: bytearray | memoryview) -> bytes:
    view, starts = memoryview(content), range(0, len(content), PAGE_BYTES)
    return b"".join([blake3(view[at : at + PAGE_BYTES]).digest(DIGEST_BYTES) for at in starts])


def count_objects(page_count: int) -> int:
    return -(-page_count // OBJECT_PAGES)


def count_pages(runs: bytes) -> int:
    return sum(length for _, _, length in _RUN.iter_unpack(runs))


def encode(runs: Iterable[Run]) -> bytes:
    encoded = bytearray()
    for run in runs:
        encoded += _RUN.pack(*run)
    return bytes(encoded)


def decode(encoded: bytes) -> Iterator[Run]:
    return map(Run._make, _RUN.iter_unpack(encoded))


def are_valid(encoded: bytes, page_count: int, base_page_count: int) -> bool:
    """Return whether the runs are in order, and within the snapshot and its base."""
    if len(encoded) % RUN_BYTES:
        return False
    end = 0
    for run in decode(encoded):
        if run.page < end or run.source + run.length > base_page_count:
            return False
        end = run.page + run.length
    return end <= page_count


def merge(*encoded: bytes) -> Iterator[Run]:
    """Yield the runs of several ordered lists in order, with those that adjoin as one."""
    first = source = length = 0
    for run in heapq.merge(*map(decode, encoded)):
        if (run.page, run.source) != (first + length, source + length):
            if length:
                yield Run(first, source, length)
            first, source, length = run.page, run.source, 0
        length += run.length
    if length:
        yield Run(first, source, length)


def remainder(shared: Iterable[Run], page_count: int) -> Iterator[Run]:
    """Yield the runs of the pages that are not shared. Their layer holds them in order."""
    page = source = 0
    for run in shared:
        if run.page > page:
            yield Run(page, source, run.page - page)
            source += run.page - page
        page = run.page + run.length
    if page_count > page:
        yield Run(page, source, page_count - page)


def split_by_object(runs: Iterable[Run]) -> dict[int, bytes]:
    """Return the encoded runs of each object, with sources that count from that object's start."""
    by_object = defaultdict[int, bytearray](bytearray)
    for page, source, length in runs:
        done = 0
        while done < length:
            number, first = divmod(source + done, OBJECT_PAGES)
            step = min(length - done, OBJECT_PAGES - first)
            by_object[number] += _RUN.pack(page + done, first, step)
            done += step
    return {number: bytes(by_object.pop(number)) for number in sorted(by_object)}


def _digest_at(digests: memoryview, page: int) -> bytes:
    return digests[page * DIGEST_BYTES : (page + 1) * DIGEST_BYTES].tobytes()
