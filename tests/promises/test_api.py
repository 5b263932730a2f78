"""`make lint` compares the protos with the release's. These tests show what it refuses."""

import shutil

import pytest

from scripts import generate

BREAKING_EDITS = {
    # The API: a field's name, a field's type, an enum value and an RPC.
    "rewarm/v1/worker.proto": ("string snapshot_store = 22", "string store = 22"),
    "rewarm/v1/resources.proto": ("int64 memory_bytes", "string memory_bytes"),
    "rewarm/v1/token.proto": ("ROLE_VIEWER = 2;", ""),
    "rewarm/v1/pool.proto": ("rpc DeletePool(", "rpc RemovePool("),
    # The server's calls to workers, and the records that each of the two stores.
    "rewarm/host/v1/host.proto": ("service HostService", "service WorkerHostService"),
    "rewarm_server/v1/records.proto": ("bytes secret_digest = 2", "bytes secret_digest = 20"),
    "rewarm_worker/v1/records.proto": ("string boot_id = 9;", ""),
}


def check_edited_protos(edits, work):
    source = shutil.copytree(generate.ROOT / "proto", work / "proto")
    for name, (old, new) in edits.items():
        text = (source / name).read_text()
        assert old in text
        (source / name).write_text(text.replace(old, new, 1))
    generate.compile_protos(work, source)
    generate.check_compatible(work)


def test_a_breaking_change_is_refused_in_every_package(tmp_path):
    with pytest.raises(SystemExit) as refusal:
        check_edited_protos(BREAKING_EDITS, tmp_path)
    assert [name for name in BREAKING_EDITS if name not in str(refusal.value)] == []


def test_an_addition_is_accepted(tmp_path):
    addition = "message Drain {", "message Drain { string ticket = 99;"
    check_edited_protos({"rewarm/v1/worker.proto": addition}, tmp_path)
