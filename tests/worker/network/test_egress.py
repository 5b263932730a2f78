"""Which addresses a spec and a worker open to a sandbox."""

from ipaddress import IPv4Address, IPv4Network

import pytest

from rewarm import v1 as pb
from rewarm_worker.network import egress

PUBLIC, PRIVATE, METADATA = "203.0.113.9", "10.1.2.3", "169.254.169.254"
ALL = "0.0.0.0/0"


def is_open(address, *, network=True, allow=(), deny=(), worker=()):
    spec = pb.SandboxSpec(network=network, egress=pb.Egress(allow=allow, deny=deny))
    rules = egress.build_rules(spec, [IPv4Network(each) for each in worker])
    return next(verdict for within, verdict in rules if IPv4Address(address) in IPv4Network(within))


@pytest.mark.parametrize(
    ("first", "last"),
    [
        ("10.0.0.0", "10.255.255.255"),
        ("100.64.0.0", "100.127.255.255"),
        ("168.63.129.16", "168.63.129.16"),
        ("169.254.0.0", "169.254.255.255"),
        ("172.16.0.0", "172.31.255.255"),
        ("192.0.0.0", "192.0.0.255"),
        ("192.168.0.0", "192.168.255.255"),
        ("198.18.0.0", "198.19.255.255"),
    ],
)
def test_a_non_public_range_is_closed_from_its_first_address_to_its_last(first, last):
    assert not is_open(first)
    assert not is_open(last)
    assert is_open(IPv4Address(first) - 1)
    assert is_open(IPv4Address(last) + 1)


@pytest.mark.parametrize(
    ("address", "given", "expected"),
    [
        (PUBLIC, {"network": False}, False),
        (PUBLIC, {"network": False, "allow": [ALL]}, True),
        (PUBLIC, {"deny": [ALL]}, False),
        (PUBLIC, {"deny": [ALL], "allow": [PUBLIC]}, True),
        (PUBLIC, {"deny": [PUBLIC], "allow": [ALL]}, False),
        (PUBLIC, {"deny": [PUBLIC], "allow": [PUBLIC]}, False),
        (METADATA, {"allow": [ALL]}, False),
        (METADATA, {"worker": [ALL]}, False),
        (METADATA, {"allow": [METADATA]}, True),
        (PRIVATE, {"allow": ["10.0.0.0/8"]}, True),
        (PRIVATE, {"allow": ["10.0.0.0/7"]}, False),
        (PRIVATE, {"allow": ["10.0.0.0/8"], "deny": ["10.1.0.0/16"]}, False),
        (PRIVATE, {"allow": ["10.1.0.0/16"], "deny": ["10.0.0.0/8"]}, True),
        (PRIVATE, {"worker": ["10.0.0.0/8"]}, True),
        (PRIVATE, {"worker": ["10.0.0.0/8"], "allow": [ALL]}, True),
        (PRIVATE, {"worker": ["10.0.0.0/8"], "network": False}, False),
        (PRIVATE, {"worker": [PRIVATE], "deny": [ALL]}, False),
    ],
    ids=str,
)
def test_the_longest_prefix_wins_and_the_spec_overrides_the_worker(address, given, expected):
    assert is_open(address, **given) == expected
