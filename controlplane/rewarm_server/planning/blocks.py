"""Runtime blocks. They are stored in one record, which every reservation checks on commit."""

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
    key, value = attribute = _normalise(request.attribute)
    existing = fleet.runtimes.blocks.get(attribute)
    new = pb.RuntimeBlock(
        attribute=pb.AttributeEntry(key=key, value=value),
        reason=request.reason,
        create_time=existing.create_time if existing else timestamp(now),
    )
    blocks = fleet.runtimes.blocks | {attribute: new}
    if len(blocks) > MAX_BLOCKS:
        message = f"the limit of {MAX_BLOCKS:,} runtime blocks is reached; unblock one first"
        raise ResourceExhausted("TOO_MANY_BLOCKS", message)
    affected = len(fleet.runtimes.affected_by(attribute))
    return _write(fleet, blocks, now), pb.BlockRuntimeResponse(block=new, worker_count=affected)


def unblock(
    fleet: Fleet, request: pb.UnblockRuntimeRequest, now: float
) -> tuple[Edit, pb.UnblockRuntimeResponse]:
    blocks = dict(fleet.runtimes.blocks)
    removed = blocks.pop(_normalise(request.attribute), None)
    return _write(fleet, blocks, now), pb.UnblockRuntimeResponse(unblocked=removed is not None)


def _normalise(attribute: pb.AttributeEntry) -> Block:
    return attribute.key, compat.normalise_value("v1", attribute.key, attribute.value)


def _write(fleet: Fleet, blocks: dict[Block, pb.RuntimeBlock], now: float) -> Edit:
    if blocks == fleet.runtimes.blocks:
        return Edit(keys.BLOCKS)
    # The change time must increase, even if this replica's view of the store's clock is behind.
    change_time = max(now, fleet.blocks_change_time + 0.001)
    record = BlocksRecord(blocks=blocks.values(), change_time=change_time)
    return Edit().essential().put(keys.BLOCKS, record)
