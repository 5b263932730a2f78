"""What a worker derives from its settings."""

import pytest

from rewarm_worker.settings import Settings

MIB = 2**20


@pytest.mark.parametrize(
    ("host", "offered"), [(256, 128), (1024, 768), (10_240, 9216), (MIB, MIB - 16_384)]
)
def test_some_memory_is_reserved_for_the_host(host, offered):
    assert Settings(sandbox_class="gvisor").allocatable(1000, host * MIB) == (1000, offered * MIB)
