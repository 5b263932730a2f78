"""Measures a replica's memory and start with many suspended sandboxes."""

import time
from pathlib import Path

from benchmarks import fleet
from benchmarks.figures import Figures
from rewarm import compat
from rewarm import v1 as pb
from rewarm._values.times import timestamp
from rewarm_server.fleet import keys
from rewarm_server.sandboxes import suspensions
from rewarm_server.store.base import Transaction
from rewarm_server.store.redis import RedisStore
from rewarm_server.v1.records_pb2 import SandboxRecord
from tests.support.processes import Redis, Server

COUNTS = 0, 50_000, 500_000
_BATCH = 1000
_RUNTIME_ID = compat.runtime_id(fleet.RUNTIMES[0])


def build_record(number: int) -> Transaction:
    """Build the record of a user's sandbox that has been resumed before, with two metadata keys."""
    sandbox_id, token, now = f"sandbox-{number:012x}", f"{number:016x}", timestamp(time.time())
    snapshot_id = suspensions.new_snapshot_id(sandbox_id, token)
    sandbox = pb.Sandbox(
        sandbox_id=sandbox_id,
        worker_id=f"worker-{number % 1000}",
        state=pb.SANDBOX_STATE_SUSPENDED,
        state_reason="it was suspended since it was idle",
        start=pb.START_KIND_WARM,
        runtime_id=_RUNTIME_ID,
        resources={"cpu_millis": 500, "memory_bytes": 2**29},
        source=f"docker.io/library/python@sha256:{'0' * 64}",
        command_line="python kernel.py",
        create_time=now,
        launch_id=token,
        uid=token,
        generation=2,
        metadata={"user": f"user-{number}", "app": "notebooks"},
        lifecycle={"idle_timeout": {"seconds": 300}},
        resumed_snapshot_id=snapshot_id,
        handover={
            "snapshot_id": snapshot_id,
            "location": f"s3://snapshots/default/{snapshot_id}/b3-{number:032x}",
            "is_suspend": True,
            "create_time": now,
        },
    )
    record = SandboxRecord(sandbox=sandbox, request_digest=bytes(16), request_id=token * 2)
    return Transaction(writes={keys.SANDBOXES + sandbox_id: record.SerializeToString()})


async def measure(figures: Figures, folder: Path) -> None:
    redis = Redis(folder, "--auto-aof-rewrite-percentage", "0").start()
    store, written = RedisStore(redis.url), 0
    try:
        for count in COUNTS:
            for first in range(written, count, _BATCH):
                batch = [build_record(number) for number in range(first, first + _BATCH)]
                assert all(await store.commit(keys.partition("default"), batch))
            written, start = count, time.perf_counter()
            server = Server(folder / str(count), redis_url=redis.url)
            try:
                server.start()
                seconds, mib = time.perf_counter() - start, server.resident_bytes / 2**20
                if count:
                    last = server.client().get_sandbox(sandbox_id=f"sandbox-{count - 1:012x}")
                    assert last.sandbox.state == pb.SANDBOX_STATE_SUSPENDED
            finally:
                server.stop()
            figures.add(
                f"A replica with {count:,} suspended sandboxes", f"{mib:,.0f} MiB, {seconds:.1f} s"
            )
    finally:
        await store.close()
        redis.kill()
