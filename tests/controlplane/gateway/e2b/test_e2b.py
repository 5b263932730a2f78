"""E2B's protocol on real sandboxes: through its SDK, and by hand for what that never sends."""

import base64
import contextlib
import gzip
import hashlib
import http.client
import signal
import socket
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from rewarm import v1 as pb
from rewarm_server.fleet import keys
from rewarm_server.gateway.e2b import egress
from rewarm_server.gateway.e2b.fields import Fields
from rewarm_server.v1.records_pb2 import SandboxRecord
from tests.conftest import require_program
from tests.support import templates
from tests.support.cluster import Cluster
from tests.support.processes import eventually, free_port
from tests.support.sandboxes import NEW_RUNSC, make_rootfs

# A web server on port 80. /cgi-bin/env shows its headers, and /cgi-bin/hold-once hangs once.
SETUP = r"""
printf '#!/bin/sh\nexec sh "$@"\n' > /bin/bash
printf 'root:x:0:0::/:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\n' > /etc/passwd
mkdir -p /home/user /www/cgi-bin && chown 1000 /home/user
printf '#!/bin/sh\necho; env\n' > /www/cgi-bin/env
printf '#!/bin/sh\nmkdir /www/held && sleep 999; echo\n' > /www/cgi-bin/hold-once
chmod +x /bin/bash /www/cgi-bin/*
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory, root):
    folder, address = tmp_path_factory.mktemp("e2b"), f"127.0.0.1:{free_port()}"
    rootfs = make_rootfs(folder / "rootfs", require_program("busybox-static"))
    flags = "--gateway-listen", address, "--e2b"
    with Cluster(folder, folder, require_program(NEW_RUNSC), *flags) as cluster:
        spec = {"rootfs": str(rootfs), "command": ["httpd", "-f", "-h", "/www"]}
        template = {"template_id": "base", "pool": "default", "spec": spec}
        cluster.client.apply_template(template=template | {"setup": SETUP.strip().splitlines()})
        templates.wait_ready(cluster.client, 2, "base")
        cluster.url = f"http://{address}"
        yield cluster
    assert "Traceback" not in cluster.server.log


@pytest.fixture
def api(site):
    headers = {"X-API-Key": site.server.admin_token}
    with httpx.Client(base_url=site.url, headers=headers, trust_env=False, timeout=60) as client:
        yield client
    for sandbox_id in site.sandbox_ids():
        site.client.stop_sandbox(sandbox_id=sandbox_id, grace_period={})


class Box:
    def __init__(self, site, api, **fields):
        created = api.post("/v2/sandboxes", json={"templateID": "base"} | fields)
        self.info, self._site = created.raise_for_status().json(), site
        self.id, self.token = self.info["sandboxID"], self.info["envdAccessToken"]
        self.path, self.name = f"/sandboxes/{self.id}", f"e2b-{self.id[:20]}"

    def visit(self, port, path, method="GET", headers=(), sandbox_id=None, **options):
        host = {"Host": f"{port}-{sandbox_id or self.id}.{self.info['domain']}"}
        options |= {"headers": host | dict(headers), "trust_env": False, "timeout": 60}
        return httpx.request(method, self._site.url + path, **options)

    def envd(self, path, method="GET", headers=(), **options):
        headers = {"X-Access-Token": self.token} | dict(headers)
        return self.visit(49983, path, method, headers, **options)

    def record(self):
        return self._site.client.get_sandbox(sandbox_id=self.name).sandbox


@pytest.mark.parametrize("scenario", ["commands", "files", "watches", "lifecycle"])
def test_the_unmodified_sdk_works(site, scenario):
    script = Path(__file__).with_name("sdk_scenarios.py")
    env = {"E2B_API_URL": site.url, "E2B_SANDBOX_URL": site.url, "PATH": "/usr/bin:/bin"}
    env |= {"E2B_API_KEY": site.server.admin_token, "E2B_DOMAIN": "localhost"}
    command = require_program("python-e2b"), script, scenario
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=150)
    assert result.returncode == 0, result.stderr


def test_a_key_has_its_role_and_its_namespace(site, api):
    box = Box(site, api)
    viewer = site.client.issue_token(role=pb.ROLE_VIEWER).secret
    stranger = site.server.client(namespace="other").issue_token(role=pb.ROLE_SCHEDULER).secret
    for key, status in (("", 401), ("wrong", 401), (viewer, 403), (stranger, 404)):
        assert api.get(box.path, headers={"X-API-Key": key}).status_code == status
    assert api.get("/v2/sandboxes", headers={"X-API-Key": viewer}).status_code == 403
    assert api.get("/v2/sandboxes", headers={"X-API-Key": stranger}).json() == []
    assert api.get(f"{box.path}/metrics").status_code == 501
    assert any('"audit"' in line and box.name in line for line in site.server.log.splitlines())
    assert box.id not in site.server.log

    issued = site.client.issue_token(role=pb.ROLE_SCHEDULER)
    assert api.get(box.path, headers={"X-API-Key": issued.secret}).status_code == 200
    site.client.revoke_token(token_id=issued.token.token_id)
    assert api.get(box.path, headers={"X-API-Key": issued.secret}).status_code == 401


def test_only_the_secret_id_of_a_sandbox_from_this_api_reaches_a_port(site, api):
    box = Box(site, api)
    assert box.visit(80, "/cgi-bin/env").status_code == 200
    assert box.id[24:] not in str(box.record())
    assert box.visit(80, "/cgi-bin/env", sandbox_id=box.id[:24] + "0" * 28).status_code == 502
    assert box.visit(49983, "/health").status_code == 401

    metadata = box.record().metadata
    api.delete(box.path).raise_for_status()
    site.client.create_sandbox(sandbox_id=box.name, template_id="base", metadata=metadata)
    assert box.visit(80, "/cgi-bin/env").status_code == 502
    site.client.update_sandbox(sandbox_id=box.name, clear_metadata=True)
    assert api.get("/v2/sandboxes").json() == []


def test_a_private_port_needs_its_token_and_never_sees_one(site, api):
    box = Box(site, api, network={"allowPublicTraffic": False})
    assert box.visit(80, "/cgi-bin/env").status_code == 403
    tokens = {
        "E2b-Traffic-Access-Token": box.info["trafficAccessToken"],
        "X-Access-Token": box.token,
    }
    page = box.visit(80, "/cgi-bin/env", headers=tokens | {"X-Other": "seen"}).text
    assert "X_OTHER=seen" in page
    assert not [token for token in tokens.values() if token in page]


def test_a_pause_holds_the_timeout_and_only_auto_resume_lets_a_request_end_it(site, api):
    manual, automatic = Box(site, api), Box(site, api, autoPause=True, autoResume={"enabled": True})
    api.post(f"{manual.path}/pause").raise_for_status()
    assert manual.record().lifecycle.on_timeout == pb.TIMEOUT_ACTION_SUSPEND
    assert manual.visit(80, "/cgi-bin/env").status_code == 502
    assert manual.envd("/files?path=/etc/passwd").status_code == 502
    assert manual.record().state == pb.SANDBOX_STATE_SUSPENDED
    api.post(f"{manual.path}/connect", json={"timeout": 0}).raise_for_status()
    eventually(lambda: manual.record().state == pb.SANDBOX_STATE_STOPPED)

    api.post(f"{automatic.path}/timeout", json={"timeout": 0}).raise_for_status()
    eventually(lambda: api.get(automatic.path).json()["state"] == "paused")
    assert automatic.visit(49983, "/health").status_code == 401
    assert automatic.record().state == pb.SANDBOX_STATE_SUSPENDED
    assert automatic.visit(80, "/cgi-bin/env").status_code == 200
    assert automatic.record().lifecycle.timeout.seconds == 300


@pytest.mark.parametrize(
    ("auto_resume", "status", "state"), [(False, 502, "paused"), (True, 200, "running")]
)
def test_a_request_that_a_pause_cuts_wakes_the_sandbox_only_with_auto_resume(
    site, api, auto_resume, status, state
):
    box = Box(site, api, timeout=200, autoPause=auto_resume, autoResume={"enabled": auto_resume})
    with ThreadPoolExecutor() as pool:
        held = pool.submit(box.visit, 80, "/cgi-bin/hold-once")
        eventually(lambda: "held" in str(site.client.list_files(sandbox_id=box.name, path="/www")))

        api.post(f"{box.path}/pause").raise_for_status()

        assert held.result().status_code == status
    assert api.get(box.path).json()["state"] == state
    assert box.record().lifecycle.timeout.seconds == (300 if auto_resume else 200)


def test_a_call_just_after_a_pause_begins_resumes_the_sandbox(site, api):
    box = Box(site, api, autoPause=True, autoResume={"enabled": True})

    def has_pause_begun():
        with contextlib.closing(sqlite3.connect(site.server.data_dir / "store.sqlite3")) as store:
            query = "SELECT value FROM records WHERE key = ?", [keys.SANDBOXES + box.name]
            return SandboxRecord.FromString(*store.execute(*query).fetchone()).HasField("intent")

    (worker,) = (it for it in site.workers if it.id == box.record().worker_id)
    headers = {"Host": f"49983-{box.id}.{box.info['domain']}", "X-Access-Token": box.token}
    envd = http.client.HTTPConnection(site.url.removeprefix("http://"), timeout=60)
    with ThreadPoolExecutor() as pool, contextlib.closing(envd):
        # The sandbox is RUNNING until its worker reports the pause.
        worker.send(signal.SIGSTOP)
        try:
            pool.submit(api.post, f"{box.path}/pause")
            eventually(has_pause_begun)
            envd.request("GET", "/files?path=/etc/passwd", headers=headers)
            assert box.record().state == pb.SANDBOX_STATE_RUNNING
        finally:
            worker.send(signal.SIGCONT)

        assert envd.getresponse().status == 200
    assert box.record().generation == 2


def test_connecting_to_a_sandbox_that_rewarm_suspended_does_not_shorten_its_life(site, api):
    box = Box(site, api, timeout=3600)
    timeout_time = box.record().timeout_time
    site.client.suspend_sandbox(sandbox_id=box.name)
    api.post(f"{box.path}/connect", json={"timeout": 300}).raise_for_status()
    assert box.record().state == pb.SANDBOX_STATE_RUNNING
    assert box.record().timeout_time == timeout_time


def test_a_short_timeout_does_not_run_out_while_connect_resumes_the_sandbox(site, api):
    box = Box(site, api, timeout=60)
    site.client.suspend_sandbox(sandbox_id=box.name)
    api.post(f"{box.path}/connect", json={"timeout": 1}).raise_for_status()
    assert box.record().lifecycle.timeout.seconds == 120


def test_a_fork_stays_in_its_templates_pool(site, api):
    api.post(f"{Box(site, api).path}/fork", json={}).raise_for_status()
    assert [it.constraints.pool for it in site.client.iter_sandboxes()] == ["default"] * 2


def test_a_signed_url_is_for_one_path_and_direction(site, api):
    box = Box(site, api)
    digest = hashlib.sha256(f"/etc/passwd:read::{box.token}".encode()).digest()
    signature = "v1_" + base64.b64encode(digest).decode().rstrip("=")
    query = {"path": "/etc/passwd", "signature": signature}
    assert "user:x" in box.visit(49983, "/files", params=query).text
    assert box.visit(49983, "/files", "POST", params=query).status_code == 401
    assert box.visit(49983, "/files", params=query | {"path": "/bin/bash"}).status_code == 401
    assert box.visit(49983, "/files", params=[*query.items(), ("path", "/bin/bash")]).is_error

    digest = hashlib.sha256(f"/etc/passwd:read::{box.token}:1".encode()).digest()
    query["signature"] = "v1_" + base64.b64encode(digest).decode().rstrip("=")
    for expiries in ([1], [1, 2**40], [2**40]):
        params = [*query.items(), *(("signature_expiration", each) for each in expiries)]
        assert box.visit(49983, "/files", params=params).is_client_error


def test_a_pause_that_crosses_a_connect_never_leaves_a_timeout_that_kills(site, api):
    box = Box(site, api)
    with ThreadPoolExecutor() as pool:
        for _ in range(5):
            pausing = pool.submit(api.post, f"{box.path}/pause")
            while box.record().lifecycle.on_timeout != pb.TIMEOUT_ACTION_SUSPEND:
                assert not pausing.done() or pausing.result().is_success
            api.post(f"{box.path}/connect", json={"timeout": 300}).raise_for_status()
            pausing.result().raise_for_status()
            if (record := box.record()).state == pb.SANDBOX_STATE_SUSPENDED:
                assert record.lifecycle.on_timeout == pb.TIMEOUT_ACTION_SUSPEND
            api.post(f"{box.path}/connect", json={"timeout": 300}).raise_for_status()


def test_a_declared_length_takes_no_more_than_its_share(site, api):
    address = api.base_url.host, api.base_url.port
    with socket.create_connection(address) as connection:
        head = f"Host: localhost\r\nX-API-Key: {site.server.admin_token}\r\nExpect: 100-continue"
        head = f"POST /v2/sandboxes HTTP/1.1\r\n{head}\r\nContent-Length: {2**40}\r\n\r\n"
        connection.sendall(head.encode())
        assert b"100" in connection.recv(100)
        assert [api.get("/v2/sandboxes").status_code for _ in range(3)] == [200] * 3


def test_a_stream_says_that_rewarm_has_suspended_its_sandbox(site, api):
    box, start = Box(site, api), b'{"process": {"cmd": "sleep", "args": ["60"]}}'
    call = {"headers": {"Content-Type": "application/connect+json"}}
    call["content"] = len(start).to_bytes(5) + start
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(box.envd, "/process.Process/Start", "POST", **call)
        eventually(lambda: "sleep 60" in str(site.client.list_processes(sandbox_id=box.name)))
        site.client.suspend_sandbox(sandbox_id=box.name)
        assert b"Rewarm has suspended the sandbox" in stream.result().content


def test_a_visitor_of_the_bare_address_gets_the_gateways_own_page(site):
    assert httpx.get(site.url, trust_env=False).headers["Rewarm-Error"] == "UNKNOWN_HOST"


def test_a_broken_upload_writes_nothing(site, api):
    box, packed = Box(site, api), gzip.compress(b"data" * 1000)
    in_gzip = {"Content-Type": "application/octet-stream", "Content-Encoding": "gzip"}
    in_form = {"Content-Type": "multipart/form-data; boundary=b"}
    form = b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\ndata'
    for headers, body in ((in_gzip, packed[:-4]), (in_gzip, packed * 2), (in_form, form)):
        assert box.envd("/files?path=f", "POST", headers, content=body).status_code == 400
        assert box.envd("/files?path=f").status_code == 404


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"network": {"allowOut": ["example.com"]}}, 501, '"example.com" in allowOut'),
        ({"network": {"maskRequestHost": "a"}}, 501, '"network.maskRequestHost"'),
        ({"autoPauseMemory": False}, 501, "autoPauseMemory: false"),
        ({"timeout": True}, 400, "timeout: must be a whole number"),
        ({"metadata": {"e2b/public": "true"}}, 400, "metadata: keys may not"),
        ({"envVars": {"A": "\0"}}, 400, "must not contain a NUL"),
        ({"templateID": "absent"}, 404, "rewarm template apply"),
    ],
)
def test_a_request_that_cannot_be_met_starts_nothing(site, api, fields, status, words):
    refusal = api.post("/v2/sandboxes", json={"templateID": "base"} | fields)
    assert refusal.status_code == status
    assert words in refusal.json()["message"]
    assert site.sandbox_ids() == []


def test_an_allowed_range_wins_over_a_denied_one_inside_it():
    lists = {"allowOut": ["192.0.2.0/24"], "denyOut": ["192.0.2.7", "198.51.100.7"]}
    assert egress.read(Fields(lists), has_internet=False) == pb.Egress(
        allow=["192.0.2.0/24"], deny=["198.51.100.7/32", "0.0.0.0/0"]
    )
