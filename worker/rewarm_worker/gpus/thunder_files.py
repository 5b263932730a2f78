"""The files that a sandbox with virtual GPUs mounts: Thunder's library, NVIDIA's, and a CA bundle.

A process maps these files, so their bytes must not change under it. The worker therefore copies
them, each sandbox links those copies, and a snapshot carries its sandbox's links to any restore.
"""

import hashlib
import re
import shutil
import ssl
from pathlib import Path

import structlog

from rewarm._system import downloads
from rewarm._system.files import expand_home
from rewarm.errors import SetupError
from rewarm_worker.driver import BindMount
from rewarm_worker.settings import Settings
from rewarm_worker.system import file_ops

log = structlog.get_logger()

LIBRARY, CA_BUNDLE = "/etc/thunder/libthunder.so", "/etc/thunder/ca-certificates.crt"
SYSTEM_CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
NVIDIA_PROGRAMS, NVIDIA_LIBRARIES = "/usr/bin", "/usr/lib/x86_64-linux-gnu"
_NVIDIA_FILES = (
    f"{NVIDIA_PROGRAMS}/nvidia-smi",
    f"{NVIDIA_LIBRARIES}/libcuda.so.1",
    f"{NVIDIA_LIBRARIES}/libnvidia-ml.so.1",
)
# Each file's name in the worker's copy, a sandbox's folder and a snapshot, by its mount's target.
_NAMES = {path: f"gpu.{Path(path).name}" for path in (LIBRARY, CA_BUNDLE, *_NVIDIA_FILES)}
_MAX_BYTES, _DOWNLOAD_SECONDS = 512 * 2**20, 600


def has_library(folder: Path) -> bool:
    return (folder / _NAMES[LIBRARY]).exists()


def link_files(source: Path, destination: Path) -> list[BindMount]:
    """Link the files that one folder has into another, and return the links' mounts."""
    binds = []
    for target, name in _NAMES.items():
        if (source / name).exists():
            (path := destination / name).hardlink_to(source / name)
            # The image may run as any user. On the host, the folder's mode keeps others out.
            path.chmod(0o755)
            binds.append(BindMount(path, target))
    return binds


async def prepare(settings: Settings, folder: Path) -> Path | None:
    """Return a folder of the files for cold starts, or None if there is no usable library."""
    try:
        if settings.thunder_library:
            digest = settings.thunder_library_sha256 or ""
            library = await _fetch_library(settings.thunder_library, digest, folder)
        elif settings.thunder_installer:
            library = await _fetch_installer_library(settings.thunder_installer, folder)
        else:
            return None
        return _copy_files(library, settings.nvidia_root, folder / "thunder")
    except (SetupError, OSError) as error:
        log.error("offering no virtual GPUs", reason=str(error))
        return None


def _copy_files(library: Path, nvidia_root: Path, copies: Path) -> Path:
    """Fill the folder afresh. Running sandboxes keep the earlier files through their links."""
    shutil.rmtree(copies, ignore_errors=True)
    copies.mkdir()
    (copies / _NAMES[LIBRARY]).hardlink_to(library)
    sources = {target: nvidia_root / target.lstrip("/") for target in _NVIDIA_FILES}
    sources[CA_BUNDLE] = Path(ssl.get_default_verify_paths().cafile or SYSTEM_CA_BUNDLE)
    for target, source in sources.items():
        if source.is_file():
            shutil.copyfile(source, copies / _NAMES[target])
    if missing := [str(source) for source in sources.values() if not source.is_file()]:
        log.warning("sandboxes with virtual GPUs get these only from their images", files=missing)
    return copies


async def _fetch_installer_library(url: str, folder: Path) -> Path:
    """Fetch the library that the installer names. The installer is parsed, never run."""
    script = (await downloads.fetch_installer(url)).decode(errors="replace")
    digest = re.search(r'^\s*libthunder_sha256="([0-9a-f]{64})"', script, re.MULTILINE)
    base = re.search(r"^\s*default_artifact_base_url='([^']+)'", script, re.MULTILINE)
    if not (digest and base):
        raise SetupError("the installer names no library and digest; give --thunder-library")
    return await _fetch_library(f"{base[1].rstrip('/')}/libthunder.so", digest[1], folder)


async def _fetch_library(source: str, digest: str, folder: Path) -> Path:
    """Copy the library from a URL or a path, so that it cannot change after it is verified."""
    digest = digest.strip().lower()
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise SetupError("--thunder-library needs --thunder-library-sha256, of 64 hex digits")
    path = folder / f"libthunder-{digest}.so"
    if path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() == digest:
        return path
    if "://" in source:
        content = await downloads.download(source, "the library", _MAX_BYTES, _DOWNLOAD_SECONDS)
    else:
        content = _read_library(Path(source))
    if (actual := hashlib.sha256(content).hexdigest()) != digest:
        raise SetupError(f"Thunder's library has the SHA-256 {actual}, not {digest}")
    file_ops.replace(path, content)
    path.chmod(0o755)
    return path


def _read_library(path: Path) -> bytes:
    try:
        with expand_home(path).open("rb") as stream:
            return stream.read(_MAX_BYTES)
    except OSError as error:
        raise SetupError(f"cannot read --thunder-library {path}: {error.strerror}") from None
