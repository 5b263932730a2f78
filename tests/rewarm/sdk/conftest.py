import os

import pytest

import rewarm


@pytest.fixture
def connected(cluster, monkeypatch):
    """Point the SDK's default connection at the cluster, and clear that afterwards."""
    for name in [name for name in os.environ if name.startswith("REWARM_")]:
        monkeypatch.delenv(name)
    for name, value in cluster.settings.items():
        monkeypatch.setenv(name, value)
    yield cluster
    cluster.clear()


@pytest.fixture
def box(connected, rootfs):
    return rewarm.Sandbox.create(rootfs=rootfs)
