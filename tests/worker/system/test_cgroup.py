from rewarm import v1 as pb
from rewarm_worker.system.cgroup import Cgroup


def test_cgroups_version_2_get_their_own_files(tmp_path):
    (tmp_path / "cgroup.controllers").touch()
    Cgroup("a", tmp_path).create(pb.Resources(cpu_millis=250, memory_bytes=4096))
    written = {path.name: path.read_text() for path in (tmp_path / "rewarm-a").iterdir()}
    assert written == {"cpu.max": "25000 100000", "memory.max": "4096"}
