"""Reading a shim's log across rotations."""

import os

from rewarm_worker.system import logs as log_files
from rewarm_worker.system.shim_process import ShimProcess

MIB = 2**20


async def test_a_reader_that_falls_behind_is_told_how_much_it_has_lost(tmp_path):
    os.mkfifo(tmp_path / "go")
    script = f"printf first; cat go; head -c {100 * MIB} /dev/zero; printf last >&2; exit 7"
    await (process := ShimProcess(tmp_path)).start(["sh", "-c", script], ())
    following = log_files.read(tmp_path, lambda: process.is_alive)
    assert (await anext(following)).stdout == b"first"
    (tmp_path / "go").write_text("")
    await process.wait()

    rest = [(it.lost_bytes, len(it.stdout), it.stderr) async for it in following]
    lost, kept, errors = zip(*rest, strict=True)
    assert 30 * MIB < sum(lost) == 100 * MIB - sum(kept)
    assert b"".join(errors) == b"last"
    assert process.exit_code == 7
