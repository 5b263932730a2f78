"""Translates E2B's lists of allowed and denied addresses."""

from ipaddress import IPv4Network

from rewarm import v1 as pb
from rewarm._values.text import quote
from rewarm_server.gateway.e2b.errors import NotServed
from rewarm_server.gateway.e2b.fields import Fields

_EVERYTHING = IPv4Network("0.0.0.0/0")
_MAX_RANGES = 256


def read(network: Fields, *, has_internet: bool) -> pb.Egress:
    """Convert E2B's lists to egress rules.

    In E2B an allowed range always wins, but in Rewarm the longest prefix does. So a denied range
    that lies inside an allowed one is dropped.
    """
    allowed, denied = _read_ranges(network, "allowOut"), _read_ranges(network, "denyOut")
    if not has_internet:
        denied.append(_EVERYTHING)
    denied = [each for each in denied if not any(each.subnet_of(other) for other in allowed)]
    return pb.Egress(allow=map(str, allowed), deny=map(str, dict.fromkeys(denied)))


def _read_ranges(network: Fields, name: str) -> list[IPv4Network]:
    if len(texts := network.texts(name)) > _MAX_RANGES:
        raise network.invalid(name, f"must have at most {_MAX_RANGES} entries")
    ranges = []
    for text in texts:
        try:
            ranges.append(IPv4Network(text, strict=False))
        except ValueError:
            raise NotServed(f"{quote(text)} in {name}; give IPv4 addresses and ranges") from None
    return ranges
