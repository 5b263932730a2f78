"""`make lint` holds the protos to the promised image. These show that it can refuse."""

import shutil

import pytest

from scripts import generate

BREACHES = {
    # The API: a field's name, a field's type, an enum's value and an RPC.
    "rewarm/v1/worker.proto": ("string snapshot_store = 22", "string store = 22"),
    "rewarm/v1/resources.proto": ("int64 memory_bytes", "string memory_bytes"),
    "rewarm/v1/token.proto": ("ROLE_VIEWER = 2;", ""),
    "rewarm/v1/pool.proto": ("rpc DeletePool(", "rpc RemovePool("),
    # What the control plane asks of a worker, and what each of the two stores.
    "rewarm/host/v1/host.proto": ("service HostService", "service WorkerHostService"),
    "rewarm_server/v1/records.proto": ("bytes secret_digest = 2", "bytes secret_digest = 20"),
    "rewarm_worker/v1/records.proto": ("string boot_id = 9;", ""),
}


@pytest.fixture
def check(tmp_path):
    """Gives the complaint about the protos with these replacements."""

    def edited(edits):
        source = shutil.copytree(generate.ROOT / "proto", tmp_path / "proto")
        for name, (old, new) in edits.items():
            text = (source / name).read_text()
            assert old in text
            (source / name).write_text(text.replace(old, new, 1))
        generate.compile_protos(tmp_path, source)
        with pytest.raises(SystemExit) as refusal:
            generate.check_promises(tmp_path, generate.PROMISED.read_bytes())
        return str(refusal.value)

    return edited


def test_a_breaking_change_is_refused_in_every_package(check):
    complaint = check(BREACHES)
    assert [name for name in BREACHES if name not in complaint] == []


def test_an_addition_breaks_nothing_but_must_be_recorded(check):
    added = "message Drain {", "message Drain { string ticket = 99;"
    assert check({"rewarm/v1/worker.proto": added}).endswith("run `make promises`")
