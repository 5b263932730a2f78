"""A worker with the real registration loop and admission rule, whose sandboxes are only claims."""

import asyncio

import rewarm
from rewarm import v1 as pb
from rewarm.errors import AlreadyExists, ResourceExhausted
from rewarm_worker.admission import claims
from rewarm_worker.v1 import Claim
from tests.chaos.calls import to_dict
from tests.support.thunder import client_id_in


class Worker:
    def __init__(self, request, addresses, history, calls, thunder_http):
        self.id = request.worker_id
        self.running = {}
        self._client = rewarm.AsyncClient(addresses, sticky=True)
        self.registration = rewarm.Registration(self._client, request)
        self._room = claims.Capacity(request.capacity.cpu_millis, request.capacity.memory_bytes)
        self._history, self._calls, self._http = history, calls, thunder_http
        self._enrolled = {}
        history.record("worker", **to_dict(request))
        self._report()

    async def run(self):
        async with self._client, asyncio.TaskGroup() as group:
            group.create_task(self.registration.run())
            confirmed_at = 0
            while True:
                for sandbox_id in list(self.registration.duplicate_sandbox_ids):
                    self.stop(sandbox_id, "duplicate")
                if confirmed_at != self.registration.times_registered:
                    confirmed_at = self.registration.times_registered
                    for enrollment in self._enrolled.values():
                        group.create_task(
                            self._calls.until_definite("confirm_enrollment", **enrollment)
                        )
                await asyncio.sleep(0.05)

    def launch(self, sandbox_id, resources, reserved=None):
        """Return whether the sandbox was admitted. `reserved` is the response to its Reserve."""
        fields = self._owner(sandbox_id) | {"resources": resources}
        wanted = Claim(sandbox_id=sandbox_id, resources=resources)
        if reserved:
            wanted.create_time.FromJsonString(reserved["reservation"]["create_time"])
        try:
            granted = claims.admit(self._room, 0, wanted, claims.HostUsage(self.running))
        except (ResourceExhausted, AlreadyExists) as error:
            self._history.record("refusal", reason=error.reason, **fields)
            return False
        self.running[sandbox_id] = granted
        self._history.record("launch", **fields)
        self._report()
        return True

    def stop(self, sandbox_id, reason="finished"):
        self._enrolled.pop(sandbox_id, None)
        if self.running.pop(sandbox_id, None):
            self._history.record("stop", reason=reason, **self._owner(sandbox_id))
            self._report()

    async def enroll(self, sandbox_id, confirm=True):
        owner = self._owner(sandbox_id)
        created = (await self._calls.until_definite("create_client_enrollment", **owner)).response
        if created is None:
            return
        redeemed = await self._http.post(
            "/api/v1/enrollment-tokens/enroll",
            headers={"Authorization": f"Bearer {created.pop('enrollment_token')}"},
            json={"hostname": created["display_name"]},
        )
        if not redeemed.is_success:
            return
        self._history.record("redeemed", display_name=created["display_name"], **owner)
        if confirm:
            self._enrolled[sandbox_id] = enrollment = owner | {
                "enrollment_token_id": created["enrollment_token_id"],
                "client_id": client_id_in(redeemed.json()["jwt"]),
            }
            await self._calls.until_definite("confirm_enrollment", **enrollment)

    def _owner(self, sandbox_id):
        return {"worker_id": self.id, "sandbox_id": sandbox_id}

    def _report(self):
        self.registration.report(
            pb.ReportedSandbox(
                sandbox_id=name, resources=claim.resources, create_time=claim.create_time
            )
            for name, claim in self.running.items()
        )
