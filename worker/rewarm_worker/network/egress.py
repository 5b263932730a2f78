"""Decides which addresses a sandbox may connect to."""

from collections.abc import Iterable, Sequence
from ipaddress import IPv4Network

from rewarm import v1 as pb

_EVERYWHERE = IPv4Network("0.0.0.0/0")
# The ranges for documentation are left out: no network uses them, and tests need an internet.
_NOT_PUBLIC = [
    IPv4Network(cidr)
    for cidr in (
        *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"),  # private
        "100.64.0.0/10",  # shared: carriers' NAT, Tailscale
        "169.254.0.0/16",  # link-local, with most clouds' metadata
        "168.63.129.16/32",  # Azure's host agent
        "198.18.0.0/15",  # for benchmarks, and used as private
        *("0.0.0.0/8", "127.0.0.0/8", "192.0.0.0/24", "224.0.0.0/3"),  # reserved, multicast
    )
]


def build_rules(
    spec: pb.SandboxSpec, worker_allows: Sequence[IPv4Network]
) -> list[tuple[str, bool]]:
    """Return (range, is_open) pairs. The first range that contains an address decides.

    The longest prefix wins, and an allow wins a tie with a range that is closed by default. The
    worker's ranges only add to `spec.network`, and never open what the spec denies.
    """
    allows = [IPv4Network(cidr) for cidr in spec.egress.allow]
    denies = [IPv4Network(cidr) for cidr in spec.egress.deny]
    defaults = [_EVERYWHERE, *worker_allows] if spec.network else []
    lists = [list(map(_prefix, ranges)) for ranges in (allows, denies, defaults, _NOT_PUBLIC)]

    def is_open(within: IPv4Network) -> bool:
        prefix = _prefix(within)
        allowed, denied, default, closed = (_longest(prefix, group) for group in lists)
        if denied >= max(allowed, 0):
            return False
        return max(allowed, default) >= max(closed, 0)

    named = {_EVERYWHERE, *allows, *denies, *defaults, *_NOT_PUBLIC}
    ordered = sorted(named, key=lambda cidr: (-cidr.prefixlen, cidr))
    return [(str(cidr), is_open(cidr)) for cidr in ordered]


def _prefix(network: IPv4Network) -> str:
    return f"{int(network.network_address):032b}"[: network.prefixlen]


def _longest(prefix: str, others: Iterable[str]) -> int:
    """Return the length of the longest of `others` that contains the prefix, or -1."""
    return max((len(other) for other in others if prefix.startswith(other)), default=-1)
