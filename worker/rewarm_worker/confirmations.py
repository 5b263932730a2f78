"""Confirms each virtual GPU enrollment after every registration, in case the store has lost it."""

import asyncio
from collections.abc import Iterable

from rewarm import v1 as pb
from rewarm.errors import FailedPrecondition, RewarmError, SetupError
from rewarm_worker.sandboxes.sandbox import Sandbox
from rewarm_worker.sandboxes.works import Works

_PAUSE_SECONDS = 5
_REVOKED = "its virtual GPUs have been revoked"


class Confirmations:
    def __init__(self, works: Works) -> None:
        self._works = works
        # By launch id: the number of the last registration that has had its answer.
        self._confirmed: dict[str, int] = {}
        self._under_way: dict[str, asyncio.Task[None]] = {}

    def catch_up(self, sandboxes: Iterable[Sandbox], times_registered: int) -> None:
        enrolled = {
            each.folder.launch_id: each
            for each in sandboxes
            if each.folder.record.client_id and each.status.state == pb.SANDBOX_STATE_RUNNING
        }
        self._confirmed = {key: self._confirmed.get(key, 0) for key in enrolled}
        for launch_id, sandbox in enrolled.items():
            if self._confirmed[launch_id] < times_registered and launch_id not in self._under_way:
                confirming = self._confirm(sandbox, times_registered)
                self._under_way[launch_id] = asyncio.create_task(confirming)

    async def _confirm(self, sandbox: Sandbox, times_registered: int) -> None:
        launch_id = sandbox.folder.launch_id
        try:
            await self._works.thunder.confirm(sandbox.folder)
        except (RewarmError, SetupError) as error:
            sandbox.log.warning("not confirmed", error=str(error))
            if not (isinstance(error, FailedPrecondition) and error.reason == "ENROLLMENT_REVOKED"):
                await asyncio.sleep(_PAUSE_SECONDS)
                return
            if _REVOKED not in sandbox.status.warnings:
                sandbox.status.warnings.append(_REVOKED)
                self._works.changed()
        finally:
            del self._under_way[launch_id]
        self._confirmed[launch_id] = times_registered
