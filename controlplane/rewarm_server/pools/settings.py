"""Stores a pool's settings, and describes a pool for the API."""

import copy

from rewarm import v1 as pb
from rewarm._values.text import format_list
from rewarm.errors import FailedPrecondition
from rewarm_server.fleet import keys
from rewarm_server.fleet.bitmaps import union
from rewarm_server.fleet.state import Fleet
from rewarm_server.store.edit import Edit


def apply(fleet: Fleet, requested: pb.Pool) -> Edit:
    pool = copy.copy(requested)
    pool.worker_count = pool.ready_worker_count = 0
    index = fleet.runtimes
    of_other_class = union(
        index.by_runtime[runtime.id]
        for runtime in index.by_id.values()
        if pool.sandbox_class not in ("", runtime.sandbox_class)
    )
    if misfits := fleet.workers.by_pool.of(pool.name) & of_other_class:
        names = format_list(fleet.workers.sample_ids(misfits, len(misfits)), 5)
        raise FailedPrecondition(
            "POOL_CLASS_MISMATCH",
            f'pool "{pool.name}" cannot be of class {pool.sandbox_class} while these workers have '
            f"runtimes of another: {names}",
        )
    key = keys.POOLS + pool.name
    edit = Edit(key, keys.mark("pool", pool.name)) if pool.sandbox_class else Edit(key)
    return edit if pool == fleet.pools.get(pool.name) else edit.put(key, pool)


def describe(fleet: Fleet, name: str) -> pb.Pool:
    pool = copy.copy(fleet.pools.get(name, pb.Pool(name=name)))
    members = fleet.workers.by_pool.of(name)
    pool.worker_count = len(members)
    pool.ready_worker_count = members.intersection_cardinality(fleet.workers.ready)
    return pool
