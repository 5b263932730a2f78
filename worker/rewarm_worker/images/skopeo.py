"""Resolves and downloads images with skopeo, which knows the host's mirrors, logins and policy."""

import asyncio
import hashlib
import json
import platform
from pathlib import Path

from rewarm import v1 as pb
from rewarm._system import commands, tasks
from rewarm._values.text import quote
from rewarm_worker.images import layers, manifests, pulls
from rewarm_worker.images.references import Reference
from rewarm_worker.system import file_ops

_PROGRESS_INTERVAL, _QUICK_SECONDS = 0.25, 10
_MAX_INDEX_DEPTH = 8


async def fetch_manifest(image: Reference, progress: pb.Progress) -> str:
    return await pulls.run(_inspect_command(image, "--raw"), str(image), progress)


async def inspect_once(image: Reference, flag: str) -> commands.CommandResult:
    """Run `skopeo inspect` briefly and without retries, for a caller that can do without it."""
    return await commands.run(_inspect_command(image, flag), _QUICK_SECONDS)


def manifest_digest(manifest: str) -> str:
    return f"sha256:{hashlib.sha256(manifest.encode()).hexdigest()}"


async def download(image: Reference, manifest: str, folder: Path, progress: pb.Progress) -> None:
    """Download this machine's image to the folder's layout. `manifest` is empty if not known."""

    async def watch() -> None:
        while True:
            progress.done_bytes = await asyncio.to_thread(
                file_ops.tree_size, folder / layers.LAYOUT
            )
            await asyncio.sleep(_PROGRESS_INTERVAL)

    name = str(image)
    parsed = _parse(manifest or await fetch_manifest(image, progress))
    for _ in range(_MAX_INDEX_DEPTH):
        if manifests.is_index(parsed):
            image = image.pin(manifests.choose_digest(parsed, platform.machine()))
            parsed = _parse(await fetch_manifest(image, progress))
    progress.total_bytes = manifests.layers_size(parsed)
    # A retry keeps the layers that the layout already has.
    copy = ["skopeo", "copy", "--quiet", "--remove-signatures", *_tls_flags(image, "--src-")]
    copy += ["--dest-oci-accept-uncompressed-layers"]
    copy += [f"docker://{image}", f"oci:{layers.TAGGED_LAYOUT}"]
    await tasks.race(pulls.run(copy, name, progress, folder), watch())


def _parse(manifest: str) -> manifests.Manifest:
    try:
        return dict(json.loads(manifest))
    except ValueError:
        raise ValueError(f"the registry has sent {quote(manifest)} instead of a manifest") from None


def _inspect_command(image: Reference, flag: str) -> list[str]:
    return ["skopeo", "inspect", flag, *_tls_flags(image, "--"), f"docker://{image}"]


def _tls_flags(image: Reference, prefix: str) -> list[str]:
    return [f"{prefix}tls-verify=false"] if image.is_on_loopback else []
