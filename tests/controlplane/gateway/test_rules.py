"""The gateway's decisions, without a server."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st
from multidict import CIMultiDict

from rewarm._values.urls import Origin
from rewarm.errors import ResourceExhausted, RewarmError, SetupError
from rewarm_server.access.grants import Grant, Signer
from rewarm_server.gateway import access, headers
from rewarm_server.gateway.limits import MAX_WAITING, Limits, Pacer
from rewarm_server.settings import Settings

SIGNER, ORIGIN = Signer(b"key"), Origin("https", "example.com", 443)
GRANT = Grant("team", "box", "uid", 8000)
TOKEN, URL = SIGNER.sign(GRANT), ORIGIN.url(GRANT.label)
COOKIE = {"Cookie": f"__Host-rewarm-access-token={TOKEN}"}


def admit(given_headers, target="/", method="GET"):
    host = {"Host": URL.removeprefix("https://")}
    try:
        return access.admit(method, target, CIMultiDict(host | given_headers), ORIGIN, SIGNER)
    except RewarmError as error:
        return error.reason


@given(st.integers(0, len(TOKEN)), st.text(min_size=1), st.integers(0, 3))
def test_only_the_very_token_verifies(position, text, removed):
    changed = TOKEN[:position] + text + TOKEN[position + removed :]
    assert SIGNER.verify(changed) == (GRANT if changed == TOKEN else None)


def test_a_token_needs_the_same_admin_token():
    assert Signer(b"key").verify(TOKEN) == GRANT
    assert Signer(b"another").verify(TOKEN) is None


def test_each_part_of_a_grant_changes_its_label():
    changes = {"namespace": "other"}, {"sandbox_id": "Box"}, {"uid": "next"}, {"port": 80}, {}
    assert len({GRANT._replace(**change).label for change in changes}) == len(changes)


@pytest.mark.parametrize(
    ("method", "given_headers", "refusal"),
    [
        ("POST", {"Rewarm-Access-Token": TOKEN, "Origin": "https://app.test"}, None),
        (
            "GET",
            {"Rewarm-Access-Token": TOKEN, "Host": f"{GRANT.label.upper()}.Example.com.:8"},
            None,
        ),
        ("GET", {"Rewarm-Access-Token": TOKEN, "Host": f"{GRANT.label}.test"}, "UNKNOWN_HOST"),
        ("GET", {"Rewarm-Access-Token": TOKEN, "Host": "example.com"}, "UNKNOWN_HOST"),
        ("GET", {"Rewarm-Access-Token": "wrong"} | COOKIE, "TOKEN_WRONG"),
        ("GET", {"Cookie": f"rewarm-access-token={TOKEN}"}, "TOKEN_MISSING"),
        ("GET", {"Cookie": f"__Host-rewarm-access-token=x; {COOKIE['Cookie']}"}, None),
        ("POST", COOKIE | {"Sec-Fetch-Site": "same-origin", "Origin": "null"}, None),
        ("GET", COOKIE | {"Origin": URL}, None),
        ("GET", COOKIE | {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}, None),
        ("POST", COOKIE | {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Mode": "navigate"}, "CROSS"),
        ("GET", COOKIE | {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Mode": "no-cors"}, "CROSS"),
        ("GET", COOKIE | {"Origin": "https://r8000-other.example.com"}, "CROSS"),
        ("GET", COOKIE | {"Origin": "null"}, "CROSS"),
        ("GET", COOKIE | {"Service-Worker": "script"}, "SERVICE_WORKER_REFUSED"),
    ],
)
def test_who_is_admitted(method, given_headers, refusal):
    outcome = admit(given_headers, method=method)
    assert outcome.startswith(refusal) if refusal else outcome == (GRANT, "")


def test_only_a_page_trades_its_token_for_a_cookie():
    target = f"/?rewarm_access_token={TOKEN}"
    assert admit({"Sec-Fetch-Mode": "navigate"}, target).cookie.startswith(COOKIE["Cookie"])
    assert "HttpOnly" in admit({"Accept": "text/html"}, target).cookie
    assert admit({"Accept": "*/*"}, target).cookie == ""


def test_a_response_cannot_touch_other_cookies_or_divert_the_token():
    sent = [
        ("set-cookie", "a=1; Path=/;  DOMAIN = example.com; Secure"),
        ("Set-Cookie", " __Host-rewarm-access-token =x"),
        ("Clear-Site-Data", '"cookies"'),
        *((name, "x") for name in ("Alt-Svc", "NEL", "Report-To", "Rewarm-Error")),
        ("Connection", "X-Hop, Content-Length"),
        ("X-Hop", "1"),
        ("Content-Length", "3"),
    ]
    assert headers.for_caller(sent) == [("set-cookie", "a=1; Path=/; Secure"), sent[-1]]


@pytest.mark.parametrize(
    ("text", "url"),
    [
        (" Boxes.Example.COM. ", "http://x.boxes.example.com:7415"),
        ("example.com:80", "http://x.example.com"),
        ("https://example.com/", "https://x.example.com"),
        ("https://example.com:8443", "https://x.example.com:8443"),
    ],
)
def test_a_domain_may_say_how_callers_reach_it(text, url):
    assert Origin.parse(text, "http", 7415).url("x") == url


@pytest.mark.parametrize("text", ["*.example.com", "10.0.0.1", "a.com/b", "a.com:70000", "a." * 99])
def test_a_bad_domain_is_refused(text):
    with pytest.raises(SetupError, match="--gateway-domain"):
        Origin.parse(text, "http", 7415)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"gateway_listen": "0.0.0.0:443"}, "unencrypted"),
        ({"gateway_listen": "0.0.0.0:80", "allow_plaintext": True, "no_auth": True}, "loopback"),
        ({"gateway_listen": "127.0.0.1:443", "gateway_tls_cert": "a"}, "--gateway-tls-key"),
        ({"gateway_tls_cert": "a", "gateway_tls_key": "a"}, "needs --gateway-listen"),
        (
            {"gateway_listen": "127.0.0.1:443", "e2b": True}
            | dict.fromkeys(("tls_cert", "tls_key", "tls_client_ca"), "a"),
            "client certificate",
        ),
    ],
)
def test_unsafe_settings_are_refused(flags, message):
    with pytest.raises(SetupError, match=message):
        Settings(**flags).check()


async def test_a_flood_takes_few_steps_in_each_iteration_of_the_loop():
    pacer, served = Pacer(), []

    async def request(number):
        await pacer.take_turn()
        served.append(number)

    flood = [asyncio.create_task(request(number)) for number in range(1000)]
    for _ in range(10):
        await asyncio.sleep(0)
    assert len(served) <= 20
    flood.pop(500).cancel()
    await asyncio.gather(*flood)
    assert served == [number for number in range(1000) if number != 500]


def test_one_sandbox_cannot_take_every_place_to_wait():
    limits = Limits(10)
    held = [limits.waiting(GRANT) for _ in range(MAX_WAITING // 3)]
    for place in held:
        place.__enter__()

    with pytest.raises(ResourceExhausted), limits.waiting(GRANT):
        pass
    with limits.waiting(GRANT._replace(namespace="other")):
        pass
