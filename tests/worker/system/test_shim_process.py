import asyncio

import pytest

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
