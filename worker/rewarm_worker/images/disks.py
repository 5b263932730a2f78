"""Turns a root file system into a disk image, for a microVM.

A guest's memory records where each file lies on its disk, so a restore needs the very same bytes.
So the image replaces the original tree. It is the only file in a new tree, which is cached,
digested and stored like any other.
"""

import asyncio
import os
from pathlib import Path

from rewarm._system import commands
from rewarm.errors import FailedPrecondition
from rewarm_worker.system import disk

NAME = "rewarm-disk.ext4"
_BLOCK_BYTES, _INODE_BYTES = 4096, 256
_SPARE_BLOCKS, _SPARE_INODES = 512, 64
_BUILD_SECONDS = 3600
# The disk is read-only, so it needs no journal and never grows. Its digest replaces checksums.
_FEATURES = "none,extent,dir_index,dir_nlink,ext_attr,extra_isize,filetype,flex_bg,huge_file,"
_FEATURES += "large_file,sparse_super,64bit"


async def build(source: Path, tree: Path) -> None:
    """Create `tree`, with an image of the files in `source`."""
    blocks, inodes = await asyncio.to_thread(_measure, source)
    tree.mkdir()
    command: list[str | Path] = ["mke2fs", "-q", "-t", "ext4", "-O", _FEATURES, "-m", "0"]
    command += ["-b", str(_BLOCK_BYTES), "-I", str(_INODE_BYTES), "-N", str(inodes)]
    result = await commands.run([*command, "-d", source, tree / NAME, str(blocks)], _BUILD_SECONDS)
    if problem := result.describe_error("mke2fs"):
        disk.check_not_full(problem, "build the disk image")
        raise FailedPrecondition("HOST_UNFIT", f"cannot build the disk image: {problem}")


def _measure(source: Path) -> tuple[int, int]:
    """Return enough blocks and inodes for a tree. Blocks that stay unused take no space."""
    blocks, inodes = _SPARE_BLOCKS, _SPARE_INODES
    for parent, folders, names in os.walk(source):
        for name in (*folders, *names):
            info = Path(parent, name).lstat()
            # The extra block holds the entry, and any extended attributes.
            blocks += -(-info.st_size // _BLOCK_BYTES) + 1
            inodes += 1
    # Each group of blocks has bitmaps and a table of inodes, whose size is rounded.
    return blocks + blocks // 50 + inodes * _INODE_BYTES // _BLOCK_BYTES, inodes + blocks // 1000
