"""Digests, copies and archives of a root file system."""

import os

import pytest

from rewarm_worker.images import trees

CHANGES = {
    "content": lambda folder: (folder / "file").write_text("another"),
    "mode": lambda folder: (folder / "file").chmod(0o4755),
    "owner": lambda folder: os.chown(folder / "file", 7, 7),
    "time": lambda folder: os.utime(folder / "file", (0, 0)),
    "empty file": lambda folder: (folder / "empty").unlink(),
    "empty folder": lambda folder: (folder / "app").mkdir(),
}


@pytest.mark.parametrize("change", CHANGES)
async def test_a_change_shows_in_the_digest_and_survives_a_copy_and_an_archive(
    sample_tree, tmp_path, root, change
):
    before = trees.digest(sample_tree)
    CHANGES[change](sample_tree / "a folder")
    await trees.copy(sample_tree, tmp_path / "copy")
    await trees.pack(tmp_path / "copy", tmp_path / "archive")
    assert await trees.unpack(tmp_path / "archive", tmp_path / "unpacked")
    assert before != trees.digest(sample_tree) == trees.digest(tmp_path / "unpacked")
