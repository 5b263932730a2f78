"""What a worker offers, given its self-test, its spec versions and its CPU mask."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import pytest

from rewarm import compat
from rewarm import v1 as pb
from rewarm.errors import SetupError
from rewarm_worker.driver import BindMount, RootFs, SandboxConfig
from rewarm_worker.drivers.gvisor import oci, runtimes
from rewarm_worker.drivers.gvisor.builds import Runsc
from rewarm_worker.system import host
from tests.conftest import require_program
from tests.support.builders import count_rejections, refused
from tests.support.sandboxes import NEW_RUNSC, wait_for_count

CPU = host.Cpu("", "", "", frozenset({"avx", "sse", "cpuid_fault"}))
HOST = host.Host("x86_64", "6", CPU, 1000, 2**30)
HOST_WITHOUT_CPUID_FAULT = replace(HOST, cpu=replace(CPU, features=CPU.features - {"cpuid_fault"}))
BUILD = Runsc(
    Path("runsc"),
    "20250901",
    "new",
    "systrap",
    frozenset({"avx", "sse", "ipt"}),
    True,
    True,
    True,
)


def test_a_released_spec_version_never_changes():
    spec = pb.SandboxSpec(command=["a"], shm_size_bytes=1)
    config = SandboxConfig(
        folder=Path("/f"),
        sandbox_id="box",
        spec=spec,
        root=RootFs(Path("/r")),
        env={"A": "1"},
        init_command=["init"],
        binds=[BindMount(Path("/s"), "/t")],
        network_namespace=Path("/n"),
    )
    digests = {
        version: hashlib.sha256(
            json.dumps(
                [build_spec(config, each) for each in (True, False)], sort_keys=True
            ).encode()
        ).hexdigest()[:12]
        for version, build_spec in oci.SPEC_BUILDERS.items()
    }
    assert digests == {"1": "8a44d8fc413b", "2": "4e9af44525fe"}


def test_earlier_spec_versions_stay_restorable(monkeypatch):
    builds = [BUILD, replace(BUILD, digest="old")]
    before = runtimes.list_offers(HOST, builds, None, frozenset())
    monkeypatch.setitem(oci.SPEC_BUILDERS, "3", oci.SPEC_BUILDERS["1"])
    after = runtimes.list_offers(HOST, builds, None, frozenset())
    assert compat.Runtime.from_proto(after[0].runtime).attribute("spec_version") == "3"
    assert all(each in after[1:] for each in before)


def test_a_mask_limits_the_default_runtime_and_keeps_the_unmasked_one_restorable():
    masked, whole, _ = runtimes.list_offers(HOST, [BUILD], None, frozenset({"sse"}))
    features = [compat.Runtime.from_proto(each.runtime).cpu_features for each in (masked, whole)]
    assert features == [{"sse"}, BUILD.cpu_features]
    assert masked.cpu_mask == "sse"
    assert whole.cpu_mask == ""


@pytest.mark.parametrize(
    ("machine", "build", "cause"),
    [
        (HOST, replace(BUILD, cpu_features=frozenset()), "20250820 or later"),
        (replace(HOST, architecture="aarch64"), BUILD, "needs x86-64"),
        (HOST, replace(BUILD, cpu_features=frozenset({"avx"})), "lacks: sse"),
        (HOST_WITHOUT_CPUID_FAULT, BUILD, "cannot hide avx.*ipt.*no cpuid_fault"),
    ],
)
def test_a_mask_that_cannot_be_enforced_is_refused(machine, build, cause):
    with pytest.raises(SetupError, match=cause):
        runtimes.list_offers(machine, [build], None, frozenset({"sse"}))


def test_a_mask_that_hides_nothing_needs_no_cpuid_fault():
    masked, *_ = runtimes.list_offers(HOST_WITHOUT_CPUID_FAULT, [BUILD], None, BUILD.cpu_features)
    assert masked.cpu_mask == "avx,ipt,sse"


def test_a_worker_that_cannot_restore_takes_cold_starts_only(client, new_worker, create, tmp_path):
    wrapper = tmp_path / "runsc"
    refusal = 'case "$*" in *" restore "*) echo no restores here >&2; exit 128;; esac'
    wrapper.write_text(f'#!/bin/sh\n{refusal}\nexec {require_program(NEW_RUNSC)} "$@"\n')
    wrapper.chmod(0o755)
    worker = new_worker(runsc=str(wrapper))
    assert "no restores here" in client.get_worker(worker_id="w1").worker.cold_only_reason
    assert "taking cold starts only" in worker.log
    wait_for_count(client, create().sandbox_id)
    with refused("FAILED_PRECONDITION", "COLD_ONLY"):
        client.checkpoint_sandbox(sandbox_id="box", snapshot_id="s")
    client.create_snapshot(snapshot_id="s", worker_id="w1")
    response = client.find_restore_candidates(snapshot_id="s")
    assert count_rejections(response.rejections) == {"COLD_ONLY": 1}
    assert client.get_coverage().stranded_count == 1
    assert client.reserve(
        sandbox_id="b", snapshot_id="s", allow_cold_start=True
    ).reservation.cold_reason


def test_a_limit_that_cannot_be_enforced_is_refused(client, new_worker, create, store_flags):
    hidden = (
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o ro none /sys/fs/cgroup && exec "$@"',
        "sh",
    )
    new_worker("unlimited", *store_flags, prefix=hidden)
    with refused("FAILED_PRECONDITION", "LIMIT_NOT_ENFORCEABLE"):
        create()
    assert "not enforced" in create(resources={}).warnings[0]

    new_worker("limited", *store_flags)
    create("small", worker_id="limited")
    client.checkpoint_sandbox(sandbox_id="small", snapshot_id="s")
    with refused("FAILED_PRECONDITION", "LIMIT_NOT_ENFORCEABLE"):
        client.create_sandbox(sandbox_id="copy", snapshot_id="s", worker_id="unlimited")
