import asyncio
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from rewarm._rpc import statuses
from rewarm._values.addresses import validate_web_url
from rewarm.errors import FailedPrecondition, SetupError
from rewarm.simulate.thunder.model import SCOPES
from rewarm_server.thunder.transport import ATTEMPT_SECONDS
from tests.support.builders import candidate_ids, refused, status_of
from tests.support.fake_worker import FakeWorker
from tests.support.processes import eventually
from tests.support.thunder import (
    API_TOKEN,
    GPUS,
    create_enrollment,
    enroll,
    gpu_worker,
    pending_revocations,
)

TRANSIENT_FAULTS = [
    {"status": 429, "retry_after": 1},
    {"status": 500, "kind": "error-empty", "times": 3},
    {"status": 502, "kind": "error-html", "after": True},
    *(
        {"kind": kind}
        for kind in ("reset", "redirect", "empty", "truncated", "not-json", "oversized", "nulls")
    ),
    {"kind": "without", "field": "zoneId"},
    {"kind": "without", "field": "enrollmentTokenId"},
]


def test_transient_faults_are_retried(start_broker, thunder):
    client = start_broker(thunder, zone=None).client(timeout=30)
    for number, fault in enumerate(TRANSIENT_FAULTS):
        thunder.control(faults=[{"route": route} | fault for route in ("ensure-zone", "mint")])
        created = client.with_options(retry=False).create_node_enrollment(
            machine_id=f"m{number}", pool=f"p{number}"
        )
        thunder.redeem_node(created)
    assert len(thunder.live()) == len(TRANSIENT_FAULTS)
    assert len(thunder.state()["zones"]) == len(TRANSIENT_FAULTS)


def test_a_token_that_arrives_without_its_secret_is_revoked(client, thunder):
    thunder.fail("mint", kind="without", field="enrollmentToken")
    created = create_enrollment(client)
    eventually(lambda: thunder.state()["redeemable"] == [created.enrollment_token_id])


@pytest.mark.parametrize("fault", [{"status": 503}, {"kind": "hang"}], ids=str)
def test_a_persistent_fault_is_reported_as_unavailable_within_the_callers_deadline(
    client, thunder, fault
):
    thunder.fail("mint", times=None, **fault)
    with refused("UNAVAILABLE", "THUNDER_UNAVAILABLE"):
        client.with_options(timeout=5, retry=False).create_node_enrollment(machine_id="m", pool="p")


def test_refusals_name_the_scope_or_setting_and_are_not_retried(client, thunder, run):
    def refusal_message():
        with refused("FAILED_PRECONDITION") as error:
            create_enrollment(client)
        return error.value.message

    thunder.control(scopes=[name for name in SCOPES if name != "client_enrollment_tokens:create"])
    assert "client_enrollment_tokens:create" in refusal_message()
    assert [check.scope for check in client.check_thunder().checks if check.problem] == [
        "client_enrollment_tokens:create"
    ]
    thunder.control(scopes=SCOPES, faults=[{"route": "mint", "status": 400}])
    assert "GPUs of type 'l40s'" in refusal_message()
    thunder.control(api_token="withdrawn")
    assert "THUNDER_API_TOKEN" in refusal_message()
    assert len(thunder.calls("mint")) == 3 + 2
    assert thunder.state()["redeemable"] == []


@pytest.mark.parametrize("route", ["mint", "delete-token"])
async def test_one_hanging_call_delays_nothing_else(client, thunder, route):
    if route == "delete-token":
        thunder.redeem(create_enrollment(client, "stuck"))
    thunder.fail(route, kind="hang")
    action = (
        (lambda: client.release(sandbox_id="stuck"))
        if route == "delete-token"
        else (lambda: create_enrollment(client, "stuck"))
    )
    stuck = asyncio.create_task(asyncio.to_thread(action))
    await asyncio.to_thread(eventually, lambda: any(call["fault"] for call in thunder.calls(route)))
    other = thunder.redeem(create_enrollment(client, "other"))
    client.register_worker(gpu_worker("w2"))
    assert candidate_ids(client) == ["w1", "w2"]
    client.release(sandbox_id="other")
    eventually(lambda: other not in thunder.live())
    # All of this happened while the first attempt still hung, since there was no retry yet.
    assert len(thunder.calls(route)) == 2
    await stuck


def test_a_hanging_zone_creation_delays_no_other_caller_for_long(client, thunder):
    thunder.fail("ensure-zone", kind="hang")
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(client.create_node_enrollment, machine_id="stuck", pool="new")
        eventually(lambda: thunder.calls("ensure-zone"))
        other = client.create_node_enrollment(machine_id="other", pool="new")
        assert stuck.result().zone_name == other.zone_name
    first, second, *_ = thunder.calls("ensure-zone")
    assert second["time"] - first["time"] < ATTEMPT_SECONDS


def test_a_launch_is_not_retried_on_other_workers_while_thunder_mints_nothing(
    start_broker, thunder
):
    client = start_broker(thunder).client(timeout=60)
    attempts = []

    class GpuWorker(FakeWorker):
        def Launch(self, request):  # noqa: N802
            attempts.append(self.id)
            owner = {"worker_id": self.id, "sandbox_id": request.sandbox.sandbox_id}
            status_of(client.with_options(timeout=2, retry=False).create_client_enrollment, **owner)
            raise FailedPrecondition("GPU_SETUP_FAILED", "no virtual GPUs")

    with contextlib.ExitStack() as stack:
        for worker_id in ("w1", "w2", "w3"):
            stack.callback(GpuWorker(client, worker_id, has_virtual_gpus=True).stop)
        for sandbox_id, faults, expected in (
            ("workers-fault", [], 3),
            ("outage", [{"route": "mint", "times": None}], 1),
        ):
            attempts.clear()
            thunder.control(faults=faults)
            spec = {"image": "any", "command": ["true"], "resources": GPUS}
            with refused("FAILED_PRECONDITION", "GPU_SETUP_FAILED"):
                client.create_sandbox(sandbox_id=sandbox_id, spec=spec)
            assert len(attempts) == expected


def test_hanging_revocations_do_not_keep_the_others_waiting(client, thunder):
    for number in range(150):
        create_enrollment(client, f"box{number}")
    thunder.fail("delete-token", kind="hang", times=None)
    client.delete_worker(worker_id="w1")
    eventually(lambda: len(thunder.calls("delete-token")) >= 150)
    times = [call["time"] for call in thunder.calls("delete-token")]
    assert times[149] - times[0] < ATTEMPT_SECONDS


def test_a_burst_of_revocations_shares_list_calls_and_survives_one_that_hangs(
    start_broker, thunder
):
    client = start_broker(thunder, "--thunder-reap-interval", 3600).client(timeout=30)
    client.register_worker(gpu_worker())
    # Deleting the token neither revokes nor names these clients, so only the list can find them.
    for number in range(40):
        thunder.redeem(create_enrollment(client, f"box{number}"))
    thunder.control(
        switches={"used-token-delete": "leaves-live"},
        faults=[
            {"route": "delete-token", "kind": "without", "field": "clientId", "times": None},
            {"route": "list-clients", "kind": "hang"},
        ],
    )
    client.delete_worker(worker_id="w1")
    eventually(lambda: not thunder.live())
    lists = thunder.calls("list-clients")
    assert len(lists) < 20
    assert thunder.calls("revoke-client")[-1]["time"] - lists[0]["time"] < ATTEMPT_SECONDS


def test_a_token_minted_for_a_sandbox_released_meanwhile_is_revoked(start_broker, thunder):
    server = start_broker(thunder)
    client = server.client(retry=False)
    client.register_worker(gpu_worker())
    thunder.fail("mint", kind="slow", delay=2, after=True)
    with ThreadPoolExecutor() as pool:
        creating = pool.submit(create_enrollment, client)
        eventually(lambda: thunder.state()["redeemable"])
        client.release(sandbox_id="box")
        with refused("FAILED_PRECONDITION"):
            creating.result()
    eventually(lambda: not thunder.state()["redeemable"])


def test_no_secret_is_stored_or_logged_even_if_thunder_echoes_it(start_broker, thunder, redis, run):
    server = start_broker(thunder, "--log-level", "debug", redis_url=redis.url, auth=True)
    client = server.client(timeout=30, retry=False)
    client.register_worker(gpu_worker())
    created = create_enrollment(client)
    thunder.fail("*", kind="error-echo", after=True, times=None)
    with refused("UNAVAILABLE") as error:
        create_enrollment(client.with_options(timeout=5))
    client.release(sandbox_id="box")
    eventually(lambda: pending_revocations(client)[0].last_error)
    env = {"REWARM_TOKEN": server.admin_token, "REWARM_SERVER": server.address}
    listed = run("rewarm", "thunder", "list", env=env)
    assert listed.returncode == 6
    assert "1 revocation pending" in listed.stderr
    seen = (
        server.log
        + redis.contents().decode()
        + str(statuses.encode(error.value))
        + listed.stdout
        + listed.stderr
    )
    assert created.enrollment_token.startswith("tr_")
    assert "tr_" not in seen
    assert API_TOKEN not in seen

    thunder.control(faults=[])
    assert run("rewarm", "thunder", "check", env=env).stdout.count(" ok") == 7
    assert len(json.loads(run("rewarm", "thunder", "list", "--json", env=env).stdout)["zones"]) == 1


@pytest.mark.parametrize(
    "url", ["http://thunder.invalid", "thunder.invalid", "https://", "https://a:b@h", "https://h:x"]
)
def test_a_malformed_or_insecure_api_url_is_refused(url):
    with pytest.raises(SetupError, match="THUNDER_API_URL"):
        validate_web_url("THUNDER_API_URL", url)


def test_an_admin_revokes_a_client_although_redis_is_full(start_broker, thunder, redis):
    client = start_broker(thunder, redis_url=redis.url).client(retry=False)
    client.register_worker(gpu_worker())
    _, client_id = enroll(client, thunder)
    redis.client.config_set("maxmemory", 1)
    assert client.revoke_member(member_id=client_id).sandbox_id == "box"
    assert client_id not in thunder.live()


def test_a_token_without_a_record_is_revoked_although_redis_is_full(start_broker, thunder, redis):
    client = start_broker(thunder, redis_url=redis.url).client(retry=False)
    client.register_worker(gpu_worker())
    thunder.fail("list-clients", times=None, status=503)
    redis.client.config_set("maxmemory", 1)
    client.delete_client_enrollment(worker_id="w1", sandbox_id="box", enrollment_token_id="lost")
    assert [each.enrollment_token_id for each in pending_revocations(client)] == ["lost"]
