"""The gVisor runtimes that a host offers. docs/matching.md says why each attribute is there.

Adding an attribute here needs a new schema version, and strands snapshots unless the runtime is
also offered as it was.
"""

from collections.abc import Iterable, Sequence

from rewarm import compat
from rewarm import v1 as pb
from rewarm._values.text import format_list
from rewarm.errors import SetupError
from rewarm_worker.driver import RuntimeOffer
from rewarm_worker.drivers.gvisor import cpu_flags, oci
from rewarm_worker.drivers.gvisor.builds import BuildCopies, Runsc
from rewarm_worker.system.host import Host


def build_digest(runtime: pb.SandboxRuntime) -> str:
    return compat.Runtime.from_proto(runtime).attribute("gvisor_asset_hash")


def list_offers(
    host: Host, builds: Sequence[Runsc], platform: str | None, mask: frozenset[str]
) -> list[RuntimeOffer]:
    """Return each build under each spec_version. With a mask, the masked default comes first."""

    def offer(build: Runsc, spec_version: str, mask: frozenset[str] = frozenset()) -> RuntimeOffer:
        # Release 0.1 stamped every flag, so a worker must offer them all to match its snapshots.
        flags = host.cpu.features if spec_version == "1" else cpu_flags.select_needed(host)
        # Both sides of a match have the same runsc, so both use the same feature names.
        features = ",".join(sorted(mask or build.cpu_features or flags))
        attributes = {
            compat.ARCHITECTURE: host.architecture,
            compat.CPU_FEATURES: features,
            "gvisor_asset_hash": build.digest,
            "platform": platform or build.default_platform,
            "spec_version": spec_version,
        }
        runtime = compat.build("gvisor", "v2", attributes, name=f"runsc {build.version}"[:253])
        return RuntimeOffer(runtime, features if mask else "", has_init=spec_version != "1")

    versions = list(reversed(oci.SPEC_BUILDERS))
    offers = [offer(build, version) for build in builds for version in versions]
    if not mask:
        return offers
    _check_mask(host, builds[0], mask)
    return [offer(builds[0], versions[0], mask), *offers]


def _check_mask(host: Host, build: Runsc, mask: frozenset[str]) -> None:
    if not build.cpu_features or host.architecture != "x86_64":
        found = f"{build.version} on {host.architecture}"
        raise SetupError(f"--cpu-mask needs x86-64 and a runsc of 20250820 or later, not {found}")
    if missing := sorted(mask - build.cpu_features):
        raise SetupError(
            f"--cpu-mask names features that this host lacks: {format_list(missing, 20)}"
        )
    # gVisor would start the sandbox anyway, and its snapshots would omit features that it has used.
    if (hidden := sorted(build.cpu_features - mask)) and "cpuid_fault" not in host.cpu.features:
        raise SetupError(
            f"--cpu-mask cannot hide {format_list(hidden, 20)}: this host's CPU has no "
            "cpuid_fault, so programs would see every feature; run this worker without a mask"
        )


class EarlierBuilds:
    """The offers of the copied builds that no flag names any more."""

    def __init__(self, copies: BuildCopies, offers: Sequence[RuntimeOffer]) -> None:
        self.offers = offers
        self._copies = copies

    def retain(self, needed: Iterable[pb.SandboxRuntime]) -> list[RuntimeOffer]:
        digests = set(map(build_digest, needed))
        builds = [(build_digest(offer.runtime), offer) for offer in self.offers]
        kept = {
            digest
            for digest in dict(builds)
            if self._copies.record_need(digest, is_needed=digest in digests)
        }
        self.offers = [offer for digest, offer in builds if digest in kept]
        return [offer for digest, offer in builds if digest in digests]
