"""Sandboxes' URLs in a real browser."""

import pytest
import trustme
from playwright.sync_api import expect

import rewarm
from tests.support.processes import free_port
from tests.support.sandboxes import sandbox_state

WAIT = {"timeout": 60_000}


@pytest.fixture(params=["http", "https"])
def url_of(request, client, start_replica, tmp_path):
    """Return a function that gives a sandbox's URL: under localhost, or with TLS under a domain."""
    if request.param == "https":
        pem = tmp_path / "wildcard.pem"
        issued = trustme.CA().issue_cert("*.boxes.localhost")
        issued.private_key_and_cert_chain_pem.write_to_path(pem)
        flags = (
            "--gateway-listen",
            f"127.0.0.1:{free_port()}",
            "--gateway-domain",
            "boxes.localhost",
        )
        client = start_replica(*flags, "--gateway-tls-cert", pem, "--gateway-tls-key", pem)
    return lambda box, path="/page": rewarm.Sandbox.from_id(box, client=client).url(8000, path)


@pytest.fixture
def context(browser):
    with browser.new_context(ignore_https_errors=True) as opened:
        yield opened


def fetch(page, path, **options):
    script = "([path, options]) => fetch(path, options).then(response => response.text())"
    return page.evaluate(script, [path, options])


def test_a_page_with_a_websocket_goes_through_a_suspend_and_a_move(client, box, url_of, context):
    (page := context.new_page()).goto(url_of(box, "/page?a=1#top"))
    last = page.locator("#last")
    expect(last).to_have_text("hello 1", **WAIT)
    assert page.url.endswith("/page?a=1#top")

    client.suspend_sandbox(sandbox_id=box)
    expect(last).to_have_text("closed", **WAIT)
    assert sandbox_state(client, box) == "SUSPENDED"
    page.evaluate("connect()")
    expect(last).to_have_text("hello 2", **WAIT)

    page.evaluate("socket.onclose = connect; null")
    client.move_sandbox(sandbox_id=box)
    expect(last).to_have_text("hello 3", **WAIT)


def test_a_page_can_neither_read_its_token_nor_use_another_sandbox(
    start_app, visit, url_of, context
):
    ours, theirs = start_app(), start_app()
    (victim := context.new_page()).goto(url_of(theirs))
    expect(victim.locator("#last")).to_have_text("hello 1", **WAIT)
    (page := context.new_page()).goto(url_of(ours))
    other = victim.evaluate("location.origin")
    domain = page.evaluate("location.hostname").partition(".")[2]

    cookie = f"HTTP/1.1 200 OK%0D%0ASet-Cookie: planted=1; Domain={domain}%0D%0A%0D%0A"
    fetch(page, f"/raw?bytes={cookie}")
    fetch(page, f"{other}/", method="POST", mode="no-cors", credentials="include")
    socket = "url => new Promise(end => { s = new WebSocket(url); s.onopen = s.onerror = end })"
    event = page.evaluate(f"url => ({socket})(url).then(e => e.type)", f"ws{other[4:]}/socket")
    worker = page.evaluate("navigator.serviceWorker.register('/ok').catch(error => error.message)")

    visible = page.evaluate("location.href + document.cookie + document.referrer") + fetch(
        page, "/"
    )
    assert "planted=1" in visible
    assert "rwg_" not in visible
    assert "planted" not in fetch(victim, "/")
    assert visit(theirs).state()["posts"] == 0
    assert event == "error"
    assert "403" in worker
