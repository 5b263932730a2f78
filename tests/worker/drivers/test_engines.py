"""Which container engine a worker uses."""

from rewarm_worker.drivers.container.engine import find_engine


def test_a_worker_keeps_its_engine_when_another_is_installed(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("podman", "docker"):
        (tmp_path / name).touch(0o755)
    remembered = tmp_path / "engine"
    assert find_engine(None, remembered).name == "podman"
    remembered.write_text("docker")
    assert find_engine(None, remembered).name == "docker"
    assert find_engine("podman", remembered).name == "podman"
