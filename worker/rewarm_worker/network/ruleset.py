"""Builds the nft commands that write the table, or one sandbox's part of it."""

from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from typing import NamedTuple

from rewarm_worker.network import forwarding

TABLE = VETH_PREFIX = "rewarm"
WILDCARD = "0.0.0.0"
_IN = f"inet {TABLE}"
# Adding it first makes this succeed where there is none.
DELETE_TABLE = f"add table {_IN}", f"delete table {_IN}"
_SHARED = (files(__package__) / "ruleset.nft").read_text()


class Policy(NamedTuple):
    """What may pass one sandbox's veth."""

    address: str
    resolvers: Sequence[str]
    egress: Sequence[tuple[str, bool]]
    """Ranges, and whether each is open. The first match decides."""
    ports: Sequence[tuple[str, int, int]]
    """An address of the host or WILDCARD, a port there, and the sandbox's port."""


def replace_table(policies: Mapping[str, Policy], switches: Mapping[str, str]) -> Iterator[str]:
    """Replace the table. `switches` are those of the host's interfaces; none for a router."""
    yield from (*DELETE_TABLE, _SHARED)
    for rule in _transit(switches) if switches else ():
        yield f"add rule {_IN} transit {rule}"
    for veth, policy in policies.items():
        yield from add_sandbox(veth, policy)


def add_sandbox(veth: str, policy: Policy) -> Iterator[str]:
    rules = []
    for resolver in policy.resolvers:
        rules += [f"ip daddr {resolver} {protocol} dport 53 accept" for protocol in ("udp", "tcp")]
    rules.append("fib daddr type != unicast goto refuse")
    for within, is_open in policy.egress:
        rules.append(f"ip daddr {within} {'accept' if is_open else 'goto refuse'}")
    yield f"add chain {_IN} {veth}"
    yield from (f"add rule {_IN} {veth} {rule}" for rule in rules)
    for name, key, value in _elements(veth, policy):
        yield f"add element {_IN} {name} {{ {key} : {value} }}"


def remove_sandbox(veth: str, policy: Policy) -> Iterator[str]:
    for name, key, _ in _elements(veth, policy):
        yield f"delete element {_IN} {name} {{ {key} }}"
    yield from (f"flush chain {_IN} {veth}", f"delete chain {_IN} {veth}")


def _elements(veth: str, policy: Policy) -> Iterator[tuple[str, str, str]]:
    yield "egress", f'"{veth}"', f"jump {veth}"
    for host, published, port in policy.ports:
        if host == WILDCARD:
            yield "wildcard_ports", str(published), f"{policy.address} . {port}"
        else:
            yield "ports", f"{host} . {published}", f"{policy.address} . {port}"


def _transit(switches: Mapping[str, str]) -> Iterator[str]:
    """Drop what the host would not have forwarded but for sandboxes."""
    yield from (f'iifname "{VETH_PREFIX}*" accept', f'oifname "{VETH_PREFIX}*" accept')
    for name, value in switches.items():
        if value not in (forwarding.OFF, forwarding.OURS):
            yield f'iifname "{name}" accept'
    # With br_netfilter, frames that merely cross a bridge come by here too.
    pairs = ", ".join(f'"{name}" . "{name}"' for name in switches)
    yield f'meta iifkind "bridge" iifname . oifname {{ {pairs} }} accept'
    yield "meta nfproto ipv4 drop"
