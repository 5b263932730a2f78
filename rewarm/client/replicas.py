"""A client's channels, one for each address, and the choice among them."""

import contextlib
import itertools
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from rewarm._rpc.statuses import translate_errors
from rewarm._values.addresses import Address
from rewarm.client import channel
from rewarm.client.channel import Options
from rewarm.client.renewable import RenewableChannel
from rewarm.errors import OVERLOADED, DeadlineExceeded, RewarmError, Unavailable

# A replica that has failed is skipped for this long, unless all have failed.
_COOLDOWN_SECONDS = 10
# Reconnect at most this often. Otherwise a caller whose timeout is shorter than a handshake would
# drop each new connection before it is ready.
_RECONNECT_SECONDS = 10


@dataclass
class Replica:
    address: Address
    channel: RenewableChannel
    failed_at: float = float("-inf")
    _reconnected_at: float = float("-inf")

    @contextlib.contextmanager
    def connect(self, request_id: str, *, is_stream: bool = False) -> Iterator[Any]:
        """Yield the channel for one call. Translate its errors, and record a replica's failure."""
        try:
            with translate_errors(self.address, request_id), self.channel.using() as opened:
                yield opened
        except DeadlineExceeded:
            # A stream's timeout says nothing about the replica's health.
            if not is_stream:
                self.failed_at = time.monotonic()
                self.reconnect()
            raise
        except RewarmError as error:
            if is_retryable(error):
                self.failed_at = time.monotonic()
            raise

    def reconnect(self) -> None:
        """Replace a connection that may hang. A new one can reach another server of that name."""
        if time.monotonic() - self._reconnected_at > _RECONNECT_SECONDS:
            self._reconnected_at = time.monotonic()
            self.channel.renew()


class Replicas:
    """One replica for each address. gRPC itself balances over the IPs behind one name."""

    def __init__(self, addresses: str, options: Options, library: Any) -> None:
        self.all: list[Replica] = []
        for address in Address.parse_list(addresses):
            target, settings = f"dns:///{address}", channel.channel_settings(address, options)
            if credentials := channel.credentials(address, options):
                open_channel = partial(library.secure_channel, target, credentials, settings)
            else:
                open_channel = partial(library.insecure_channel, target, settings)
            self.all.append(Replica(address, RenewableChannel(open_channel)))
        random.shuffle(self.all)
        self._is_sticky, self._turns = options.get("sticky"), itertools.count()

    def channels(self) -> list[Any]:
        return [opened for replica in self.all for opened in replica.channel.channels]

    def next(self) -> Replica:
        """Choose a replica: each healthy one in turn, or the one whose last failure is oldest."""
        if len(self.all) == 1:
            return self.all[0]
        healthy = [
            replica
            for replica in self.all
            if time.monotonic() - replica.failed_at > _COOLDOWN_SECONDS
        ]
        if healthy and not self._is_sticky:
            return healthy[next(self._turns) % len(healthy)]
        return min(self.all, key=lambda replica: replica.failed_at)


def is_retryable(error: BaseException) -> bool:
    """Return whether another replica, or the same one later, may succeed."""
    if isinstance(error, Unavailable | DeadlineExceeded):
        return True
    return isinstance(error, RewarmError) and error.reason == OVERLOADED
