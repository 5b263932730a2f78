"""Runs one round of every fault of a real worker, and shows that the checker detects bugs."""

import signal

import pytest

from tests.chaos import deployments
from tests.chaos.minimums import shortfalls
from tests.chaos.real import checker, faults, minimums, run
from tests.chaos.real.fleet import LEASE_FLAGS, RealFleet
from tests.conftest import require_program

pytestmark = pytest.mark.usefixtures("runsc")


@pytest.mark.timeout(900)
async def test_real_workers_lose_no_work(tmp_path, rootfs):
    require_program("redis-server")
    history = await run.on_redis(tmp_path, rootfs, seed=1, seconds=0)
    assert checker.check(history) == []
    assert shortfalls(minimums.tally(history)) == []


async def test_a_server_with_planted_bugs_is_caught(tmp_path, rootfs):
    bugs = {"stopped-runs", "newer-lost", "unrestorable"}

    async def freeze(act):
        await faults.long_outage(act, signal.SIGSTOP)

    async with (
        deployments.embedded(tmp_path, bugs, LEASE_FLAGS, small_disk=False) as deployment,
        RealFleet(tmp_path / "hosts", deployment.servers, rootfs).running() as fleet,
    ):
        history = await run.Run(deployment, fleet, 1, 0, [freeze], timeout=6).play(tmp_path)
    assert {violation.kind for violation in checker.check(history)} >= bugs
