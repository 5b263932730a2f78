"""1,000 enrollments on two replicas that get SIGKILL, while a fifth of calls to Thunder fail."""

import asyncio
import random

import httpx
import psutil
import pytest
import tenacity

from rewarm._values.times import timestamp
from rewarm.client.replicas import is_retryable
from tests.support import forks
from tests.support.processes import PLAIN_HTTP, eventually
from tests.support.thunder import (
    API_TOKEN,
    GPUS,
    Thunder,
    client_id_in,
    gpu_worker,
    pending_revocations,
)

ENROLLMENTS, CONCURRENCY, KILL_EVERY, TOKEN_TTL = 1000, 50, 220, 15


class Owners:
    """Takes each sandbox or machine through one randomly chosen scenario."""

    def __init__(self, clients, http):
        self.clients, self.http = clients, http
        self.kept, self.responses, self.started = set(), [], 0

    async def call(self, rng, name, **fields):
        async def attempt():
            try:
                response = await getattr(rng.choice(self.clients), name)(**fields)
            except Exception as error:
                self.responses.append(str(error))
                raise
            self.responses.append(str(response))
            return response

        retry = tenacity.retry_if_exception(is_retryable)
        return await tenacity.AsyncRetrying(retry=retry, wait=tenacity.wait_random(0, 0.2))(attempt)

    async def redeem(self, created):
        """Return the client's id, or None on a failure, after which the client may still exist."""
        headers = {"Authorization": f"Bearer {created.enrollment_token}"}
        try:
            body = {"hostname": created.display_name}
            response = await self.http.post(
                "/api/v1/enrollment-tokens/enroll", headers=headers, json=body
            )
        except httpx.HTTPError:
            return None
        return client_id_in(response.json()["jwt"]) if response.is_success else None

    async def sandbox(self, number, rng):
        owner = {"worker_id": f"w{number % 5}", "sandbox_id": f"box{number}"}
        scenario = rng.choice(
            ["kept", "released", "deleted", "replaced", "unredeemed", "unconfirmed"]
        )
        await self.call(rng, "reserve", resources=GPUS, ttl={"seconds": 3600}, **owner)
        client_id, wanted = None, 1 + (scenario == "replaced")
        while wanted:
            created = await self.call(rng, "create_client_enrollment", **owner)
            client_id = scenario == "unredeemed" or await self.redeem(created)
            wanted -= bool(client_id)
        token = {"enrollment_token_id": created.enrollment_token_id}
        if not scenario.startswith("un"):
            await self.call(rng, "confirm_enrollment", client_id=client_id, **owner, **token)
        if scenario in ("kept", "replaced"):
            self.kept.add(created.display_name)
        elif scenario == "deleted":
            await self.call(rng, "delete_client_enrollment", **owner, **token)
        else:
            await self.call(rng, "release", sandbox_id=owner["sandbox_id"])

    async def machine(self, number, rng):
        created = await self.call(
            rng, "create_node_enrollment", machine_id=f"m{number}", pool="default"
        )
        headers = {"Authorization": f"Bearer {created.enrollment_token}"}
        await self.http.post(
            "/sim/node/enroll", headers=headers, data={"name": created.display_name}
        )
        if rng.random() < 0.5:
            self.kept.add(created.display_name)
        else:
            await self.call(rng, "delete_machine", machine_id=f"m{number}")

    async def run(self, numbers):
        for number in numbers:
            self.started += 1
            await (self.sandbox if number % 10 else self.machine)(number, random.Random(number))


@pytest.mark.timeout(600)
async def test_no_enrollment_or_secret_leaks_despite_faults_and_crashes(
    start_process, start_broker, redis, tmp_path
):
    switches = {"used_token_delete": "leaves-live", "unused_token_delete": "404-redeemable"}
    faults = "--fault-rate", 0.2, "--seed", 7
    thunder = start_process(Thunder(tmp_path, *faults, known_zone_name="second", **switches))
    flags = "--thunder-token-ttl", TOKEN_TTL, "--log-level", "debug"
    replicas = [
        start_broker(
            thunder, *flags, "--thunder-reap-interval", 10, redis_url=redis.url, env=forks.NEVER
        )
        for _ in range(2)
    ]
    admin = replicas[0].client(timeout=60)
    for number in range(5):
        admin.register_worker(gpu_worker(f"w{number}"))
    eventually(lambda: admin.get_fleet_summary().virtual_gpus.capacity, timeout=60)

    async with httpx.AsyncClient(
        base_url=thunder.url, limits=httpx.Limits(max_keepalive_connections=0), **PLAIN_HTTP
    ) as http:
        owners = Owners([server.async_client(timeout=60, retry=False) for server in replicas], http)
        numbers = iter(range(ENROLLMENTS))
        working = asyncio.gather(*(owners.run(numbers) for _ in range(CONCURRENCY)))
        for kill in range(1, ENROLLMENTS // KILL_EVERY + 1):
            await asyncio.to_thread(
                eventually,
                lambda kill=kill: owners.started >= kill * KILL_EVERY or working.done(),
                300,
            )
            replicas[kill % 2].kill()
            await asyncio.to_thread(replicas[kill % 2].start)
        await working
        await asyncio.gather(*(client.close() for client in owners.clients))

    eventually(lambda: not pending_revocations(admin), timeout=180)
    # A token whose id was lost with a response or a server cannot be deleted, only expire.
    thunder.control(advance_clock=TOKEN_TTL)
    state = thunder.state()
    members = state["clients"] | state["hosts"]
    live = sorted(members[member_id]["displayName"] for member_id in thunder.live())
    assert live == sorted(owners.kept)
    assert state["redeemable"] == []
    until = max(each["end"] or 0 for each in state["usage"]["clients"].values())
    held = sum(
        each["gpuCount"] * max(0, (each["end"] or until) - each["start"])
        for each in state["usage"]["clients"].values()
    )
    period, expected = {"until_time": timestamp(until)}, pytest.approx(held, abs=0.1)
    eventually(lambda: admin.get_gpu_usage(**period).gpu_seconds == expected, timeout=120)
    calls = [call for call in state["requests"] if call["route"] != "redeem-node"]
    assert 0.15 < sum(bool(call["fault"]) for call in calls) / len(calls) < 0.25
    assert len(live) > 250
    exposed_text = [
        *owners.responses,
        redis.contents().decode(),
        *(process.log for process in (*replicas, thunder)),
    ]
    exposed_text += [str(psutil.Process(process.popen.pid).cmdline()) for process in replicas]
    assert API_TOKEN not in "".join(exposed_text)
