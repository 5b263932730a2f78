"""A stop that comes while a shim is still starting, before it has said what it runs."""

import asyncio
import contextlib

import pytest

from rewarm_worker.accounts.inventory import RunscRoot
from rewarm_worker.disk import Disk
from rewarm_worker.drivers import cgroup
from rewarm_worker.drivers.gvisor import Gvisor
from rewarm_worker.drivers.images import Images
from rewarm_worker.probe import host, runtimes, trial
from rewarm_worker.probe import runsc as builds
from rewarm_worker.sandboxes.supervised import Supervised


async def cancelled(task):
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task


@pytest.mark.usefixtures("runsc")
async def test_a_kill_reaches_a_command_that_has_yet_to_start(tmp_path):
    process = Supervised(tmp_path)
    starting = asyncio.create_task(process.start(["sleep", "20"], ()))
    await asyncio.sleep(0)
    await cancelled(starting)
    await process.kill()
    await process.ended()
    assert process.exit_code == 137


@pytest.mark.usefixtures("root")
async def test_a_worker_that_is_stopped_in_its_trial_does_not_sit_that_out(runsc, tmp_path):
    build, place = builds.probe(None), tmp_path / "trial"
    images = Images(tmp_path / "images", 0, Disk(tmp_path))
    driver = Gvisor([build], RunscRoot(tmp_path), images, await cgroup.why_unusable())
    (offer, *_) = runtimes.gvisor(host.probe(), [build], None, frozenset())
    attempt = asyncio.create_task(trial.attempt(driver, offer, place))
    while not any(place.glob("*/alive")):  # noqa: ASYNC110
        await asyncio.sleep(0)
    # The trial's own command would run for five minutes.
    async with asyncio.timeout(60):
        await cancelled(attempt)
    assert list(place.iterdir()) == []
