"""What runsc is given of the host's files: an overlay on the root, and pinned mounts.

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

# In the sandbox's folder, where its shim runs. The link spares us quoting a path in an option.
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
    """Give the path at which the commands that `wrap` starts will find the tree."""
    (folder / _LOWER).symlink_to(tree)
    (folder / _SCRATCH).mkdir()
    return folder / _SCRATCH / "root"


def pin(folder: Path, source: Path) -> Path:
    """Do the same for a mount's source, which must still have no link in its path."""
    descriptor = os.open(source, os.O_PATH)
    try:
        found, real = os.fstat(descriptor), Path(f"/proc/self/fd/{descriptor}").readlink()
    finally:
        os.close(descriptor)
    if real != source:
        message = f"spec.mounts: {quote(str(source))} has become a link since it was checked"
        raise FailedPrecondition("PATH_NOT_ALLOWED", message)
    link = folder / f"pin-{found.st_dev}-{found.st_ino}"
    if not link.is_symlink():
        link.symlink_to(source)
    return folder / _SCRATCH / link.name


def wrap(folder: Path, command: list[str]) -> list[str]:
    """Run the command with the overlay mounted. A sandbox that release 0.1 started has none."""
    if not (tree := tree_of(folder)):
        return command
    root = tree.stat()
    unshare, owner = ["unshare", "--mount", "--propagation=slave"], (root.st_uid, root.st_gid)
    if os.geteuid():
        unshare, owner = [*unshare, "--map-root-user"], (0, 0)
    like_the_tree = f"{stat.S_IMODE(root.st_mode):o}", *map(str, owner)
    return [*unshare, "sh", "-ec", _MOUNT, "sh", *like_the_tree, *command]


def tree_of(folder: Path) -> Path | None:
    return link.readlink() if (link := folder / _LOWER).is_symlink() else None


def has_failed(folder: Path) -> bool:
    return bool(tree_of(folder)) and not (folder / _READY).exists()
