"""The gateway's limits, on a replica where they are small."""

import socket
import sys

import httpx
import pytest

from tests.support.processes import Server, eventually, free_port
from tests.support.web_app import BLOCK

SMALL_LIMITS = (
    "from rewarm_server.gateway import limits;"
    "limits.MAX_CONNECTIONS, limits.MAX_WAITING = 6, 3;"
    "limits.MAX_WAIT_SECONDS, limits.STALL_SECONDS = 5, 2;"
    "from rewarm_server.main import main; main()"
)


@pytest.fixture
def web(site, start_process, tmp_path, visit, box):
    flags = "--gateway-listen", f"127.0.0.1:{(port := free_port())}", "--lease-ttl", 3600
    flags += "--admin-token-file", site.server.data_dir / "admin.token"
    replica = Server(tmp_path, *flags, redis_url=site.redis.url, auth=True)
    replica.command[:1] = sys.executable, "-c", SMALL_LIMITS
    start_process(replica)
    yield visit(box, port=port)
    assert "Traceback" not in replica.log


def test_a_connection_beyond_the_limit_waits_for_a_place(web):
    held = [socket.create_connection(("127.0.0.1", web.port)) for _ in range(6)]
    try:
        with pytest.raises(httpx.ReadTimeout):
            web.get("/ok", timeout=1)
    finally:
        for connection in held:
            connection.close()

    assert web.get("/ok").text == "ok"


def test_a_stalled_transfer_gives_its_place_back(web):
    response = web.post("/?hold=1", content=BLOCK * 128)
    assert response.headers["Rewarm-Error"] == "SANDBOX_STALLED"

    endless = web.build_request("GET", "/blocks", params={"count": 10**6})
    # A sandbox gets a third of the six places, so these unread responses take them all.
    unread = [web.send(endless, stream=True) for _ in range(2)]
    assert [response.status_code for response in unread] == [200, 200]
    eventually(lambda: web.get("/ok").status_code == 200)


def test_waiting_is_limited_and_a_caller_that_leaves_frees_its_place(client, box, web):
    client.suspend_sandbox(sandbox_id=box)
    for worker_id in ("w1", "w2"):
        client.drain_worker(worker_id=worker_id)
    try:
        with pytest.raises(httpx.ReadTimeout):
            web.get("/ok", timeout=0.5)
        # The one place to wait is free again once a request is no longer refused.
        response = eventually(lambda: (got := web.get("/ok")).status_code != 429 and got)
    finally:
        for worker_id in ("w1", "w2"):
            client.resume_worker(worker_id=worker_id)

    assert response.status_code in (503, 504)
    assert "w1" not in response.text
    eventually(lambda: web.get("/ok").status_code == 200)
