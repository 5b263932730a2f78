"""Calls to the replicas. The client's own retries are off, so that each attempt is on record."""

import asyncio
import time

from google.protobuf.json_format import MessageToDict

from rewarm import RewarmError
from rewarm import v1 as pb
from tests.chaos.history import Event


def plain(message):
    return MessageToDict(message, preserving_proto_field_name=True)


class Calls:
    def __init__(self, servers, history, chance):
        self.clients = [each.async_client(timeout=2, retry=False) for each in servers]
        self._history, self._chance = history, chance

    async def once(self, name, replica=None, **fields):
        """Any replica may get it, however broken. Gives the event."""
        if replica is None:
            replica = self._chance.randrange(len(self.clients))
        request = getattr(pb, name.title().replace("_", "") + "Request")(**fields)
        outcome, answer, start = "OK", None, time.monotonic()
        try:
            answer = plain(await getattr(self.clients[replica], name)(request))
        except RewarmError as error:
            outcome = error.code.name
        event = Event(name, start, time.monotonic(), plain(request), outcome, answer, replica)
        self._history.append(event)
        return event

    async def settled(self, name, replica=None, **fields):
        """Until there is a definite answer."""
        return await self._repeat(lambda event: event.is_unknown, name, replica, fields)

    async def granted(self, name, replica=None, **fields):
        return await self._repeat(lambda event: event.outcome != "OK", name, replica, fields)

    async def close(self):
        await asyncio.gather(*(each.close() for each in self.clients))

    async def _repeat(self, again, name, replica, fields):
        deadline = time.monotonic() + 90
        while again(event := await self.once(name, replica, **fields)):
            assert time.monotonic() < deadline, f"gave up on {event}"
            await asyncio.sleep(0.1)
        return event
