"""The runtimes that a host offers. docs/matching.md says why each attribute is there.

Adding an attribute here needs a new schema version, and strands snapshots unless the runtime is
also offered as it was.
"""

from collections.abc import Mapping

from rewarm import compat
from rewarm import v1 as pb
from rewarm.errors import SetupError
from rewarm_worker.host import Host
from rewarm_worker.runsc import Runsc

# The version of the worker's OCI template: runsc refuses a restore under another.
SPEC_VERSION = "1"


def gvisor(host: Host, runsc: Runsc) -> pb.SandboxRuntime:
    # Both sides of a match have the same runsc, so they never mix the two vocabularies.
    features = runsc.cpu_features or host.cpu.features
    attributes = {
        compat.ARCHITECTURE: host.architecture,
        compat.CPU_FEATURES: ",".join(sorted(features)),
        "gvisor_asset_hash": runsc.digest,
        "platform": runsc.default_platform,
        "spec_version": SPEC_VERSION,
    }
    return compat.build("gvisor", "v2", attributes, name=f"runsc {runsc.version}"[:253])


def microvm(host: Host, name: str, digests: Mapping[str, str]) -> pb.SandboxRuntime:
    attributes = {
        compat.ARCHITECTURE: host.architecture,
        compat.CPU_FEATURES: ",".join(sorted(host.cpu.features)),
        "cpu_vendor": host.cpu.vendor,
        "cpu_model": host.cpu.model,
        "host_kernel": host.kernel,
        **{f"{part}_digest": digest for part, digest in digests.items()},
    }
    return compat.build("microvm", "v2", attributes, name=name[:253])


def container(host: Host, engine: str) -> pb.SandboxRuntime:
    return compat.build("container", "v1", {compat.ARCHITECTURE: host.architecture}, name=engine)


def add_attributes(runtime: pb.SandboxRuntime, own: Mapping[str, str]) -> None:
    """An operator may narrow what matches, but not claim what the host lacks."""
    probed = {entry.key for entry in runtime.compat_version.attributes}
    for key, value in own.items():
        if key in probed:
            raise SetupError(f"--attribute cannot set {key}, which the worker finds out itself")
        if not value:
            raise SetupError(f"--attribute {key} needs a value")
        runtime.compat_version.attributes.add(key=key, value=value)
