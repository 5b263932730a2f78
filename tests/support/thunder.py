"""The simulated Thunder as a real process, and an owner's side of an enrollment."""

import base64
import json

import httpx

from rewarm import v1 as pb
from tests.support.builders import sandbox, worker
from tests.support.processes import BIN, Process, free_port

API_TOKEN = "tcapi_of_the_organisation"
GPUS = pb.Resources(gpu_count=2, gpu_type="L40S", gpu_virtualized=True)


class Thunder(Process):
    def __init__(self, folder, *flags, **switches):
        address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{address}"
        self.settings = {"THUNDER_API_URL": self.url, "THUNDER_API_TOKEN": API_TOKEN}
        command = [BIN / "rewarm", "simulate", "thunder", "--listen", address, *flags]
        command += [
            f"--switch={name.replace('_', '-')}={value}" for name, value in switches.items()
        ]
        super().__init__(command, folder, "thunder", self.settings)
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=30)

    def start(self):
        super().start().wait_for_log("is serving")
        return self

    def control(self, **changes):
        self.http.post("/sim/control", json=changes).raise_for_status()

    def fail(self, route, **fault):
        self.control(faults=[{"route": route} | fault])

    def state(self):
        return self.http.get("/sim/state").json()

    def live(self):
        """The ids of the live clients and hosts."""
        state = self.state()
        return {*state["clients"], *state["hosts"]}

    def calls(self, route):
        return [each for each in self.state()["requests"] if each["route"] == route]

    def api(self, method, path, bearer=API_TOKEN, **more):
        return self.http.request(
            method, f"/api/v1{path}", headers={"Authorization": f"Bearer {bearer}"}, **more
        )

    def redeem(self, created, hostname=None):
        """Gives the client's id."""
        body = {"hostname": created.display_name if hostname is None else hostname}
        answer = self.api("POST", "/enrollment-tokens/enroll", created.enrollment_token, json=body)
        return client_id_in(answer.raise_for_status().json()["jwt"])

    def redeem_node(self, created):
        headers = {"Authorization": f"Bearer {created.enrollment_token}"}
        self.http.post(
            "/sim/node/enroll", headers=headers, data={"name": created.display_name}
        ).raise_for_status()


def client_id_in(jwt):
    return json.loads(base64.urlsafe_b64decode(jwt.split(".")[1] + "=="))["clientId"]


def gpu_worker(worker_id="w1", running=None, **fields):
    if running is not None:
        fields |= {"sandboxes": map(sandbox, running), "report_sequence": 1}
    return worker(worker_id, capacity={"gpu_virtualized": True}, **fields)


def create(client, sandbox_id="box", worker_id="w1"):
    client.reserve(
        sandbox_id=sandbox_id, worker_id=worker_id, resources=GPUS, ttl={"seconds": 3600}
    )
    return client.create_client_enrollment(worker_id=worker_id, sandbox_id=sandbox_id)


def confirm(client, created, client_id, sandbox_id="box", worker_id="w1"):
    token_id = created.enrollment_token_id
    return client.confirm_enrollment(
        worker_id=worker_id,
        sandbox_id=sandbox_id,
        enrollment_token_id=token_id,
        client_id=client_id,
    )


def enroll(client, thunder, sandbox_id="box", worker_id="w1"):
    """Reserve, create, redeem and confirm."""
    created = create(client, sandbox_id, worker_id)
    client_id = thunder.redeem(created)
    confirm(client, created, client_id, sandbox_id, worker_id)
    return created, client_id


def pending(client):
    return [
        each for each in client.iter_enrollments() if each.state == pb.ENROLLMENT_STATE_REVOKING
    ]
