"""Shields the host's files from runsc, with an overlay on the root and with pinned mounts.

runsc creates mount points and the working folder in the tree that it is given. In a shared tree
they would show in other sandboxes, whose snapshots would then restore on this worker alone. The
overlay lives in runsc's own mount namespace, so it ends with the sandbox.

runsc also follows the links in a mount's source. A sandbox that can write beside that source could
swap it for a link to any folder of the host. So each source is bound first, and checked by inode.
"""

import os
import stat
from pathlib import Path

from rewarm._values.text import quote
from rewarm.errors import FailedPrecondition

# These are in the sandbox's folder, where its shim runs. The link avoids quoting a path.
_LOWER, _SCRATCH, _READY = "lower", "overlay", "overlay.ready"
_MOUNT = f"""
mount -t tmpfs -o mode=700 none {_SCRATCH}
install -d -m "$1" -o "$2" -g "$3" {_SCRATCH}/upper {_SCRATCH}/work {_SCRATCH}/root
mount -t overlay -o lowerdir={_LOWER},upperdir={_SCRATCH}/upper,workdir={_SCRATCH}/work \\
  none {_SCRATCH}/root
for pin in pin-*; do
  [ -L "$pin" ] || continue
  if [ -d "$pin" ]; then mkdir {_SCRATCH}/"$pin"; else : >{_SCRATCH}/"$pin"; fi
  mount --rbind "$pin" {_SCRATCH}/"$pin"
  if [ "$(stat -c pin-%d-%i {_SCRATCH}/"$pin")" != "$pin" ]; then
    echo "$(readlink "$pin") has been replaced" >&2
    exit 1
  fi
done
: >{_READY}
shift 3
exec "$@"
"""


def prepare(folder: Path, tree: Path) -> Path:
    """Return the path at which a command from `wrap` will find the tree."""
    (folder / _LOWER).symlink_to(tree)
    (folder / _SCRATCH).mkdir()
    return folder / _SCRATCH / "root"


def pin(folder: Path, source: Path) -> Path:
    """Return the path at which a command from `wrap` will find a mount's pinned source."""
    descriptor = os.open(source, os.O_PATH)
    try:
        info, real = os.fstat(descriptor), Path(f"/proc/self/fd/{descriptor}").readlink()
    finally:
        os.close(descriptor)
    if real != source:
        message = f"spec.mounts: {quote(str(source))} has become a link since it was checked"
        raise FailedPrecondition("PATH_NOT_ALLOWED", message)
    link = folder / f"pin-{info.st_dev}-{info.st_ino}"
    if not link.is_symlink():
        link.symlink_to(source)
    return folder / _SCRATCH / link.name


def wrap(folder: Path, command: list[str]) -> list[str]:
    """Make the command mount the overlay first. A sandbox that release 0.1 started has none."""
    if not (tree := find_tree(folder)):
        return command
    root = tree.stat()
    unshare, owner = ["unshare", "--mount", "--propagation=slave"], (root.st_uid, root.st_gid)
    if os.geteuid():
        unshare, owner = [*unshare, "--map-root-user"], (0, 0)
    mode_and_owner = f"{stat.S_IMODE(root.st_mode):o}", *map(str, owner)
    return [*unshare, "sh", "-ec", _MOUNT, "sh", *mode_and_owner, *command]


def find_tree(folder: Path) -> Path | None:
    return link.readlink() if (link := folder / _LOWER).is_symlink() else None


def has_failed(folder: Path) -> bool:
    return bool(find_tree(folder)) and not (folder / _READY).exists()
