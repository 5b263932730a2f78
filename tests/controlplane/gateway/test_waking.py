"""A URL through its sandbox's suspends, moves and end, and through the control plane's faults."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import rewarm
from rewarm import v1 as pb
from tests.support.builders import refused
from tests.support.handovers import get
from tests.support.processes import eventually, free_port
from tests.support.sandboxes import sandbox_state


def test_requests_wake_a_suspended_sandbox_once(client, box, web):
    instance = web.state()["instance"]
    client.suspend_sandbox(sandbox_id=box)

    with ThreadPoolExecutor(20) as pool:
        responses = list(pool.map(lambda _: web.post("/", content=b"x"), range(20)))

    assert {response.json()["instance"] for response in responses} == {instance}
    assert web.state()["posts"] == 20
    assert get(client, box).generation == 2


def test_a_wrong_token_wakes_nothing_and_shows_nothing(client, start_app, box, visit):
    other, right = start_app(), visit(box)
    tokens = ["rwg_", right.token[:-2], visit(box, 8001).token, visit(other).token]
    visitors = [visit(box, token=token) for token in tokens]
    client.suspend_sandbox(sandbox_id=box)

    responses = [visitor.get("/") for visitor in visitors]
    responses.append(right.get("/", headers={"Host": f"r8000-{'0' * 32}.localhost"}))

    assert {(response.status_code, response.text) for response in responses} == {
        (401, "Rewarm: the access token is not for this URL\n")
    }
    assert visit(box, token="").get("/").headers["Rewarm-Error"] == "TOKEN_MISSING"
    assert sandbox_state(client, box) == "SUSPENDED"


def test_a_token_dies_with_its_sandbox_though_the_id_is_used_again(client, start_app, visit):
    old = visit(box := start_app("A_long.id-" + "x" * 243))
    old.state()
    client.stop_sandbox(sandbox_id=box, grace_period={})
    assert old.get("/").status_code == 410
    with refused("FAILED_PRECONDITION", "SANDBOX_NOT_RUNNING"):
        visit(box)

    new = visit(start_app(box))

    assert new.get("/").status_code == 200
    assert new.origin != old.origin
    assert old.get("/").text == "Rewarm: the sandbox has ended\n"
    assert visit(box, token=old.token).get("/").status_code == 401


def test_no_request_fails_or_runs_twice_through_moves_and_a_checkpoint(client, box, web):
    is_done = threading.Event()

    def request_until_done(method):
        count = 0
        while not is_done.is_set():
            # An MCP client accepts events on every POST.
            accept = "text/event-stream" if method == "POST" else "*/*"
            web.request(method, "/", headers={"Accept": accept}).raise_for_status()
            count += 1
        return count

    with ThreadPoolExecutor() as pool:
        gets, posts = (
            pool.submit(request_until_done, "GET"),
            pool.submit(request_until_done, "POST"),
        )
        try:
            client.move_sandbox(sandbox_id=box)
            client.checkpoint_sandbox(sandbox_id=box, snapshot_id=box, leave_running=True)
            client.suspend_sandbox(sandbox_id=box)
            client.move_sandbox(sandbox_id=box)
        finally:
            is_done.set()

    assert gets.result()
    assert web.state()["posts"] == posts.result() > 0


def test_a_move_repeats_a_slow_get_and_fails_a_slow_post(client, box, web):
    with ThreadPoolExecutor() as pool:
        slow_get, slow_post = pool.submit(web.get, "/?hold=1"), pool.submit(web.post, "/?hold=1")
        eventually(lambda: web.state()["held"] == 2)

        client.move_sandbox(sandbox_id=box)

        assert slow_post.result().headers["Rewarm-Error"] == "SANDBOX_CONNECTION_LOST"
        eventually(lambda: web.state()["held"] == 3)
        for _ in range(3):
            web.get("/release")
        assert slow_get.result().status_code == 200


def test_a_connection_keeps_a_sandbox_awake(client, start_app, visit):
    web = visit(box := start_app())
    idle = {"idle_timeout": {"seconds": 1}}
    with web.stream("GET", "/events", headers={"Accept": "text/event-stream"}):
        client.update_sandbox(sandbox_id=box, lifecycle=idle)
        # This one's timer starts later, so its suspend shows that the other's is overdue.
        unused = start_app(lifecycle={"idle_timeout": {"seconds": 2}})
        eventually(lambda: sandbox_state(client, unused) == "SUSPENDED")
        assert get(client, box).generation == 1
        assert sandbox_state(client, box) == "RUNNING"

    eventually(lambda: sandbox_state(client, box) == "SUSPENDED")


def test_a_request_waits_for_capacity(client, box, web):
    client.suspend_sandbox(sandbox_id=box)
    for worker_id in ("w1", "w2"):
        client.drain_worker(worker_id=worker_id)
    with ThreadPoolExecutor() as pool:
        try:
            waiting = pool.submit(web.get, "/ok")
            with pytest.raises(rewarm.RewarmError, match="cannot resume"):
                client.with_options(timeout=2).resume_sandbox(sandbox_id=box)
            assert not waiting.done()
        finally:
            for worker_id in ("w1", "w2"):
                client.resume_worker(worker_id=worker_id)
        assert waiting.result().text == "ok"


def test_any_replica_wakes_any_sandbox(client, box, visit, start_replica):
    start_replica("--gateway-listen", f"127.0.0.1:{(port := free_port())}")
    client.suspend_sandbox(sandbox_id=box)

    assert visit(box, port=port).get("/ok").text == "ok"


def test_a_replica_without_a_gateway_gives_urls_only_if_it_knows_the_domain(
    box, web, start_replica
):
    with refused("FAILED_PRECONDITION", "GATEWAY_OFF"):
        start_replica().get_sandbox_url(sandbox_id=box, port=8000)

    replica = start_replica("--gateway-domain", f"http://localhost:{web.port}")

    answer = replica.get_sandbox_url(sandbox_id=box, port=8000)
    assert answer == pb.GetSandboxUrlResponse(url=web.origin, access_token=web.token)


def test_a_running_sandbox_is_served_while_the_store_is_down(site, web):
    web.state()
    site.redis.send(signal.SIGSTOP)
    try:
        eventually(lambda: site.server.health() == "NOT_SERVING")
        assert web.post("/").status_code == 200
    finally:
        site.redis.send(signal.SIGCONT)
    eventually(lambda: site.server.health() == "SERVING")


def test_a_dead_worker_gets_a_page_that_names_no_worker(site, start_app, visit):
    web, worker = visit(start_app(worker_id="w2")), site.workers[1]
    web.state()
    worker.kill()
    try:
        response = web.get("/")
    finally:
        worker.restart()

    assert response.status_code == 502
    assert response.text.startswith("Rewarm: the sandbox's worker does not answer\nRequest id: ")
    eventually(lambda: response.text.split()[-1] in site.server.log)
    eventually(lambda: web.get("/").status_code == 200)


def test_the_cli_and_the_sdk_give_the_same_url(site, client, box, web, run):
    printed = run("rewarm", "sandbox", "url", box, 8000, "--path", "ok#top", env=site.settings)

    assert printed.stdout == f"{web.origin}/ok?rewarm_access_token={web.token}#top\n"
    assert rewarm.Sandbox.from_id(box, client=client).url(8000, "/ok#top") == printed.stdout.strip()
