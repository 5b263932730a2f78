"""A thousand enrollments on two replicas, with a fifth of Thunder's calls failing, and SIGKILLs."""

import asyncio
import random

import httpx
import psutil
import pytest
import tenacity

from rewarm.client.replicas import is_the_replicas_fault
from tests.support.processes import PLAIN_HTTP, eventually
from tests.support.thunder import API_TOKEN, GPUS, Thunder, client_id_in, gpu_worker, pending

ENROLLMENTS, AT_ONCE, KILL_EVERY, TOKEN_TTL = 1000, 50, 220, 15


class Owners:
    """Each sandbox or machine meets one of the fates that a real one can."""

    def __init__(self, clients, http):
        self.clients, self.http = clients, http
        self.kept, self.said, self.started = set(), [], 0

    async def call(self, chance, name, **fields):
        async def attempt():
            try:
                response = await getattr(chance.choice(self.clients), name)(**fields)
            except Exception as error:
                self.said.append(str(error))
                raise
            self.said.append(str(response))
            return response

        retry = tenacity.retry_if_exception(is_the_replicas_fault)
        return await tenacity.AsyncRetrying(retry=retry, wait=tenacity.wait_random(0, 0.2))(attempt)

    async def redeem(self, created):
        """None if the answer is lost, though a client may have come of it."""
        headers = {"Authorization": f"Bearer {created.enrollment_token}"}
        try:
            body = {"hostname": created.display_name}
            answer = await self.http.post(
                "/api/v1/enrollment-tokens/enroll", headers=headers, json=body
            )
        except httpx.HTTPError:
            return None
        return client_id_in(answer.json()["jwt"]) if answer.is_success else None

    async def sandbox(self, number, chance):
        owner = {"worker_id": f"w{number % 5}", "sandbox_id": f"box{number}"}
        fate = chance.choice(
            ["kept", "released", "deleted", "replaced", "unredeemed", "unconfirmed"]
        )
        await self.call(chance, "reserve", resources=GPUS, ttl={"seconds": 3600}, **owner)
        client_id, wanted = None, 1 + (fate == "replaced")
        while wanted:
            created = await self.call(chance, "create_client_enrollment", **owner)
            client_id = fate == "unredeemed" or await self.redeem(created)
            wanted -= bool(client_id)
        token = {"enrollment_token_id": created.enrollment_token_id}
        if not fate.startswith("un"):
            await self.call(chance, "confirm_enrollment", client_id=client_id, **owner, **token)
        if fate in ("kept", "replaced"):
            self.kept.add(created.display_name)
        elif fate == "deleted":
            await self.call(chance, "delete_client_enrollment", **owner, **token)
        else:
            await self.call(chance, "release", sandbox_id=owner["sandbox_id"])

    async def machine(self, number, chance):
        created = await self.call(
            chance, "create_node_enrollment", machine_id=f"m{number}", pool="default"
        )
        headers = {"Authorization": f"Bearer {created.enrollment_token}"}
        await self.http.post(
            "/sim/node/enroll", headers=headers, data={"name": created.display_name}
        )
        if chance.random() < 0.5:
            self.kept.add(created.display_name)
        else:
            await self.call(chance, "delete_machine", machine_id=f"m{number}")

    async def live(self, numbers):
        for number in numbers:
            self.started += 1
            await (self.sandbox if number % 10 else self.machine)(number, random.Random(number))


@pytest.mark.timeout(600)
async def test_nothing_leaks_whatever_crashes(running, start_broker, redis, tmp_path):
    awkward = {"used_token_delete": "leaves-live", "unused_token_delete": "404-redeemable"}
    faults = "--fault-rate", 0.2, "--seed", 7
    thunder = running(Thunder(tmp_path, *faults, known_zone_name="second", **awkward))
    flags = "--thunder-token-ttl", TOKEN_TTL, "--log-level", "debug"
    replicas = [
        start_broker(thunder, *flags, "--thunder-reap-interval", 10, redis_url=redis.url)
        for _ in range(2)
    ]
    admin = replicas[0].client(timeout=60)
    for number in range(5):
        admin.register_worker(gpu_worker(f"w{number}"))

    async with httpx.AsyncClient(
        base_url=thunder.url, limits=httpx.Limits(max_keepalive_connections=0), **PLAIN_HTTP
    ) as http:
        owners = Owners([each.async_client(timeout=60, retry=False) for each in replicas], http)
        numbers = iter(range(ENROLLMENTS))
        working = asyncio.gather(*(owners.live(numbers) for _ in range(AT_ONCE)))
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

    eventually(lambda: not pending(admin), timeout=180)
    # Tokens whose ids were lost with an answer, or with a server, can only expire.
    thunder.control(advance_clock=TOKEN_TTL)
    state = thunder.state()
    live = sorted(
        each["displayName"] for each in (*state["clients"].values(), *state["hosts"].values())
    )
    assert live == sorted(owners.kept)
    assert state["redeemable"] == []
    calls = [each for each in state["requests"] if each["route"] != "redeem-node"]
    assert 0.15 < sum(bool(each["fault"]) for each in calls) / len(calls) < 0.25
    assert len(live) > 250
    outside = [
        *owners.said,
        redis.contents().decode(),
        *(each.log for each in (*replicas, thunder)),
    ]
    outside += [str(psutil.Process(each.popen.pid).cmdline()) for each in replicas]
    assert API_TOKEN not in "".join(outside)
