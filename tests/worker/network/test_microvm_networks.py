"""A microVM's network, which is a tap behind the same veth and rules as any sandbox's."""

from tests.support.microvms import microvm_flags, microvm_spec
from tests.support.network_site import (
    HOST,
    HTTPD,
    NEARBY,
    OUTSIDE,
    PRIVATE,
    published_address,
    reachable_hosts,
    resolves,
)
from tests.support.processes import eventually

HOSTS = OUTSIDE, PRIVATE, NEARBY


def test_egress_rules_and_ports_hold_through_a_suspend(site, client, new_worker, rootfs):
    new_worker("w1", *microvm_flags(), "--listen", f"{HOST}:0")
    spec = microvm_spec(rootfs, HTTPD, ports=[80], network=True, egress={"allow": [PRIVATE]})
    address = published_address(client.create_sandbox(sandbox_id="box", spec=spec).sandbox)
    page = eventually(lambda: site.get(site.outside, address))
    assert reachable_hosts(client, "box", HOSTS, seconds=20) == {OUTSIDE, PRIVATE}

    client.suspend_sandbox(sandbox_id="box")
    client.update_sandbox(sandbox_id="box", egress={"allow": [NEARBY], "deny": [OUTSIDE]})
    address = published_address(client.resume_sandbox(sandbox_id="box").sandbox)
    assert site.get(site.outside, address) == page
    assert resolves(client, "box")
    assert reachable_hosts(client, "box", HOSTS, seconds=20) == {NEARBY}
