"""The sandbox of gVisor's self-test."""

from pathlib import Path

from rewarm import v1 as pb
from rewarm_worker.driver import BindMount, RootFs
from rewarm_worker.drivers.self_test import SelfTestSandbox

# The host's own `sleep` is the one program that is sure to be there.
_HOST_FOLDERS = ("bin", "lib", "lib64", "usr", "nix")
_LIMITS = pb.Resources(cpu_millis=2000, memory_bytes=512 * 2**20)


async def prepare(folder: Path) -> SelfTestSandbox:
    (root := folder / "rootfs").mkdir(mode=0o755)
    binds = []
    for path in (Path("/", name) for name in _HOST_FOLDERS):
        if path.is_symlink():
            (root / path.name).symlink_to(path.readlink())
        elif path.is_dir():
            binds.append(BindMount(path, str(path)))
    return SelfTestSandbox(
        pb.SandboxSpec(command=["sleep", "300"], resources=_LIMITS), RootFs(root), binds
    )
