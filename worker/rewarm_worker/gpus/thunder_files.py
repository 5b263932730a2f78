"""The files that a Thunder client needs: Thunder's library, and NVIDIA's user-space ones."""

import hashlib
import re
from pathlib import Path

import structlog

from rewarm._system import downloads
from rewarm._system.files import expanded
from rewarm.errors import SetupError
from rewarm_worker.driver import BindMount
from rewarm_worker.settings import Settings
from rewarm_worker.system import records

log = structlog.get_logger()

LIBRARY = "/etc/thunder/libthunder.so"
PROGRAMS, LIBRARIES = "/usr/bin", "/usr/lib/x86_64-linux-gnu"
_NVIDIA_FILES = (
    f"{PROGRAMS}/nvidia-smi",
    f"{LIBRARIES}/libcuda.so.1",
    f"{LIBRARIES}/libnvidia-ml.so.1",
)
_MAX_LIBRARY_BYTES, _DOWNLOAD_SECONDS = 512 * 2**20, 600


async def prepare(settings: Settings, folder: Path) -> list[BindMount]:
    """Return the mounts for virtual GPUs, or none if this worker cannot offer those."""
    try:
        if settings.thunder_library:
            digest = settings.thunder_library_sha256 or ""
            library = await _fetch_library(settings.thunder_library, digest, folder)
        elif settings.thunder_installer:
            library = await _fetch_installer_library(settings.thunder_installer, folder)
        else:
            return []
        return [BindMount(library, LIBRARY), *_find_nvidia_files(settings.nvidia_root)]
    except SetupError as error:
        log.error("offering no virtual GPUs", reason=str(error))
        return []


def _find_nvidia_files(root: Path) -> list[BindMount]:
    binds = [BindMount((root / each.lstrip("/")).resolve(), each) for each in _NVIDIA_FILES]
    if missing := [str(bind.source) for bind in binds if not bind.source.is_file()]:
        raise SetupError(f"NVIDIA's files are missing ({', '.join(missing)}); see --nvidia-root")
    return binds


async def _fetch_installer_library(url: str, folder: Path) -> Path:
    """The installer is only read, for the library's digest and address."""
    script = (await downloads.thunder_installer(url)).decode(errors="replace")
    digest = re.search(r'^\s*libthunder_sha256="([0-9a-f]{64})"', script, re.MULTILINE)
    base = re.search(r"^\s*default_artifact_base_url='([^']+)'", script, re.MULTILINE)
    if not (digest and base):
        raise SetupError("the installer names no library and digest; give --thunder-library")
    return await _fetch_library(f"{base[1].rstrip('/')}/libthunder.so", digest[1], folder)


async def _fetch_library(source: str, digest: str, folder: Path) -> Path:
    """From a URL or a path into a copy of our own, so that it stays as it was checked."""
    digest = digest.strip().lower()
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise SetupError("--thunder-library needs --thunder-library-sha256, of 64 hex digits")
    path = folder / f"libthunder-{digest}.so"
    if path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() == digest:
        return path
    if "://" in source:
        content = await downloads.download(
            source, "the library", _MAX_LIBRARY_BYTES, _DOWNLOAD_SECONDS
        )
    else:
        content = _read(Path(source))
    if (found := hashlib.sha256(content).hexdigest()) != digest:
        raise SetupError(f"Thunder's library has the SHA-256 {found}, not {digest}")
    records.replace(path, content)
    path.chmod(0o755)
    return path


def _read(path: Path) -> bytes:
    try:
        with expanded(path).open("rb") as stream:
            return stream.read(_MAX_LIBRARY_BYTES)
    except OSError as error:
        raise SetupError(f"cannot read --thunder-library {path}: {error.strerror}") from None
