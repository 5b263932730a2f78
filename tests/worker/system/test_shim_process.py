import asyncio

import pytest

from rewarm.errors import FailedPrecondition
from rewarm_worker.system.shim_process import ShimProcess


@pytest.mark.usefixtures("runsc")
async def test_a_kill_reaches_a_command_that_has_yet_to_start(tmp_path):
    process = ShimProcess(tmp_path)
    starting = asyncio.create_task(process.start(["sleep", "20"], ()))
    await asyncio.sleep(0)
    starting.cancel()
    await asyncio.wait([starting])
    await process.kill()
    await process.wait()
    assert process.exit_code == 137


async def test_a_binary_that_is_no_shim_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("rewarm_worker.guest.find_init_binary", lambda: "/bin/false")
    with pytest.raises(FailedPrecondition, match="/bin/false exited with 1"):
        await ShimProcess(tmp_path).start(["true"], ())
