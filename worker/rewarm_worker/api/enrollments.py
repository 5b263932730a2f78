"""Confirms each virtual GPU enrollment after every registration, in case the store lost it."""

import asyncio
from collections.abc import Iterable

from rewarm import v1 as pb
from rewarm.errors import FailedPrecondition, RewarmError, SetupError
from rewarm_worker.sandboxes.context import WorkerContext
from rewarm_worker.sandboxes.sandbox import Sandbox

_PAUSE_SECONDS = 5
_REVOKED = "its virtual GPUs have been revoked"


class EnrollmentConfirmer:
    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        # By launch id: the number of the last registration after which it was confirmed.
        self._confirmed: dict[str, int] = {}
        self._in_progress: dict[str, asyncio.Task[None]] = {}

    def confirm_all(self, sandboxes: Iterable[Sandbox], times_registered: int) -> None:
        enrolled = {
            sandbox.launch_id: sandbox
            for sandbox in sandboxes
            if sandbox.folder.record.client_id and sandbox.status.state == pb.SANDBOX_STATE_RUNNING
        }
        self._confirmed = {key: self._confirmed.get(key, 0) for key in enrolled}
        for launch_id, sandbox in enrolled.items():
            if self._confirmed[launch_id] < times_registered and launch_id not in self._in_progress:
                confirming = self._confirm(sandbox, times_registered)
                self._in_progress[launch_id] = asyncio.create_task(confirming)

    async def _confirm(self, sandbox: Sandbox, times_registered: int) -> None:
        launch_id = sandbox.launch_id
        try:
            await self._context.thunder.confirm(sandbox.folder)
        except (RewarmError, SetupError) as error:
            sandbox.log.warning("could not confirm its virtual GPUs", error=str(error))
            if not (isinstance(error, FailedPrecondition) and error.reason == "ENROLLMENT_REVOKED"):
                await asyncio.sleep(_PAUSE_SECONDS)
                return
            if _REVOKED not in sandbox.status.warnings:
                sandbox.status.warnings.append(_REVOKED)
                self._context.status_changed.set()
        finally:
            del self._in_progress[launch_id]
        self._confirmed[launch_id] = times_registered
