"""One round of every fault of a real worker, and proof that the checker would have noticed."""

import signal

import pytest

from tests.chaos import stages
from tests.chaos.effort import shortfalls
from tests.chaos.real import checker, effort, faults, run
from tests.chaos.real.hosts import TERMS, Hosts
from tests.conftest import program

pytestmark = pytest.mark.usefixtures("runsc")


@pytest.mark.timeout(400)
async def test_real_workers_lose_no_work(tmp_path, rootfs):
    program("redis-server")
    history = await run.on_redis(tmp_path, rootfs, seed=1, seconds=0)
    assert checker.check(history) == []
    assert shortfalls(effort.tally(history)) == []


async def test_a_server_with_planted_bugs_is_caught(tmp_path, rootfs):
    bugs = {"stopped-runs", "newer-lost", "unrestorable"}

    async def freeze(this):
        await faults.absence(this, signal.SIGSTOP)

    async with (
        stages.embedded(tmp_path, bugs, TERMS, small_disk=False) as stage,
        Hosts(tmp_path / "hosts", stage.servers, rootfs).running() as hosts,
    ):
        history = await run.Run(stage, hosts, 1, 0, [freeze], patience=6).play(tmp_path)
    assert {each.kind for each in checker.check(history)} >= bugs
