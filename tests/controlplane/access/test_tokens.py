import hashlib
import json
import stat

import psutil
import pytest
import trustme

from rewarm import Client, RewarmError, Tls
from rewarm import v1 as pb
from rewarm._rpc import statuses
from rewarm.errors import SetupError
from rewarm_server.rpc import token_files
from tests.support import forks
from tests.support.builders import refused, status_of, worker, worker_states
from tests.support.processes import eventually

SECRET = "a-long-enough-secret"


def test_revoking_a_token_ends_its_calls_and_streams_on_every_replica(start_server, redis):
    one, other = (start_server(redis_url=redis.url, auth=True) for _ in range(2))
    issued = one.client().issue_token(role=pb.ROLE_VIEWER)
    viewer = other.client(token=issued.secret)
    stream = viewer.watch_workers()
    assert next(stream).synced
    assert list(other.client().iter_tokens()) == [issued.token]
    assert one.client().revoke_token(token_id=issued.token.token_id).revoked
    with refused("UNAUTHENTICATED"):
        next(stream)
    assert status_of(viewer.list_workers) == "UNAUTHENTICATED"


def test_a_token_expires(server, client):
    viewer = server.client(token=client.issue_token(role=pb.ROLE_VIEWER, ttl={"seconds": 1}).secret)
    eventually(lambda: status_of(viewer.list_workers) != "OK")
    with refused("UNAUTHENTICATED", "TOKEN_EXPIRED"):
        viewer.list_workers()


def test_losing_redis_keeps_static_tokens_and_loses_issued_ones(
    start_server, start_worker, redis, tmp_path
):
    digest = hashlib.sha256(SECRET.encode()).hexdigest()
    (tmp_path / "tokens.toml").write_text(
        f'[[tokens]]\nrole="worker"\npool="default"\nsecret_sha256="{digest}"'
    )
    server = start_server(
        "--lease-ttl",
        3,
        "--static-tokens",
        tmp_path / "tokens.toml",
        redis_url=redis.url,
        auth=True,
    )
    admin, token_file = server.client(), tmp_path / "issued.token"
    token_file.write_text(admin.issue_token(role=pb.ROLE_WORKER, pool="default").secret)
    static = start_worker(server, worker_id="static", env={"REWARM_TOKEN": SECRET})
    issued = start_worker(server, "--token-file", token_file, worker_id="issued")
    for process in (static, issued):
        process.wait_for_log('"registered"')
    redis.client.flushall()
    static.wait_for_log('"registered"', times=2)
    issued.wait_for_log("TOKEN_UNKNOWN")
    token_file.write_text(admin.issue_token(role=pb.ROLE_WORKER, pool="default").secret + "\r\n")
    eventually(lambda: worker_states(admin) == {"issued": "READY", "static": "READY"})


def test_no_secret_appears_in_logs_errors_ps_or_redis(start_server, start_worker, start_redis):
    redis = start_redis(password="redis-password")
    url = redis.url.replace("//", "//:redis-password@")
    server = start_server("--log-level", "debug", redis_url=url, auth=True, env=forks.NEVER)
    admin = server.client()
    secret = admin.issue_token(role=pb.ROLE_WORKER, pool="default").secret
    process = start_worker(
        server, "--log-level", "debug", env={"REWARM_TOKEN": secret} | forks.NEVER
    )
    process.wait_for_log('"registered"')
    outputs = [str(admin.list_tokens()), redis.contents().decode()]
    for client, fields in ((server.client(token=secret + "x"), {}), (admin, {"token_id": secret})):
        with pytest.raises(RewarmError, match="token") as caught:
            client.revoke_token(**fields)
        outputs.append(str(statuses.encode(caught.value)))
    outputs += [str(psutil.Process(p.popen.pid).cmdline()) + p.log for p in (server, process)]
    assert "refused" in server.log
    text = "".join(outputs)
    assert secret[7:] not in text
    assert server.admin_token[7:] not in text
    assert "redis-password" not in text
    assert stat.S_IMODE((server.data_dir / "admin.token").stat().st_mode) == 0o600


def test_each_change_by_an_admin_leaves_an_audit_line_at_any_log_level(start_server):
    server = start_server("--log-level", "error", auth=True)
    admin = server.client()
    issued = admin.issue_token(role=pb.ROLE_WORKER, pool="default")
    server.client(token=issued.secret).register_worker(worker())
    admin.list_workers()
    admin.drain_worker(worker_id="w1", reason='two\n"lines"')
    status_of(admin.drain_worker, worker_id="unknown")
    admin.reconcile_pool(pool="default", allow_empty=True)
    admin.apply_template(template={"template_id": "py", "spec": {"image": "a"}, "setup": ["b"]})
    admin.delete_template(template_id="py")
    admin.batch_reserve(requests=[{"sandbox_id": "box"}])
    lines = [line for line in map(json.loads, server.log.splitlines()) if line["event"] == "audit"]
    assert [(line["rpc"], line["token_id"], line["code"]) for line in lines] == [
        ("IssueToken", "root", "OK"),
        ("DrainWorker", "root", "OK"),
        ("DrainWorker", "root", "NOT_FOUND"),
        ("ReconcilePool", "root", "OK"),
        ("ApplyTemplate", "root", "OK"),
        ("DeleteTemplate", "root", "OK"),
        ("BatchReserve", "root", "OK"),
    ]
    assert lines[0]["response"]["token"]["token_id"] == issued.token.token_id
    assert lines[1]["request"] == {"worker_id": "w1", "reason": 'two\n"lines"'}
    assert lines[3]["response"] == {"deleted_worker_ids": "w1"}
    assert lines[4]["request"] == {"template": {"template_id": "py"}}
    assert lines[5]["request"] == {"template_id": "py"}
    assert lines[6]["request"] == {"requests": [{"sandbox_id": "box"}]}
    assert lines[6]["response"] == {"results": [{"error": {"reason": "NO_COMPATIBLE_WORKER"}}]}


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_checks_the_server_and_optionally_the_client(
    start_server, start_worker, tmp_path, mutual
):
    authority, ca = trustme.CA(), tmp_path / "ca.pem"
    authority.cert_pem.write_to_path(ca)
    for name, issuer in (("server", authority), ("client", authority), ("untrusted", trustme.CA())):
        pair = issuer.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes()
        (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + pair.replace(b"\n", b"\r\n"))
    flags = ["--tls-cert", tmp_path / "server", "--tls-key", tmp_path / "server"]
    server = start_server(*flags, *(["--tls-client-ca", ca] if mutual else []), auth=True)

    def attempt(tls):
        return status_of(server.client(tls=tls, retry=False).list_workers)

    assert attempt(Tls(ca, tmp_path / "client", tmp_path / "client")) == "OK"
    assert attempt(None) == "UNAVAILABLE"
    assert attempt(Tls()) == "UNAVAILABLE"
    expected = "UNAVAILABLE" if mutual else "OK"
    assert attempt(Tls(ca)) == expected
    assert attempt(Tls(ca, tmp_path / "untrusted", tmp_path / "untrusted")) == expected
    cert, env = tmp_path / "client", {"REWARM_TOKEN": server.admin_token}
    tls_flags = "--ca-cert", ca, "--client-cert", cert, "--client-key", cert
    start_worker(server, *tls_flags, env=env).wait_for_log('"registered"')


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (f'[[tokens]]\nrole = "boss"\nsecret = "{SECRET}"', "role must be"),
        (f'[[tokens]]\nrole = "worker"\nsecret = "{SECRET}"', "pool is required"),
        (f'[[tokens]]\nrole = "viewer"\nsecrets = "{SECRET}"', 'unknown key "secrets"'),
        (f'[[tokens]]\nrole = "viewer"\nnamespace = ""\nsecret = "{SECRET}"', "namespace"),
        ('[[tokens]]\nrole = "viewer"\nsecret = "short"', "16 to 1,024"),
        ('[[tokens]]\nrole = "viewer"', "needs exactly one of"),
        (f'role = "viewer"\nsecret = "{SECRET}"', "only [[tokens]]"),
        (SECRET, "not valid TOML"),
    ],
)
def test_a_bad_tokens_file_says_what_is_wrong_but_not_the_secret(tmp_path, text, fault):
    (tmp_path / "t").write_text(text)
    with pytest.raises(SetupError) as caught:
        token_files.load_static_tokens([tmp_path / "t"], "default")
    assert fault in str(caught.value)
    assert SECRET not in str(caught.value)


def test_the_admin_token_may_be_in_a_file_outside_the_data_folder(start_server, tmp_path):
    (file := tmp_path / "credential").write_text(secret := "a-secret-that-replicas-share")
    server = start_server("--admin-token-file", file, auth=True)
    with Client(server.address, token=secret) as client:
        assert client.get_caller().token.token_id == "root"
    assert not (server.data_dir / "admin.token").exists()
