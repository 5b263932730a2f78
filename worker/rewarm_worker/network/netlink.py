"""Asks the kernel whether nftables' ruleset has changed, which costs less than running nft."""

import asyncio
import contextlib
import errno
import socket
import struct

from rewarm._system import commands

_NETLINK_NETFILTER, _NFNLGRP_NFTABLES, _NLM_F_REQUEST = 12, 7, 1
_NFT_MSG_NEWGEN, _NFT_MSG_GETGEN = 0xA0F, 0xA10


def generation() -> int:
    """Give the number that each transaction on the ruleset raises by one."""
    with _open() as link:
        link.send(struct.pack("=IHH12x", 20, _NFT_MSG_GETGEN, _NLM_F_REQUEST))
        answer = link.recv(4096)
    if struct.unpack_from("=H", answer, 4)[0] != _NFT_MSG_NEWGEN:
        raise OSError("the kernel has no nftables, or the worker lacks CAP_NET_ADMIN")
    return int.from_bytes(answer[24:28])


def subscribe() -> socket.socket:
    """Open a socket that receives every change of the ruleset."""
    link = _open()
    try:
        link.bind((0, 1 << (_NFNLGRP_NFTABLES - 1)))
    except OSError:
        link.close()
        raise
    link.setblocking(False)
    return link


async def has_changed(events: socket.socket, table: str, seconds: float) -> bool:
    """Wait that long at most for changes, and say whether one may have been to this table."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await commands.readable(events.fileno())
    is_named = False
    while True:
        try:
            is_named |= f"{table}\0".encode() in events.recv(2**16)
        except BlockingIOError:
            return is_named
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            is_named = True


def _open() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)
