"""The runtimes that a host offers. docs/matching.md says why each attribute is there.

Adding an attribute here needs a new schema version, and strands snapshots unless the runtime is
also offered as it was.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rewarm import compat
from rewarm import v1 as pb
from rewarm._values.text import some
from rewarm.errors import SetupError
from rewarm_worker.drivers import oci
from rewarm_worker.probe.host import Host
from rewarm_worker.probe.runsc import Runsc


class Offer(NamedTuple):
    runtime: pb.SandboxRuntime
    build: str = ""
    """The digest of its runsc."""
    cpu_mask: str = ""


def gvisor(
    host: Host, builds: Sequence[Runsc], platform: str | None, mask: frozenset[str]
) -> list[Offer]:
    """The default, then every build under every spec_version, with all of the host's features."""

    def offer(build: Runsc, spec_version: str, mask: frozenset[str] = frozenset()) -> Offer:
        # Both sides of a match have the same runsc, so they never mix the two vocabularies.
        features = ",".join(sorted(mask or build.cpu_features or host.cpu.features))
        attributes = {
            compat.ARCHITECTURE: host.architecture,
            compat.CPU_FEATURES: features,
            "gvisor_asset_hash": build.digest,
            "platform": platform or build.default_platform,
            "spec_version": spec_version,
        }
        runtime = compat.build("gvisor", "v2", attributes, name=f"runsc {build.version}"[:253])
        return Offer(runtime, build.digest, features if mask else "")

    versions = list(reversed(oci.TEMPLATES))
    offers = [offer(build, version) for build in builds for version in versions]
    if not mask:
        return offers
    _check_mask(host, builds[0], mask)
    return [offer(builds[0], versions[0], mask), *offers]


def _check_mask(host: Host, build: Runsc, mask: frozenset[str]) -> None:
    if not build.cpu_features or host.architecture != "x86_64":
        raise SetupError(
            f"--cpu-mask needs x86-64 and a runsc of 20250820 or later, not {build.version} on "
            f"{host.architecture}"
        )
    if missing := sorted(mask - build.cpu_features):
        raise SetupError(f"--cpu-mask names features that this host lacks: {some(missing, 20)}")


def microvm(host: Host, name: str, digests: Mapping[str, str]) -> Offer:
    attributes = {
        compat.ARCHITECTURE: host.architecture,
        compat.CPU_FEATURES: ",".join(sorted(host.cpu.features)),
        "cpu_vendor": host.cpu.vendor,
        "cpu_model": host.cpu.model,
        "host_kernel": host.kernel,
        **{f"{part}_digest": digest for part, digest in digests.items()},
    }
    return Offer(compat.build("microvm", "v2", attributes, name=name[:253]))


def container(host: Host, engine: str) -> Offer:
    attributes = {compat.ARCHITECTURE: host.architecture}
    return Offer(compat.build("container", "v1", attributes, name=engine))


def add_attributes(runtime: pb.SandboxRuntime, own: Mapping[str, str]) -> None:
    """An operator may narrow what matches, but not claim what the host lacks."""
    probed = {entry.key for entry in runtime.compat_version.attributes}
    for key, value in own.items():
        if key in probed:
            raise SetupError(f"--attribute cannot set {key}, which the worker finds out itself")
        if not value:
            raise SetupError(f"--attribute {key} needs a value")
        runtime.compat_version.attributes.add(key=key, value=value)
