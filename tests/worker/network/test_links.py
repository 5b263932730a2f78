"""The order in which a restarted worker applies its sandboxes' rules."""

import asyncio
from ipaddress import IPv4Address
from types import SimpleNamespace

import pytest

from rewarm._values.addresses import Address
from rewarm_worker.network import links
from rewarm_worker.settings import Settings
from rewarm_worker.v1 import SandboxRecord


@pytest.mark.usefixtures("root")
async def test_adoption_does_not_put_old_rules_back_over_an_update(tmp_path, monkeypatch):
    applied, is_adopting, may_go_on = {}, asyncio.Event(), asyncio.Event()
    first, second = (
        SimpleNamespace(path=tmp_path / address, record=SandboxRecord(address=address))
        for address in ("10.0.0.2", "10.0.0.6")
    )

    async def find_veth(address):
        if address == second.record.address:
            is_adopting.set()
            await may_go_on.wait()
        return links._veth_name(IPv4Address(address))

    async def sync(policies):
        applied.update(policies)

    async def watch():
        raise asyncio.CancelledError

    monkeypatch.setattr(links, "_find_veth", find_veth)
    network = links.Network(
        Settings(sandbox_class="gvisor", dns=("192.0.2.1",)), Address("127.0.0.1", 1)
    )
    network._firewall = SimpleNamespace(sync=sync, watch=watch)
    adopting = asyncio.create_task(network.watch([first, second]))
    await is_adopting.wait()

    first.record.recipe.spec.egress.deny.append("198.51.100.0/24")
    updating = asyncio.create_task(network.update_rules(first))
    await asyncio.wait([updating], timeout=0.2)
    may_go_on.set()
    await asyncio.wait([adopting, updating])

    assert applied[links._veth_name(IPv4Address("10.0.0.2"))] == network._build_policy(first)
