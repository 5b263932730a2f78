import json

import pytest

from rewarm_agent import address


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        ({"BackendState": "Running", "Self": {"TailscaleIPs": ["100.64.0.9"]}}, "100.64.0.9"),
        ({"BackendState": "Stopped", "TailscaleIPs": ["100.64.0.9"]}, ""),
        ({"BackendState": "Running", "TailscaleIPs": None, "Self": None}, ""),
        ("failed to connect", ""),
    ],
)
def test_tailscales_address_is_used_only_while_it_runs(status, expected):
    assert address.from_tailscale(json.dumps(status)) == expected


def test_the_default_route_with_the_lowest_metric_is_chosen():
    rows = [
        "vpn 00000000 0 3 0 0 0 00000080",
        "wlan0 00000000 1 3 0 0 600 00000000",
        "eth0 00000000 1 3 0 0 100 00000000",
    ]
    assert address.default_interface("\n".join(["Iface Destination", *rows])) == "eth0"
    assert address.default_interface("Iface Destination") == ""
