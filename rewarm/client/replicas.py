"""A client's channels, one for each address, and whose turn it is."""

import contextlib
import itertools
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from rewarm._rpc.statuses import typed_errors
from rewarm._values.addresses import Address
from rewarm.client import channel
from rewarm.client.channel import Options
from rewarm.client.renewable import RenewableChannel
from rewarm.errors import OVERLOADED, DeadlineExceeded, RewarmError, Unavailable

# One that has failed is passed over for this long, unless all have.
_REST_SECONDS = 10
# More often, and a caller whose timeout is shorter than a handshake would never be connected.
_RECONNECT_SECONDS = 10


@dataclass
class Replica:
    address: Address
    channel: RenewableChannel
    failed_at: float = float("-inf")
    _reconnected_at: float = float("-inf")

    @contextlib.contextmanager
    def calling(self, request_id: str, *, is_stream: bool = False) -> Iterator[Any]:
        try:
            with typed_errors(self.address, request_id), self.channel.using() as connected:
                yield connected
        except DeadlineExceeded:
            # A stream that outlasts its timeout says nothing about the replica.
            if not is_stream:
                self.failed_at = time.monotonic()
                self.reconnect()
            raise
        except RewarmError as error:
            if is_the_replicas_fault(error):
                self.failed_at = time.monotonic()
            raise

    def reconnect(self) -> None:
        """Leave a connection that may hang. Behind one name, a new one finds a server that runs."""
        if time.monotonic() - self._reconnected_at > _RECONNECT_SECONDS:
            self._reconnected_at = time.monotonic()
            self.channel.renew()


class Replicas:
    """gRPC itself balances over the addresses behind one name."""

    def __init__(self, addresses: str, options: Options, library: Any) -> None:
        self.all: list[Replica] = []
        for address in Address.parse_list(addresses):
            target, settings = f"dns:///{address}", channel.channel_settings(address, options)
            if credentials := channel.credentials(address, options):
                connect = partial(library.secure_channel, target, credentials, settings)
            else:
                connect = partial(library.insecure_channel, target, settings)
            self.all.append(Replica(address, RenewableChannel(connect)))
        random.shuffle(self.all)
        self._is_sticky, self._turns = options.get("sticky"), itertools.count()

    def channels(self) -> list[Any]:
        return [opened for each in self.all for opened in each.channel.channels]

    def next(self) -> Replica:
        if len(self.all) == 1:
            return self.all[0]
        rested = [each for each in self.all if time.monotonic() - each.failed_at > _REST_SECONDS]
        if rested and not self._is_sticky:
            return rested[next(self._turns) % len(rested)]
        return min(self.all, key=lambda each: each.failed_at)


def is_the_replicas_fault(error: BaseException) -> bool:
    """Another replica, or the same one later, may well answer."""
    if isinstance(error, Unavailable | DeadlineExceeded):
        return True
    return isinstance(error, RewarmError) and error.reason == OVERLOADED
