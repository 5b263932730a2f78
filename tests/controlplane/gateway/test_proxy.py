"""HTTP, streams and WebSockets through a real gateway into a real sandbox."""

import asyncio
import contextlib
import gzip
import hashlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import aiohttp
import httpx
import pytest

from rewarm_worker.guest.connection import MAX_TUNNELS
from tests.support.processes import eventually
from tests.support.sandboxes import execute
from tests.support.web_app import BLOCK


def send_raw(web, request_line, *headers):
    lines = [request_line, *(f"{name}: {value}" for name, value in web.headers.items()), *headers]
    connection = socket.create_connection(("127.0.0.1", web.port), timeout=60)
    connection.sendall("\r\n".join([*lines, "", ""]).encode())
    return connection


def wait_until_steady(read):
    """Wait until many readings in a row are equal, and return that value."""
    readings = []

    def is_steady():
        readings.append(read())
        return readings[-10:] == [readings[-1]] * 10

    eventually(is_steady)
    return readings[-1]


def test_a_request_arrives_as_it_was_sent_without_the_token(web):
    body, target = gzip.compress(b"text"), "/a%2Fb//%7e?x=%20+&x=&y"
    headers = [("X-Twice", "1"), ("X-Twice", "2"), ("Authorization", "Bearer the-app's")]
    headers += [("Content-Encoding", "gzip"), ("X-Forwarded-Proto", "gopher")]
    headers += [("Referer", f"{web.origin}/style.css?rewarm_access_token={web.token}")]
    headers += [("Cookie", f"a=1; rewarm-access-token={web.token}; b=2")]

    response = web.request(
        "PROPFIND", f"{target}&rewarm_access_token={web.token}", content=body, headers=headers
    )

    seen = response.json()
    assert web.token not in response.text
    assert (seen["method"], seen["target"]) == ("PROPFIND", target)
    assert seen["md5"] == hashlib.md5(body).hexdigest()
    arrived = httpx.Headers(seen["headers"])
    assert arrived.get_list("X-Twice") == ["1", "2"]
    assert arrived["Authorization"] == "Bearer the-app's"
    assert arrived["Cookie"] == "a=1; b=2"
    assert arrived["Host"] == web.headers["Host"]
    assert arrived["X-Forwarded-Proto"] == "http"
    assert web.head("/").content == b""
    assert web.state()["peer_port"] == web.state()["peer_port"]


def test_a_server_that_listens_only_on_ipv6_is_reached(visit, box):
    assert visit(box, 8006).get("/ok").text == "ok"


def test_a_closed_port_gets_a_page_that_says_so(visit, box):
    response = visit(box, 8001).post("/", content=b"x")

    assert response.status_code == 502
    assert response.text.startswith("Rewarm: nothing listens on port 8001\n")
    assert response.headers["Rewarm-Error"] == "PORT_CLOSED"


def test_odd_responses_are_passed_on_and_broken_ones_are_never_whole(web):
    def get(text):
        return web.get("/raw", params={"bytes": text})

    until_close = get("HTTP/1.0 418 Teapot\r\nX-Name: é\r\n\r\n<p>")
    assert (until_close.status_code, until_close.text) == (418, "<p>")
    assert until_close.headers["X-Name"] == "é"
    assert "Content-Type" not in until_close.headers
    assert get("HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 204 None\r\n\r\n").status_code == 204
    for broken in (
        "",
        "SSH-2.0\r\n\r\n",
        "HTTP/1.1 101 X\r\n\r\n",
        "HTTP/1.1 200 X\r\nA: \1\r\n\r\n",
    ):
        assert get(broken).headers["Rewarm-Error"] == "BAD_RESPONSE"
    for framing in (
        "Content-Length: 9\r\n\r\nhalf",
        "Transfer-Encoding: chunked\r\n\r\n1\r\nx\r\n",
    ):
        with pytest.raises(httpx.RemoteProtocolError):
            get(f"HTTP/1.1 200 OK\r\n{framing}")


def test_an_old_client_sees_the_end_of_a_response_without_a_length(web):
    with send_raw(web, "GET /raw?bytes=HTTP/1.1+200+OK%0D%0A%0D%0Aend HTTP/1.0") as connection:
        assert connection.makefile("rb").read().endswith(b"\r\n\r\nend")

    cut = quote("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n")
    with (
        send_raw(web, f"GET /raw?bytes={cut} HTTP/1.0") as connection,
        pytest.raises(ConnectionResetError),
    ):
        connection.makefile("rb").read()


def test_events_arrive_as_they_are_sent(web):
    with web.stream("GET", "/events", headers={"Accept": "text/event-stream"}) as response:
        lines = filter(None, response.iter_lines())
        assert next(lines) == "data: first"
        web.get("/release")
        assert list(lines) == ["data: second"]


def test_a_slow_reader_holds_up_the_sandbox_and_costs_no_memory(site, web):
    count, before = 1024, site.server.resident_bytes
    with web.stream("GET", "/blocks", params={"count": count}) as response:
        assert wait_until_steady(lambda: web.state()["sent"]) < 32 * 2**20
        digest = hashlib.md5()
        for data in response.iter_raw():
            digest.update(data)

    assert digest.digest() == hashlib.md5(BLOCK * count).digest()
    assert site.server.resident_bytes - before < 32 * 2**20


def test_a_slow_sandbox_holds_up_an_upload(web):
    count, sent = 512, []

    def body():
        for _ in range(count):
            sent.append(len(BLOCK))
            yield BLOCK

    with ThreadPoolExecutor() as pool:
        upload = pool.submit(web.post, "/?hold=1", content=body())
        eventually(lambda: web.state()["held"])
        assert wait_until_steady(lambda: sum(sent)) < 32 * 2**20
        web.get("/release")
        assert upload.result().json()["md5"] == hashlib.md5(BLOCK * count).hexdigest()


def test_a_refusal_that_comes_during_an_upload_is_delivered(web):
    refusal = {"bytes": "HTTP/1.1 413 Too Large\r\nContent-Length: 2\r\n\r\nno"}
    for _ in range(10):
        assert web.post("/raw", params=refusal, content=BLOCK * 8).text == "no"


def test_a_head_without_an_end_is_cut_off(web):
    with socket.create_connection(("127.0.0.1", web.port), timeout=30) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\n" + b"Name: %s\r\n" % (b"x" * 8000) * 9)
        with contextlib.suppress(ConnectionResetError):
            assert connection.recv(1) == b""

    for _ in range(4):
        assert web.get("/ok", headers={"Cookie": "x" * 30_000}).text == "ok"


async def test_a_websocket_carries_large_messages_both_ways(web):
    large = os.urandom(6 * 2**20)
    url = f"http://127.0.0.1:{web.port}/socket?rewarm_access_token={web.token}"
    async with (
        aiohttp.ClientSession(headers={"Host": web.headers["Host"]}) as session,
        session.ws_connect(url, max_msg_size=0) as websocket,
    ):
        await websocket.send_str("hello")
        assert await websocket.receive_str() == "hello 1"
        _, echoed = await asyncio.gather(websocket.send_bytes(large), websocket.receive_bytes())
        assert echoed == large


def test_a_sandbox_at_its_limit_of_connections_still_takes_calls(client, box, visit):
    silent, web = visit(box, 8009), visit(box)

    held = [send_raw(silent, "GET / HTTP/1.1") for _ in range(MAX_TUNNELS + 1)]
    try:
        eventually(lambda: web.post("/").headers.get("Rewarm-Error") == "TOO_MANY_CONNECTIONS", 90)
        assert execute(client, box, "echo here") == ("here\n", 0)
    finally:
        for connection in held:
            connection.close()

    eventually(lambda: web.post("/").status_code == 200)
