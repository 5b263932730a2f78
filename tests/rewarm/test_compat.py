import doctest

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rewarm import compat
from rewarm import v1 as pb
from tests.support.builders import runtime


def v1(sandbox_class="gvisor", schema="v1", name="", **attributes):
    return compat.build(sandbox_class, schema, attributes, name=name)


NO_COMPAT = pb.SandboxRuntime(sandbox_class="gvisor")
CASES = {
    "equal": (v1(a="1", b="2"), v1(a="1", b="2"), None),
    "order does not count": (v1(a="1", b="2"), v1(b="2", a="1"), None),
    "name does not count": (v1(name="x", a="1"), v1(name="y", a="1"), None),
    "class": (v1(a="1"), v1("microvm", a="1"), "SANDBOX_CLASS"),
    "schema": (v1(a="1"), v1(schema="v3", a="1"), "SCHEMA_VERSION"),
    "empty schema on one side": (v1(schema="", a="1"), v1(a="1"), "SCHEMA_VERSION"),
    "empty schema on both": (v1(schema="", a="1"), v1(schema="", a="1"), "SCHEMA_VERSION"),
    "no compat on the snapshot": (NO_COMPAT, v1(a="1"), "SCHEMA_VERSION"),
    "no compat on the worker": (v1(a="1"), NO_COMPAT, "SCHEMA_VERSION"),
    "no compat on both": (NO_COMPAT, NO_COMPAT, "SCHEMA_VERSION"),
    "an extra key": (v1(a="1"), v1(a="1", b="2"), "ATTRIBUTE"),
    "a missing key": (v1(a="1", b="2"), v1(a="1"), "ATTRIBUTE"),
    "a value": (v1(a="1"), v1(a="2"), "ATTRIBUTE"),
    "values are opaque": (v1(a="X"), v1(a="x"), "ATTRIBUTE"),
    "x86_64 is amd64": (v1(architecture="x86_64"), v1(architecture="amd64"), None),
    "aarch64 is arm64": (v1(architecture="arm64"), v1(architecture="aarch64"), None),
    "architectures": (v1(architecture="x86_64"), v1(architecture="aarch64"), "ATTRIBUTE"),
    "v1 features are opaque": (v1(cpu_features="a"), v1(cpu_features="a,b"), "ATTRIBUTE"),
    "so are an unknown schema's": (
        v1(schema="v9", cpu_features="a,b"),
        v1(schema="v9", cpu_features="b,a"),
        "ATTRIBUTE",
    ),
    "an unknown schema can match": (v1(schema="v9", a="1"), v1(schema="v9", a="1"), None),
    "v2 subset": (runtime("avx"), runtime("avx,avx2"), None),
    "v2 superset": (runtime("avx,avx2"), runtime("avx"), "CPU_FEATURES"),
    "v2 overlap": (runtime("avx,mpx"), runtime("avx,sha_ni"), "CPU_FEATURES"),
    "v2 compares names, not text": (runtime("avx"), runtime("avx2"), "CPU_FEATURES"),
    "v2 spelling": (runtime(" AVX2 ,,avx\tavx\n"), runtime("avx,avx2"), None),
    "v2 other keys are exact": (runtime(build="old"), runtime("avx,avx2"), "ATTRIBUTE"),
    "v2 an extra key": (runtime(), runtime(platform="kvm"), "ATTRIBUTE"),
}


@pytest.mark.parametrize(("snapshot", "worker", "reason"), CASES.values(), ids=CASES)
def test_runtimes_match_or_give_the_reason(snapshot, worker, reason):
    assert compat.matches(snapshot, worker) is (reason is None)
    mismatch = compat.mismatch(snapshot, worker)
    assert (mismatch and pb.RejectionReason.Name(mismatch.reason)) == (
        reason and f"REJECTION_REASON_{reason}"
    )


def test_a_mismatch_names_the_attribute_and_both_values():
    mismatch = compat.mismatch(runtime(build="old"), runtime(build="new"))
    assert mismatch.detail == 'gvisor_asset_hash: the snapshot has "old", the worker has "new"'


@pytest.mark.parametrize("other", [[], [("a", "1")]])
def test_repeated_entries_are_a_mismatch_and_no_crash(other):
    twice, once = (compat.build("gvisor", "v1", pairs) for pairs in ([("a", "1")] * 2, other))
    assert compat.mismatch(twice, once).attribute == compat.mismatch(once, twice).attribute == "a"


def test_normalising_folds_only_the_architecture_and_cpu_features():
    messy = compat.build(
        "gvisor", "v2", {"z": " A ", "cpu_features": "B a,,b", "architecture": "x86_64"}
    )
    clean = compat.build(
        "gvisor", "v2", {"architecture": "amd64", "cpu_features": "a,b", "z": " A "}
    )
    assert compat.normalise(messy) == clean


def test_runtime_ids_never_change():
    # Snapshots are stored under these ids.
    assert compat.runtime_id(runtime(name="ignored")) == "93a2551c47b6948c618d"


def test_the_default_wins_a_tie():
    wide, wider = runtime("avx,a"), runtime("avx,a,b")
    worker = pb.Worker(default_runtime=wide, restorable_runtimes=[wider])
    assert compat.matching_runtime(runtime("avx"), worker) == wide
    assert compat.matching_runtime(runtime("b"), worker) == wider
    assert compat.matching_runtime(runtime("c"), worker) is None


@given(st.dictionaries(st.sampled_from(["architecture", "cpu_features", "x"]), st.text()))
def test_normalising_twice_changes_nothing(attributes):
    once = compat.normalise(compat.build("gvisor", "v2", attributes))
    assert compat.normalise(once) == once


def test_the_docstrings_example_runs():
    assert doctest.testmod(compat) == (0, 5)
