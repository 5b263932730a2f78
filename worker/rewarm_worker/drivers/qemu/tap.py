"""Joins a guest to its sandbox's network namespace, through a tap and NAT.

Every guest has the same addresses, so a restore changes nothing in it. Outside the namespace, its
packets look like those of any other sandbox, and the same rules apply to them.
"""

from pathlib import Path

from rewarm_worker.network.firewall import run_batch

# RFC 7335 reserves this range for translation within one host.
GUEST_ADDRESS, GATEWAY = "192.0.0.2", "192.0.0.1"
_GUEST_MAC, _GATEWAY_MAC = "02:00:c0:00:00:02", "02:00:c0:00:00:01"
ARGUMENTS = (
    *("-netdev", "tap,id=net,ifname=tap0,script=no,downscript=no"),
    *("-device", f"virtio-net-pci,netdev=net,mac={_GUEST_MAC},romfile="),
)
_SCRIPT = f"""
echo 1 >/proc/sys/net/ipv4/ip_forward
ip -batch - <<END
tuntap add tap0 mode tap
link set tap0 address {_GATEWAY_MAC} addrgenmode none up
address add {GATEWAY}/30 dev tap0
END
nft --file - <<END
table ip guest {{
  chain inbound {{
    type nat hook prerouting priority dstnat; iifname "eth0" dnat to {GUEST_ADDRESS};
  }}
  chain outbound {{
    type nat hook postrouting priority srcnat; oifname "eth0" masquerade;
  }}
}}
END
"""


async def create(namespace: Path) -> None:
    """Create the tap and its NAT rules. Deleting the namespace removes them."""
    await run_batch(["nsenter", f"--net={namespace}", "sh", "-e"], _SCRIPT)
