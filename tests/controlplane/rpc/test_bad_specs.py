import pytest

from tests.support.builders import refused, runtime

VALID = {"rootfs": "/r", "command": ["a"]}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "spec: give a spec, a snapshot_id or a template_id"),
        ({"spec": {}}, "spec: give either image or rootfs"),
        ({"spec": VALID | {"image": "a"}}, "spec: give either"),
        ({"spec": {"rootfs": "/r"}}, "spec.command"),
        ({"spec": VALID | {"command": [""]}}, "spec.command[0]"),
        ({"spec": VALID | {"command": ["a", "\0"]}}, "spec.command[1]"),
        ({"spec": VALID | {"command": ["a" * 100_000] * 11}}, "1 MiB"),
        ({"spec": {"image": "--flag"}}, "spec.image"),
        ({"spec": VALID | {"rootfs": "relative"}}, "spec.rootfs"),
        ({"spec": VALID | {"env": {"KEY=hunter2": ""}}}, "spec.env"),
        ({"spec": VALID | {"env": {"KEY": "hunter2\0"}}}, "spec.env.KEY"),
        ({"spec": VALID | {"mounts": [{"source": "/a/../b", "target": "/t"}]}}, "mounts[0].source"),
        ({"spec": VALID | {"mounts": [{"source": "/a", "target": "//"}]}}, "mounts[0].target"),
        ({"spec": VALID | {"mounts": [{"source": "/a", "target": "/proc/x"}]}}, "mounts[0].target"),
        ({"spec": VALID | {"ports": [0]}}, "spec.ports[0]"),
        ({"spec": VALID | {"egress": {"allow": ["example.com"]}}}, "spec.egress.allow[0]"),
        ({"spec": VALID | {"egress": {"deny": ["10.0.0.0/8", "::/0"]}}}, "spec.egress.deny[1]"),
        ({"spec": VALID | {"egress": {"allow": ["10.1.2.3/8"]}}}, "as in 10.0.0.0/8"),
        ({"spec": VALID | {"egress": {"deny": ["10.0.0.1"] * 257}}}, "256"),
        ({"snapshot_id": "s", "spec": {"egress": {"deny": [""]}}}, "spec.egress.deny[0]"),
        ({"spec": VALID | {"resources": {"memory_bytes": 512}}}, "memory_bytes"),
        ({"spec": VALID | {"resources": {"gpu_count": 1, "gpu_virtualized": True}}}, "gpu_type"),
        ({"snapshot_id": "s", "spec": VALID}, "spec.rootfs: comes from the snapshot"),
        ({"snapshot_id": "s", "spec": {"resources": {"gpu_count": 1}}}, "gpu_count"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_for_a_bad_spec_names_the_field_but_no_secret(client, fields, expected):
    with refused("INVALID_ARGUMENT") as caught:
        client.create_sandbox(sandbox_id="box", **fields)
    assert expected in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_a_foreign_snapshot_is_refused(client):
    client.create_snapshot(snapshot_id="vm", runtime=runtime(sandbox_class="microvm"))
    client.create_snapshot(snapshot_id="foreign", runtime=runtime(), location="s3://elsewhere")
    for snapshot_id in ("vm", "foreign"):
        with refused("FAILED_PRECONDITION", "SNAPSHOT_HAS_NO_FILES"):
            client.create_sandbox(sandbox_id="box", snapshot_id=snapshot_id)
