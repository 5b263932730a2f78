"""Builders for requests, and helpers that summarise responses and errors."""

import contextlib

import pytest

from rewarm import RewarmError, compat
from rewarm import v1 as pb

GIB = 2**30


def runtime(features="avx", build="new", sandbox_class="gvisor", name="", **extra):
    attributes = {"architecture": "amd64", "cpu_features": features, "gvisor_asset_hash": build}
    return compat.build(sandbox_class, "v2", attributes | extra, name=name)


def worker(worker_id="w1", default=None, restorable=(), **fields):
    return pb.RegisterWorkerRequest(
        worker_id=worker_id,
        default_runtime=default or runtime(),
        restorable_runtimes=restorable,
        **{"capacity": {"cpu_millis": 4000, "memory_bytes": 8 * GIB}} | fields,
    )


def host_access_fields(store="", store_id=""):
    """Return the fields that mark a worker as a rewarm-worker, without an address to call."""
    access = {"secret": "not-a-secret-" * 3, "certificate": "none"}
    return {"host_access": access | {"snapshot_store": store, "snapshot_store_id": store_id}}


def snapshot_location(store, snapshot_id, namespace="default"):
    """Return the location that rewarm-worker would give this snapshot."""
    return f"{store or 'local:'}/{namespace}/{snapshot_id}/b3-{'0' * 32}"


def sandbox(sandbox_id, runtime_id="", **resources):
    return pb.ReportedSandbox(sandbox_id=sandbox_id, runtime_id=runtime_id, resources=resources)


def candidate_ids(client, need=None, **fields):
    """Return the sorted ids of all restore candidates."""
    if "snapshot_id" not in fields:
        fields["runtime"] = need or runtime()
    response = client.find_restore_candidates(limit=1000, **fields)
    return sorted(candidate.worker_id for candidate in response.candidates)


def count_rejections(rejections):
    """Count the rejected workers by reason."""
    counts = {}
    for rejection in rejections:
        name = pb.RejectionReason.Name(rejection.reason).removeprefix("REJECTION_REASON_")
        counts[name] = counts.get(name, 0) + rejection.worker_count
    return counts


def worker_states(client):
    """Return each worker's state, by its id."""
    return {
        entry.worker_id: pb.WorkerState.Name(entry.state).removeprefix("WORKER_STATE_")
        for entry in client.iter_workers(page_size=1000)
    }


@contextlib.contextmanager
def refused(code, reason=None):
    """Assert that the block raises an error with this status code and reason."""
    with pytest.raises(RewarmError) as caught:
        yield caught
    assert caught.value.code.name == code, caught.value
    assert reason in (None, caught.value.reason), caught.value


def status_of(call, *args, **fields):
    """Make a call, and return the name of its status code."""
    try:
        call(*args, **fields)
    except RewarmError as error:
        return error.code.name
    return "OK"
