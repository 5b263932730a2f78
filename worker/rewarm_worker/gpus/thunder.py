"""Thunder's virtual GPUs, which a sandbox uses through a credential and a preloaded library."""

import base64
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import httpx
import structlog
import tenacity

from rewarm import AsyncClient
from rewarm import v1 as pb
from rewarm._system import downloads
from rewarm._system.files import expand_home
from rewarm.errors import FailedPrecondition, RewarmError, SetupError, Unavailable
from rewarm_worker.driver import BindMount
from rewarm_worker.gpus import GpuAttachment
from rewarm_worker.settings import Settings
from rewarm_worker.system import records
from rewarm_worker.system.sandbox_dir import SandboxDir

log = structlog.get_logger()

_LIBRARY = "/etc/thunder/libthunder.so"
_PROGRAMS, _LIBRARIES = "/usr/bin", "/usr/lib/x86_64-linux-gnu"
_NVIDIA_FILES = (
    f"{_PROGRAMS}/nvidia-smi",
    f"{_LIBRARIES}/libcuda.so.1",
    f"{_LIBRARIES}/libnvidia-ml.so.1",
)
_MAX_BYTES, _DOWNLOAD_SECONDS = 512 * 2**20, 600
_CONFIG, _CA_BUNDLE = "/etc/thunder/config.json", Path("/etc/ssl/certs/ca-certificates.crt")
_TELEMETRY = "https://telemetry.thundercompute.com:2096"
_MINT_SECONDS, _REDEEM_SECONDS, _CALL_SECONDS, _RETRY_SECONDS = 40, 15, 5, 90


class ThunderGpus:
    def __init__(self, client: AsyncClient, worker_id: str, files: Sequence[BindMount]) -> None:
        """With no `files`, the provider cannot attach, but still confirms and releases."""
        self._client = client
        self._worker_id = worker_id
        self._files = files

    async def attach(self, folder: SandboxDir, env: Mapping[str, str]) -> GpuAttachment:
        if not self._files:
            raise FailedPrecondition("HOST_UNFIT", "the worker lacks the files for virtual GPUs")
        try:
            config: dict[str, object] = await tenacity.AsyncRetrying(
                retry=tenacity.retry_if_exception_type(Unavailable),
                wait=tenacity.wait_random_exponential(multiplier=0.5, max=8),
                stop=tenacity.stop_after_attempt(5) | tenacity.stop_after_delay(_RETRY_SECONDS),
                reraise=True,
            )(self._enroll, folder)
            await self.confirm(folder)
        except RewarmError as error:
            raise FailedPrecondition("GPU_SETUP_FAILED", f"no virtual GPUs: {error}") from None
        records.replace(path := folder.path / "thunder.json", json.dumps(config).encode())
        # The image may run as any user. On the host, the folder's mode keeps the file private.
        path.chmod(0o644)
        binds = [*self._files, BindMount(path, _CONFIG)]
        if _CA_BUNDLE.is_file():
            binds.append(BindMount(_CA_BUNDLE, "/etc/thunder/ca-certificates.crt"))
        return GpuAttachment(environment(env), binds)

    async def confirm(self, folder: SandboxDir) -> None:
        """Confirm the enrollment. Repeating this rebuilds a record that the store has lost."""
        await self._client.with_options(timeout=_MINT_SECONDS).confirm_enrollment(
            worker_id=self._worker_id,
            sandbox_id=folder.record.sandbox.sandbox_id,
            enrollment_token_id=folder.record.enrollment_token_id,
            client_id=folder.record.client_id,
        )

    async def release(self, folder: SandboxDir) -> None:
        """Request the revocation. Once the control plane has recorded it, it finishes the job."""
        if token_id := folder.record.enrollment_token_id:
            client = self._client.with_options(timeout=_CALL_SECONDS, retry=False)
            await client.delete_client_enrollment(
                worker_id=self._worker_id,
                sandbox_id=folder.record.sandbox.sandbox_id,
                enrollment_token_id=token_id,
            )
            folder.record.enrollment_token_id = folder.record.client_id = ""

    async def _enroll(self, folder: SandboxDir) -> dict[str, object]:
        """Mint and redeem a token. A retry needs a new one, since a lost response spends it."""
        record = folder.record
        client = self._client.with_options(timeout=_MINT_SECONDS, retry=False)
        minted = await client.create_client_enrollment(
            worker_id=self._worker_id, sandbox_id=record.sandbox.sandbox_id
        )
        record.enrollment_token_id = minted.enrollment_token_id
        folder.save()
        config = client_config(minted.central_url, await _redeem(minted))
        record.client_id = str(config["clientId"])
        folder.save()
        if config["gpuCount"] != record.claim.resources.gpu_count:
            message = f"Thunder granted {config['gpuCount']} GPUs, not those that were reserved"
            raise FailedPrecondition("THUNDER_REFUSED", message)
        return config


def environment(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for virtual GPUs, extending the search paths in `env`."""

    def append(name: str, path: str, separators: str = ":") -> str:
        existing = filter(None, re.split(f"[{separators}]", env.get(name, "")))
        return ":".join(dict.fromkeys([*existing, path]))

    return {
        "LD_PRELOAD": append("LD_PRELOAD", _LIBRARY, ": "),
        "LD_LIBRARY_PATH": append("LD_LIBRARY_PATH", _LIBRARIES),
        "PATH": append("PATH", _PROGRAMS),
        "NVIDIA_VISIBLE_DEVICES": "void",
    }


def client_config(central_url: str, response: bytes) -> dict[str, object]:
    """Build Thunder's config.json. The JWT is only decoded: Thunder checks its signature."""
    try:
        granted = json.loads(response)
        payload = json.loads(base64.urlsafe_b64decode(granted["jwt"].split(".")[1] + "=="))
        config = {key: payload[key] for key in ("orgId", "clientId", "gpuType", "gpuCount")}
        config |= {"authToken": granted["authToken"], "claims": granted["jwt"]}
        if not all(config.values()) or not isinstance(config["gpuCount"], int):
            raise ValueError
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Unavailable("THUNDER_UNAVAILABLE", "Thunder's credential cannot be read") from None
    return config | {
        "deviceId": config["clientId"],
        "centralApiUrl": central_url.rstrip("/"),
        "enableGrpcTls": False,
        "thunderdDiscoveryEnabled": True,
        "telemetryCollector": _TELEMETRY,
    }


async def _redeem(minted: pb.CreateClientEnrollmentResponse) -> bytes:
    """Redeem the token. Errors omit Thunder's response, since it could echo the token."""
    try:
        async with downloads.http_client(minted.central_url, timeout=_REDEEM_SECONDS) as http:
            response = await http.post(
                f"{minted.central_url.rstrip('/')}/api/v1/enrollment-tokens/enroll",
                headers={"Authorization": f"Bearer {minted.enrollment_token}"},
                json={"hostname": minted.display_name},
            )
    except httpx.HTTPError as error:
        message = f"Thunder did not answer the token's redemption ({type(error).__name__})"
        raise Unavailable("THUNDER_UNAVAILABLE", message) from None
    if response.is_success:
        return response.content
    message = f"Thunder answered the token's redemption with HTTP {response.status_code}"
    if response.status_code == 429 or response.is_server_error:
        raise Unavailable("THUNDER_UNAVAILABLE", message)
    raise FailedPrecondition("THUNDER_REFUSED", message)


async def prepare_mounts(settings: Settings, folder: Path) -> list[BindMount]:
    """Return the mounts for virtual GPUs, or none if this worker cannot offer those."""
    try:
        if settings.thunder_library:
            digest = settings.thunder_library_sha256 or ""
            library = await _fetch_library(settings.thunder_library, digest, folder)
        elif settings.thunder_installer:
            library = await _fetch_installer_library(settings.thunder_installer, folder)
        else:
            return []
        return [BindMount(library, _LIBRARY), *_find_nvidia_files(settings.nvidia_root)]
    except SetupError as error:
        log.error("offering no virtual GPUs", reason=str(error))
        return []


def _find_nvidia_files(root: Path) -> list[BindMount]:
    binds = [BindMount((root / target.lstrip("/")).resolve(), target) for target in _NVIDIA_FILES]
    if missing := [str(bind.source) for bind in binds if not bind.source.is_file()]:
        raise SetupError(f"NVIDIA's files are missing ({', '.join(missing)}); see --nvidia-root")
    return binds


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
    records.replace(path, content)
    path.chmod(0o755)
    return path


def _read_library(path: Path) -> bytes:
    try:
        with expand_home(path).open("rb") as stream:
            return stream.read(_MAX_BYTES)
    except OSError as error:
        raise SetupError(f"cannot read --thunder-library {path}: {error.strerror}") from None
