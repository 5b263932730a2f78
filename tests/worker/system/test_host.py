import pytest

from rewarm_worker.system import host

X86 = """processor : 0
vendor_id : GenuineIntel
cpu family : 6
model : 85
model name : Xeon
stepping : 4
flags : avx avx512f sse
vmx flags : ept

processor : 1
flags : avx sse
"""
ARM = """Features : fp asimd
CPU implementer : 0x41
CPU variant : 0x1
CPU part : 0xd40
CPU revision : 1
"""


def test_x86_cpuinfo_yields_the_features_that_all_cores_have():
    assert host.parse_cpuinfo(X86) == host.Cpu("GenuineIntel", "6/85/4", "Xeon", {"avx", "sse"})


def test_arm_cpuinfo_is_parsed():
    assert host.parse_cpuinfo(ARM) == host.Cpu(
        "0x41", "0xd40/0x1/1", "0xd40/0x1/1", {"fp", "asimd"}
    )


V2 = "0::/pod/worker", "1 0 0:1 / {root} rw - cgroup2 none rw"
V1 = (
    "4:memory:/pod/worker\n2:cpu,cpuacct:/pod/worker\n1:cpuset:/\n0::/",
    "1 0 0:1 /pod {root}/mem rw shared:1 - cgroup none rw,memory\n"
    "2 0 0:2 / {root}/cpu rw - cgroup none rw,cpu,cpuacct",
)


@pytest.mark.parametrize(
    ("layout", "limits", "expected"),
    [
        (V2, {"pod/worker/cpu.max": "max 100000", "pod/worker/memory.max": "max"}, (None, None)),
        (V2, {"pod/worker/cpu.max": "50000 100000", "pod/worker/memory.max": "4096"}, (500, 4096)),
        (
            V2,
            {"pod/cpu.max": "1500 1000", "pod/memory.max": "1", "pod/worker/memory.max": "9"},
            (1500, 1),
        ),
        (V1, {"cpu/pod/cpu.cfs_quota_us": "-1", "cpu/pod/cpu.cfs_period_us": "1000"}, (None, None)),
        (
            V1,
            {
                "cpu/pod/cpu.cfs_quota_us": "2000",
                "cpu/pod/cpu.cfs_period_us": "1000",
                "mem/worker/memory.limit_in_bytes": "8192",
            },
            (2000, 8192),
        ),
    ],
)
def test_the_tightest_cgroup_limit_applies(tmp_path, layout, limits, expected):
    proc = {"proc/self/cgroup": layout[0], "proc/self/mountinfo": layout[1].format(root=tmp_path)}
    for name, text in (proc | limits).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    cpu_millis, memory_bytes = expected
    assert host.cpu_millis_limit(tmp_path / "proc") == cpu_millis
    assert host.memory_limit(tmp_path / "proc") == memory_bytes
