"""Thunder's virtual GPUs, which a sandbox uses through a credential and a preloaded library."""

import asyncio
import contextlib
import json
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import tenacity

from rewarm import AsyncClient
from rewarm import v1 as pb
from rewarm._system import tasks
from rewarm.errors import DeadlineExceeded, FailedPrecondition, RewarmError, SetupError, Unavailable
from rewarm_worker.driver import BindMount
from rewarm_worker.gpus import GpuAttachment, thunder_api, thunder_files
from rewarm_worker.network import thunder_access
from rewarm_worker.system.sandbox_dir import SandboxDir
from rewarm_worker.v1 import ThunderAccess

POLL_SECONDS = 2
_CONFIG, _CONFIG_NAME = "/etc/thunder/config.json", "thunder.json"
# A launch, or a paused sandbox, waits this long for an enrollment, with all its attempts.
_ENROLL_SECONDS = 10
# The control plane retries a mint for most of the call's deadline, and then says what has failed.
_MINT_SECONDS, _CALL_SECONDS, _DELETE_SECONDS = 6, 5, 10
# After a loss of the store, a confirmation waits for Thunder's lists.
_CONFIRM_SECONDS = 40


class PolledClients(NamedTuple):
    response: pb.PollClientEnrollmentsResponse
    by_token_id: Mapping[str, pb.ClientStatus]


class ThunderGpus:
    def __init__(self, client: AsyncClient, worker_id: str, files: Path | None) -> None:
        """With no `files`, the provider cannot attach, but still serves adopted sandboxes."""
        self.resolver = thunder_api.ApiResolver()
        self._client = client
        self._worker_id = worker_id
        self._files = files
        self._poll_lock = asyncio.Lock()
        self._polled: PolledClients | None = None
        self._next_poll = 0.0

    async def attach(self, folder: SandboxDir, restore_from: Path | None) -> GpuAttachment:
        """Mount the files, and enroll unless the count of GPUs is 0, as in a template's build."""
        if not self._files:
            raise FailedPrecondition("HOST_UNFIT", "the worker lacks the files for virtual GPUs")
        if restore_from and not thunder_files.has_library(restore_from):
            message = "the snapshot was taken without the library for virtual GPUs"
            raise FailedPrecondition("RESTORE_FAILED", message)
        binds = thunder_files.link_files(restore_from or self._files, folder.path)
        (config := folder.path / _CONFIG_NAME).write_text("{}")
        # The image may run as any user. On the host, the folder's mode keeps the file private.
        config.chmod(0o644)
        if folder.record.claim.resources.gpu_count:
            await self.enroll(folder)
        # A mount on the image's own path would keep a package from installing its bundle there.
        has_bundle = any(bind.target == thunder_files.CA_BUNDLE for bind in binds)
        links = {thunder_files.SYSTEM_CA_BUNDLE: thunder_files.CA_BUNDLE} if has_bundle else {}
        return GpuAttachment([*binds, BindMount(config, _CONFIG)], links)

    def environment(self, folder: SandboxDir, env: Mapping[str, str]) -> dict[str, str]:
        def append(name: str, path: str, separators: str = ":") -> str:
            existing = filter(None, re.split(f"[{separators}]", env.get(name, "")))
            return ":".join(dict.fromkeys([*existing, path]))

        return {
            "LD_PRELOAD": append("LD_PRELOAD", thunder_files.LIBRARY, ": "),
            "LD_LIBRARY_PATH": append("LD_LIBRARY_PATH", thunder_files.NVIDIA_LIBRARIES),
            "PATH": append("PATH", thunder_files.NVIDIA_PROGRAMS),
            "NVIDIA_VISIBLE_DEVICES": "void",
        }

    async def enroll(self, folder: SandboxDir) -> None:
        """Give the sandbox a new client, which replaces any that it has. Raise within seconds."""
        problem = f"Thunder did not answer within {_ENROLL_SECONDS} s"

        async def attempt() -> None:
            nonlocal problem
            try:
                await self._enroll_once(folder)
            except DeadlineExceeded:
                raise
            except RewarmError as error:
                problem = str(error)
                raise

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type((Unavailable, DeadlineExceeded)),
            wait=tenacity.wait_random_exponential(multiplier=0.25, max=2),
            stop=tenacity.stop_after_attempt(5),
            reraise=True,
        )
        with contextlib.suppress(RewarmError):
            if await tasks.finishes_within(_ENROLL_SECONDS, retrying(attempt)):
                return
        raise FailedPrecondition("GPU_SETUP_FAILED", f"no virtual GPUs: {problem}")

    async def confirm(self, folder: SandboxDir, client_id: str) -> None:
        """Confirm the enrollment. Repeating this rebuilds a record that the store has lost."""
        await self._client.with_options(timeout=_CONFIRM_SECONDS).confirm_enrollment(
            worker_id=self._worker_id,
            sandbox_id=folder.record.sandbox.sandbox_id,
            enrollment_token_id=folder.record.enrollment_token_id,
            client_id=client_id,
        )

    async def poll(self) -> PolledClients | None:
        """Return the state of the worker's clients, or None in an outage. Callers share a call."""
        async with self._poll_lock:
            if time.monotonic() >= self._next_poll:
                client = self._client.with_options(timeout=_CALL_SECONDS, retry=False)
                self._polled = None
                with contextlib.suppress(RewarmError, SetupError):
                    response = await client.poll_client_enrollments(worker_id=self._worker_id)
                    by_token_id = {it.enrollment_token_id: it for it in response.clients}
                    self._polled = PolledClients(response, by_token_id)
                self._next_poll = time.monotonic() + POLL_SECONDS / 2
        return self._polled

    async def release(self, folder: SandboxDir) -> None:
        """Request the revocation. Once the control plane has recorded it, it finishes the job."""
        if folder.record.enrollment_token_id:
            await self.revoke(folder, wait=False)

    async def revoke(self, folder: SandboxDir, *, wait: bool) -> bool:
        """Revoke the client. With `wait`, return whether all the sandbox's clients are dead."""
        record, client = folder.record, self._client.with_options(timeout=_DELETE_SECONDS)
        response = await client.delete_client_enrollment(
            worker_id=self._worker_id,
            sandbox_id=record.sandbox.sandbox_id,
            enrollment_token_id=record.enrollment_token_id,
            allow_new_enrollment=True,
            wait=wait,
        )
        record.enrollment_token_id = record.client_id = ""
        return response.is_revoked

    async def _enroll_once(self, folder: SandboxDir) -> None:
        """Mint and redeem a token. A retry needs a new one, since a lost response spends it."""
        record = folder.record
        client = self._client.with_options(timeout=_MINT_SECONDS, retry=False)
        minted = await client.create_client_enrollment(
            worker_id=self._worker_id, sandbox_id=record.sandbox.sandbox_id
        )
        record.enrollment_token_id, record.client_id = minted.enrollment_token_id, ""
        folder.save()
        granted = await thunder_api.redeem(minted)
        addresses = await self.resolver.resolve(minted.central_url)
        access = ThunderAccess(
            api_url=minted.central_url, api_addresses=addresses, nodes=minted.nodes
        )
        config = thunder_api.client_config(thunder_access.url_in_sandbox(access), granted)
        await self.confirm(folder, str(config["clientId"]))
        if config["gpuCount"] != record.claim.resources.gpu_count:
            message = f"Thunder granted {config['gpuCount']} GPUs, not those that were reserved"
            raise FailedPrecondition("THUNDER_REFUSED", message)
        _overwrite(folder.path / _CONFIG_NAME, json.dumps(config).encode())
        record.client_id = str(config["clientId"])
        record.thunder_access.CopyFrom(access)
        folder.save()


def _overwrite(path: Path, content: bytes) -> None:
    """Replace a mounted JSON file's content in one write. The mount would not follow a rename."""
    with path.open("r+b", buffering=0) as stream:
        stream.write(content.ljust(path.stat().st_size))
