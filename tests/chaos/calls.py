"""Calls to the replicas. The client's own retries are off, so that each attempt is on record."""

import asyncio
import inspect
import time

from google.protobuf.json_format import MessageToDict

from rewarm import RewarmError
from rewarm import v1 as pb
from tests.chaos.history import Event

_STREAM_SECONDS = 5


def plain(message):
    return MessageToDict(message, preserving_proto_field_name=True)


async def _answer(call):
    if inspect.isawaitable(call):
        return plain(await call)
    # The client gives a stream no deadline.
    async with asyncio.timeout(_STREAM_SECONDS):
        return {"stream": [plain(each) async for each in call]}


class Calls:
    def __init__(self, servers, history, chance, timeout=2):
        self.clients = [each.async_client(timeout=timeout, retry=False) for each in servers]
        self._history, self._chance = history, chance

    async def once(self, name, replica=None, *, within=None, **fields):
        """Any replica may get it, however broken. Gives the event.

        `within` is a deadline of its own. A stream's answer has its messages under "stream".
        """
        if replica is None:
            replica = self._chance.randrange(len(self.clients))
        client = self.clients[replica]
        method = getattr(client.with_options(timeout=within) if within else client, name)
        request = getattr(pb, name.title().replace("_", "") + "Request")(**fields)
        event = Event(name, time.monotonic(), 0, plain(request), replica=replica)
        try:
            event.answer = await _answer(method(request))
        except RewarmError as error:
            event.outcome, event.reason, event.message = error.code.name, error.reason, str(error)
        except TimeoutError:
            event.outcome = "DEADLINE_EXCEEDED"
        event.end = time.monotonic()
        self._history.append(event)
        return event

    async def settled(self, name, replica=None, **fields):
        """Until there is a definite answer."""
        return await self.until(lambda event: not event.is_unknown, name, replica, **fields)

    async def granted(self, name, replica=None, **fields):
        return await self.until(lambda event: event.outcome == "OK", name, replica, **fields)

    async def until(self, will_do, name, replica=None, **fields):
        deadline = time.monotonic() + 90
        while not will_do(event := await self.once(name, replica, **fields)):
            assert time.monotonic() < deadline, f"gave up on {event}"
            await asyncio.sleep(0.1)
        return event

    async def close(self):
        await asyncio.gather(*(each.close() for each in self.clients))
