import asyncio

from rewarm_server.store.batching import Batcher


async def test_items_that_keep_arriving_are_grouped_but_never_held_until_the_limit():
    batches = []

    async def send(items):
        batches.append(items)
        await asyncio.sleep(0)
        return items

    limit, futures = 100_000, []
    batcher = Batcher(send, limit, lingers=5)
    while len(batches) < 2:
        futures.append(batcher.submit(len(futures)))
        await asyncio.sleep(0)
    assert await asyncio.gather(*futures) == list(range(len(futures)))
    assert batches[0] == [0]
    assert 1 < len(batches[1]) < limit
