"""Blocks on runtimes. All are one record, which every reservation checks as it commits."""

from rewarm import compat
from rewarm import v1 as pb
from rewarm._values.times import timestamp
from rewarm.errors import ResourceExhausted
from rewarm_server.fleet import keys
from rewarm_server.fleet.runtime_index import Block
from rewarm_server.fleet.state import Fleet
from rewarm_server.store.edit import Edit
from rewarm_server.v1.records_pb2 import BlocksRecord

MAX_BLOCKS = 1000


def block(
    fleet: Fleet, request: pb.BlockRuntimeRequest, now: float
) -> tuple[Edit, pb.BlockRuntimeResponse]:
    key, value = wanted = _normalised(request.attribute)
    old = fleet.runtimes.blocks.get(wanted)
    new = pb.RuntimeBlock(
        attribute=pb.AttributeEntry(key=key, value=value),
        reason=request.reason,
        create_time=old.create_time if old else timestamp(now),
    )
    blocks = fleet.runtimes.blocks | {wanted: new}
    if len(blocks) > MAX_BLOCKS:
        raise ResourceExhausted(
            "TOO_MANY_BLOCKS", f"there are {MAX_BLOCKS:,} blocks; lift one first"
        )
    affected = len(fleet.runtimes.having(wanted))
    return _store(fleet, blocks, now), pb.BlockRuntimeResponse(block=new, worker_count=affected)


def unblock(
    fleet: Fleet, request: pb.UnblockRuntimeRequest, now: float
) -> tuple[Edit, pb.UnblockRuntimeResponse]:
    blocks = dict(fleet.runtimes.blocks)
    lifted = blocks.pop(_normalised(request.attribute), None)
    return _store(fleet, blocks, now), pb.UnblockRuntimeResponse(unblocked=lifted is not None)


def _normalised(attribute: pb.AttributeEntry) -> Block:
    return attribute.key, compat.normalise_value("v1", attribute.key, attribute.value)


def _store(fleet: Fleet, blocks: dict[Block, pb.RuntimeBlock], now: float) -> Edit:
    if blocks == fleet.runtimes.blocks:
        return Edit(keys.BLOCKS)
    # Replicas read the store's clock a little apart.
    record = BlocksRecord(
        blocks=blocks.values(), change_time=max(now, fleet.blocks_change_time + 0.001)
    )
    return Edit().essential().put(keys.BLOCKS, record)
