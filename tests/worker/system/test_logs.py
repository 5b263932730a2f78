"""Reading a shim's log across rotations."""

import os

from rewarm_worker.system import logs as log_files
from rewarm_worker.system import shim


async def test_a_reader_that_falls_behind_is_told_how_much_it_has_lost(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shim, "LOG_BYTES", 10)
    log, (pipe, command), is_running = shim.Log(), os.pipe(), True

    def write(*lines):
        for line in lines:
            os.write(command, line)
            log.copy(pipe, 1)

    write(b"first line")
    following = log_files.read(tmp_path, lambda: is_running)
    assert (await anext(following)).stdout == b"first line"
    write(b"lost", b"lost too", b"third line", b"last")
    is_running = False
    rest = [piece.lost_bytes or piece.stdout async for piece in following]
    assert rest == [12, b"third line", b"last"]
