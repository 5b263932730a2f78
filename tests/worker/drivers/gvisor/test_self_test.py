"""The self-test that the gVisor driver runs at startup."""

import asyncio

import pytest

from rewarm_worker.drivers.gvisor.driver import GvisorDriver
from rewarm_worker.images.cache import ImageCache
from rewarm_worker.settings import Settings
from rewarm_worker.system.disk import Disk
from rewarm_worker.system.host import probe_host


@pytest.mark.usefixtures("root")
async def test_a_cancelled_self_test_ends_at_once_and_cleans_up(runsc, tmp_path):
    settings, place = Settings(sandbox_class="gvisor"), tmp_path / "trial"
    images = ImageCache(tmp_path / "images", 0, Disk(tmp_path))
    driver = GvisorDriver(settings, probe_host(), tmp_path, tmp_path / "host", images)
    attempt = asyncio.create_task(driver.fingerprint())
    while not any(place.glob("*/alive")):  # noqa: ASYNC110
        await asyncio.sleep(0)
    # The self-test's command would otherwise run for five minutes.
    async with asyncio.timeout(60):
        attempt.cancel()
        await asyncio.wait([attempt])
    assert list(place.iterdir()) == []
