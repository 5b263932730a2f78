"""A standby's network is closed until a start claims it, and then has that start's rules."""

from tests.support.network_site import HTTPD, OUTSIDE, PRIVATE, published_address, reachable_hosts
from tests.support.processes import eventually
from tests.support.sandboxes import SMALL_RESOURCES
from tests.support.templates import wait_for_standbys


def test_a_claimed_standby_has_its_starts_egress_and_its_ports(site, client, new_worker, rootfs):
    new_worker("w1")
    spec = {"rootfs": str(rootfs), "command": ["sh", "-c", HTTPD], "resources": SMALL_RESOURCES}
    template = {"template_id": "py", "spec": spec | {"network": True, "ports": [80]}}
    ready = ["wget", "-qO-", "localhost"]
    client.apply_template(template=template | {"standby_count": 2, "ready_command": ready})
    wait_for_standbys(client, 2)
    assert site.on_host("nft list ruleset").count("ip daddr 0.0.0.0/0 goto refuse") == 2

    closed = {"egress": {"deny": ["0.0.0.0/0"], "allow": [PRIVATE]}}
    for name, given, reachable in (("open", {}, {OUTSIDE}), ("closed", closed, {PRIVATE})):
        sandbox = client.create_sandbox(sandbox_id=name, template_id="py", spec=given).sandbox
        assert sandbox.is_from_standby
        assert reachable_hosts(client, name, [OUTSIDE, PRIVATE]) == reachable
        assert site.get(site.host, published_address(sandbox)).strip().isdigit()

    client.delete_template(template_id="py")
    for name in ("open", "closed"):
        client.stop_sandbox(sandbox_id=name, grace_period={})
    eventually(lambda: not site.leftovers())
