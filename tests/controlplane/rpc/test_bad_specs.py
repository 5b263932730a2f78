import pytest

from tests.support.builders import refused, runtime

OK = {"rootfs": "/r", "command": ["a"]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({}, "spec: give a spec or a snapshot_id"),
        ({"spec": {}}, "spec: give either image or rootfs"),
        ({"spec": OK | {"image": "a"}}, "spec: give either"),
        ({"spec": {"rootfs": "/r"}}, "spec.command"),
        ({"spec": OK | {"command": [""]}}, "spec.command[0]"),
        ({"spec": OK | {"command": ["a", "\0"]}}, "spec.command[1]"),
        ({"spec": OK | {"command": ["a" * 100_000] * 11}}, "1 MiB"),
        ({"spec": {"image": "--flag"}}, "spec.image"),
        ({"spec": OK | {"rootfs": "relative"}}, "spec.rootfs"),
        ({"spec": OK | {"env": {"KEY=hunter2": ""}}}, "spec.env"),
        ({"spec": OK | {"env": {"KEY": "hunter2\0"}}}, "spec.env.KEY"),
        ({"spec": OK | {"mounts": [{"source": "/a/../b", "target": "/t"}]}}, "mounts[0].source"),
        ({"spec": OK | {"mounts": [{"source": "/a", "target": "//"}]}}, "mounts[0].target"),
        ({"spec": OK | {"mounts": [{"source": "/a", "target": "/proc/x"}]}}, "mounts[0].target"),
        ({"spec": OK | {"ports": [0]}}, "spec.ports[0]"),
        ({"spec": OK | {"egress": {"allow": ["example.com"]}}}, "spec.egress.allow[0]"),
        ({"spec": OK | {"egress": {"deny": ["10.0.0.0/8", "::/0"]}}}, "spec.egress.deny[1]"),
        ({"spec": OK | {"egress": {"allow": ["10.1.2.3/8"]}}}, "as in 10.0.0.0/8"),
        ({"spec": OK | {"egress": {"deny": ["10.0.0.1"] * 257}}}, "256"),
        ({"snapshot_id": "s", "spec": {"egress": {"deny": [""]}}}, "spec.egress.deny[0]"),
        ({"spec": OK | {"resources": {"memory_bytes": 512}}}, "memory_bytes"),
        ({"spec": OK | {"resources": {"gpu_count": 1, "gpu_virtualized": True}}}, "gpu_type"),
        ({"snapshot_id": "s", "spec": OK}, "spec.rootfs: comes from the snapshot"),
        ({"snapshot_id": "s", "spec": {"resources": {"gpu_count": 1}}}, "gpu_count"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_spec_is_refused_by_name(client, fields, named):
    with refused("INVALID_ARGUMENT") as caught:
        client.create_sandbox(sandbox_id="box", **fields)
    assert named in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_what_rewarm_does_not_run_says_so(client):
    client.create_snapshot(snapshot_id="vm", runtime=runtime(sandbox_class="microvm"))
    client.create_snapshot(snapshot_id="foreign", runtime=runtime(), location="s3://elsewhere")
    for fields, reason in (
        ({"spec": OK | {"sandbox_class": "microvm"}}, "CLASS_DOES_NOT_RUN"),
        ({"snapshot_id": "vm"}, "CLASS_DOES_NOT_RUN"),
        ({"snapshot_id": "foreign"}, "SNAPSHOT_HAS_NO_FILES"),
    ):
        with refused("FAILED_PRECONDITION", reason):
            client.create_sandbox(sandbox_id="box", **fields)
