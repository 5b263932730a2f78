"""Who may read the status page and the metrics, and over which connections."""

import signal
import socket
import ssl
import sys
from http.client import HTTPConnection
from pathlib import Path

import httpx
import pytest
import trustme

from rewarm import v1 as pb
from rewarm.errors import SetupError
from rewarm_server.rpc import token_files
from rewarm_server.settings import Settings
from rewarm_server.web import auth
from rewarm_server.web.pages import PAGES
from rewarm_server.web.routes import MAX_CONCURRENT_PAGES
from tests.support.builders import status_of, worker
from tests.support.processes import BIN, Process, eventually, free_port
from tests.support.sandboxes import LinuxNamespaces
from tests.support.web import WebServer


def bearer(token):
    return {"authorization": f"Bearer {token}"}


@pytest.mark.parametrize(
    ("role", "status"),
    [("VIEWER", 200), ("SCHEDULER", 200), ("ADMIN", 200), ("WORKER", 403), ("AGENT", 403)],
)
def test_the_page_allows_the_same_roles_as_grpc(server, client, role, status):
    issued = client.issue_token(role=f"ROLE_{role}", pool="p" if status == 403 else "")
    assert server.get(headers=bearer(issued.secret)).status_code == status
    assert server.get(auth=("anyone", issued.secret)).status_code == status
    client.revoke_token(token_id=issued.token.token_id)
    assert server.get(headers=bearer(issued.secret)).status_code == 401


@pytest.mark.parametrize(
    "credentials", [b"", b"Bearer wrong", b"Basic", b"Basic !", b"Basic Ov8=", b"Bearer \xff"]
)
def test_a_request_without_a_valid_token_gets_only_a_challenge(server, credentials):
    response = server.get("/?pool=bad!", headers={"authorization": credentials})
    assert response.status_code == 401
    assert response.headers["www-authenticate"].startswith("Basic ")
    assert "<table" not in response.text


@pytest.mark.parametrize("page", PAGES)
def test_every_page_needs_a_token_and_only_reads(server, page):
    assert server.get(f"/{page}").status_code == 401
    url, headers = f"{server.url}/{page}", bearer(server.admin_token)
    assert httpx.post(url, headers=headers, trust_env=False).status_code == 405


def test_a_link_signs_a_browser_in_until_its_token_is_revoked(server, client):
    issued = client.issue_token(role=pb.ROLE_VIEWER)
    with httpx.Client(base_url=server.url, trust_env=False, follow_redirects=True) as browser:
        page = browser.get(f"/workers?rewarm_access_token={issued.secret}&pool=p")
        assert page.status_code == 200
        assert str(page.url).endswith("/workers?pool=p")
        assert issued.secret not in str(page.url) + page.text
        assert browser.get(page.url, params={"namespace": "another"}).status_code == 403
        assert server.get(page.url.path).status_code == 401, "the URL alone grants nothing"
        planted = {"cookie": f"rewarm-page=a; {page.request.headers['cookie']}; rewarm-page=b"}
        assert server.get(page.url.path, headers=planted).status_code == 200
        client.revoke_token(token_id=issued.token.token_id)
        refused = browser.get(page.url)
    assert refused.status_code == 401
    assert refused.headers["www-authenticate"] == "Bearer", "a browser asks for no password"


def test_a_link_works_only_with_a_viewers_token_and_on_loopback(server, client):
    def status(token, **headers):
        response = server.get(params={"rewarm_access_token": token}, headers=headers)
        assert ("set-cookie" in response.headers) == response.is_redirect
        return response.status_code

    viewer = client.issue_token(role=pb.ROLE_VIEWER).secret
    assert status(viewer) == 303
    assert status(viewer, host="rebound.example") == 403
    assert status(viewer, host="sandbox.localhost") == 403
    assert status(server.admin_token) == 403
    assert [status(wrong) for wrong in ("", "wrong", "\xff\r\n")] == [401] * 3


def test_a_tenant_sees_nothing_of_another(server, client, namespace):
    client.register_worker(worker(pool="private"))
    token = server.client(namespace=f"other{namespace[4:]}").issue_token(role=pb.ROLE_VIEWER).secret
    html = "".join(server.get(f"/{page}", headers=bearer(token)).text for page in PAGES)
    assert namespace not in html
    assert "private" not in html
    assert server.get(params={"namespace": namespace}, headers=bearer(token)).status_code == 403
    root = bearer(server.admin_token)
    assert "private" in server.get(params={"namespace": namespace}, headers=root).text
    assert "private" in server.get(headers=root | {"rewarm-namespace": namespace}).text


def test_metrics_name_a_tenant_only_to_those_who_may_read_it(server, client, namespace):
    client.register_worker(worker(pool="private"))
    client.reserve(sandbox_id="box")
    outsider = server.client(namespace=f"other{namespace[4:]}").issue_token(role=pb.ROLE_VIEWER)
    assert "rewarm_rpc_duration_seconds_count" in server.metrics(None)
    assert "namespace=" not in server.metrics(None)
    assert f'"{namespace}"' not in server.metrics(outsider.secret)
    assert '"private"' in server.metrics(client.issue_token(role=pb.ROLE_VIEWER).secret)
    assert '"private"' in server.metrics(server.admin_token)
    assert server.get("/metrics", headers=bearer("wrong")).status_code == 401
    worker_token = client.issue_token(role=pb.ROLE_WORKER, pool="private").secret
    assert server.get("/metrics", headers=bearer(worker_token)).status_code == 403


def test_a_viewer_of_all_namespaces_scrapes_them_and_changes_nothing(start_process, tmp_path):
    secret, path = "for-prometheus-alone", tmp_path / "tokens.toml"
    path.write_text(f'[[tokens]]\nrole = "viewer"\nnamespace = "*"\nsecret = "{secret}"')
    server = start_process(WebServer(tmp_path, "--static-tokens", path, auth=True))
    server.client(namespace="tenant").register_worker(worker())
    assert 'namespace="tenant"' in server.metrics(secret)
    assert status_of(server.client(token=secret).import_store) == "PERMISSION_DENIED"


def test_only_a_viewer_may_have_all_namespaces(tmp_path):
    path = tmp_path / "tokens.toml"
    path.write_text('[[tokens]]\nrole = "admin"\nnamespace = "*"\nsecret = "for-prometheus-alone"')
    with pytest.raises(SetupError, match="only a viewer"):
        token_files.load_static_tokens([path], "default")


def test_the_https_port_requires_a_client_certificate_if_the_api_does(start_process, tmp_path):
    authority, port = trustme.CA(), free_port()
    (tmp_path / "ca.pem").write_text(authority.cert_pem.bytes().decode(), "utf-16")
    issued = authority.issue_cert("127.0.0.1")
    pem = tmp_path / "server.pem"
    pem.write_text(issued.private_key_and_cert_chain_pem.bytes().decode(), "utf-16")
    flags = "--tls-cert", pem, "--tls-key", pem, "--tls-client-ca", tmp_path / "ca.pem"
    server = start_process(
        WebServer(tmp_path, *flags, f"--https-listen=127.0.0.1:{port}", auth=True)
    )
    token, context = bearer(server.admin_token), ssl.create_default_context()
    authority.configure_trust(context)

    def scrape():
        url = f"https://127.0.0.1:{port}/metrics"
        return httpx.get(url, headers=token, verify=context, trust_env=False).text

    assert server.get("/metrics", headers=token).status_code == 403
    with pytest.raises(httpx.TransportError):
        scrape()
    issued.configure_cert(context)
    assert 'namespace="default"' in scrape()


@pytest.mark.parametrize(
    "query",
    [
        *("?pool=<b>", "?runtime=%00", "?groups_page=0", "?pools_page=x", "worker?id="),
        *("workers?state=x", "events?kind=x", "events?after=%00", "sandboxes?metadata=x"),
        pytest.param("?runtimes_page=" + "9" * 5000, id="a long number"),
    ],
)
def test_a_bad_query_names_its_field(server, query):
    response = server.get(f"/{query}", headers=bearer(server.admin_token))
    assert response.status_code == 400
    assert f"<p>{query.partition('?')[2].partition('=')[0]}: " in response.text


def test_a_malformed_request_leaves_no_token_in_the_log(server):
    with socket.create_connection(("127.0.0.1", server.http_port)) as raw:
        raw.sendall(f"GET / HTTP/1.1\r\nAuthorization Bearer {server.admin_token}\r\n\r\n".encode())
        assert b" 400 " in raw.recv(100)
    assert server.admin_token[:40] not in server.log


NO_AUTH, MUTUAL = {"no_auth": True}, {"tls_client_ca": Path("ca")}
PLAIN = {"allow_plaintext": True}


@pytest.mark.parametrize(
    ("flags", "peer", "host", "is_served"),
    [
        ({}, "127.0.0.1", "proxied.example", True),
        ({}, "::1", "", True),
        ({}, "192.0.2.1", "localhost", False),
        ({"tls_cert": Path("cert")}, "192.0.2.1", "", False),
        (PLAIN, "192.0.2.1", "", True),
        (MUTUAL, "127.0.0.1", "localhost", False),
        (MUTUAL | PLAIN, "127.0.0.1", "localhost", True),
        (NO_AUTH, "127.0.0.1", "LocalHost:7414", True),
        (NO_AUTH, "::1", "[::1]:7414", True),
        (NO_AUTH, "::1", "[::1]", True),
        (NO_AUTH, "127.0.0.1", "", False),
        (NO_AUTH, "127.0.0.1", "127.0.0.1.rebound.example:7414", False),
        (NO_AUTH | PLAIN, "192.0.2.1", "localhost", False),
    ],
)
def test_the_page_is_served_only_over_safe_connections(flags, peer, host, is_served):
    code = status_of(auth.check_connection, Settings(**flags), peer, host)
    assert code == ("OK" if is_served else "PERMISSION_DENIED")


def test_without_auth_a_foreign_host_header_is_refused(start_process, tmp_path):
    server, rebound = start_process(WebServer(tmp_path)), {"host": "rebound.example"}
    assert server.get().status_code == 200
    assert server.get(headers=rebound).status_code == 403
    assert "namespace=" not in server.get("/metrics", headers=rebound).text


def test_while_the_store_hangs_pages_fail_and_scrapes_succeed(start_process, tmp_path, redis):
    server = start_process(WebServer(tmp_path, redis_url=redis.url))
    eventually(lambda: server.samples("rewarm_stranded_snapshots"))
    redis.send(signal.SIGSTOP)
    browsers = [
        HTTPConnection("127.0.0.1", server.http_port) for _ in range(MAX_CONCURRENT_PAGES + 1)
    ]
    for browser in browsers:
        browser.request("GET", "/")
    statuses = sorted(browser.getresponse().status for browser in browsers)
    assert statuses == [429, *[503] * MAX_CONCURRENT_PAGES]
    assert server.samples("rewarm_stranded_snapshots") == {"": 0}
    redis.send(signal.SIGCONT)
    eventually(lambda: server.get().is_success)


@pytest.mark.usefixtures("root")
def test_off_loopback_probes_are_served_and_no_token_is_asked_for(start_process, tmp_path):
    private = start_process(LinuxNamespaces(tmp_path))
    assert private.run("ip address add 192.0.2.1/32 dev lo").returncode == 0
    command = [BIN / "rewarm-server", "--http-listen", "0.0.0.0:7414", "--data-dir", tmp_path / "d"]
    start_process(Process([*private.prefix, *command], tmp_path, "server")).wait_for_log(
        '"serving"'
    )
    (tmp_path / "probe.py").write_text(
        "from http.client import HTTPConnection\n"
        "for host in '192.0.2.1', '127.0.0.1':\n"
        "    for path in '/', '/metrics', '/healthz', '/readyz':\n"
        "        (connection := HTTPConnection(host, 7414)).request('GET', path)\n"
        "        print(connection.getresponse().status)\n"
    )
    statuses = private.run(f"{sys.executable} {tmp_path}/probe.py").stdout.split()
    assert statuses == ["403", "200", "200", "200", "401", "200", "200", "200"]
