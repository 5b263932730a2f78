"""Which container engine a worker uses."""

from rewarm_worker.drivers.container.engine import find_engine


def test_a_worker_keeps_its_engine_when_another_is_installed(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("podman", "docker"):
        (tmp_path / name).touch(0o755)
    assert find_engine(None, last_used="").name == "podman"
    assert find_engine(None, last_used="docker").name == "docker"
    assert find_engine("podman", last_used="docker").name == "podman"
