"""Short ways to say a runtime, a worker and an expected error."""

import contextlib

import pytest

from rewarm import RewarmError, compat
from rewarm import v1 as pb

GIB = 2**30


def runtime(features="avx", build="new", sandbox_class="gvisor", name="", **more):
    attributes = {"architecture": "amd64", "cpu_features": features, "gvisor_asset_hash": build}
    return compat.build(sandbox_class, "v2", attributes | more, name=name)


def worker(worker_id="w1", default=None, restorable=(), **fields):
    return pb.RegisterWorkerRequest(
        worker_id=worker_id,
        default_runtime=default or runtime(),
        restorable_runtimes=restorable,
        **{"capacity": {"cpu_millis": 4000, "memory_bytes": 8 * GIB}} | fields,
    )


def hosting(store="", store_id=""):
    """The fields that make a worker a rewarm-worker. It has no address, so it is never called."""
    access = {"secret": "not-a-secret-" * 3, "certificate": "none"}
    return {"host_access": access | {"snapshot_store": store, "snapshot_store_id": store_id}}


def location(store, snapshot_id, namespace="default"):
    """Where rewarm-worker would keep that snapshot."""
    return f"{store or 'local:'}/{namespace}/{snapshot_id}/b3-{'0' * 32}"


def sandbox(sandbox_id, runtime_id="", **resources):
    return pb.ReportedSandbox(sandbox_id=sandbox_id, runtime_id=runtime_id, resources=resources)


def candidates(client, need=None, **fields):
    """The sorted ids of all candidates."""
    if "snapshot_id" not in fields:
        fields["runtime"] = need or runtime()
    answer = client.find_restore_candidates(limit=1000, **fields)
    return sorted(candidate.worker_id for candidate in answer.candidates)


def reasons(rejections):
    """How many workers each reason has."""
    counts = {}
    for each in rejections:
        name = pb.RejectionReason.Name(each.reason).removeprefix("REJECTION_REASON_")
        counts[name] = counts.get(name, 0) + each.worker_count
    return counts


def states(client):
    return {
        each.worker_id: pb.WorkerState.Name(each.state).removeprefix("WORKER_STATE_")
        for each in client.iter_workers(page_size=1000)
    }


@contextlib.contextmanager
def refused(code, reason=None):
    with pytest.raises(RewarmError) as caught:
        yield caught
    assert caught.value.code.name == code, caught.value
    assert reason in (None, caught.value.reason), caught.value


def outcome(call, *args, **fields):
    """The name of a call's status code."""
    try:
        call(*args, **fields)
    except RewarmError as error:
        return error.code.name
    return "OK"
