import pytest

from rewarm._system import locks
from rewarm.errors import SetupError


def test_a_lock_refuses_a_second_owner_until_it_is_released(tmp_path):
    path = tmp_path / "daemon.lock"
    for _ in range(2):
        with (
            locks.acquire(path, "not released"),
            pytest.raises(SetupError, match="in use"),
            locks.acquire(path, "in use"),
        ):
            pass
