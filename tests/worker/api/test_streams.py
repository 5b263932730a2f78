"""Exec and log streams during an outage of the store."""

import signal

import pytest

from rewarm import v1 as pb
from tests.support.builders import refused

FILE_SECRET = "a-secret-from-a-tokens-file"


@pytest.fixture
def server(start_server, redis, tmp_path, namespace):
    """A server with its own Redis, since the test freezes it."""
    tokens = tmp_path / "tokens.toml"
    tokens.write_text(
        f'[[tokens]]\nrole = "scheduler"\nnamespace = "{namespace}"\nsecret = "{FILE_SECRET}"'
    )
    return start_server("--static-tokens", tokens, redis_url=redis.url, auth=True)


def test_streams_outlast_a_hung_store_but_not_their_tokens(
    server, namespace, client, redis, new_worker, create, tmp_path
):
    new_worker()
    (tmp_path / "signals").mkdir()
    script = "echo begun; until [ -e /signals/{} ]; do sleep 0.5; done; echo done"
    create(
        "box",
        script.format("end"),
        mounts=[{"source": f"{tmp_path}/signals", "target": "/signals"}],
    )

    def open_streams(token, signal_name):
        caller = server.client(token=token, namespace=namespace)
        command = ["sh", "-c", script.format(signal_name)]
        execution = caller.exec_sandbox(sandbox_id="box", command=command)
        log = caller.stream_logs(sandbox_id="box", follow=True)
        for stream in (execution, log):
            assert next(stream).stdout == b"begun\n"
        return execution, log

    issued, revoked = (client.issue_token(role=pb.ROLE_SCHEDULER) for _ in range(2))
    secrets = server.admin_token, FILE_SECRET, issued.secret
    lasting = [open_streams(secret, "go") for secret in secrets]
    to_revoke = open_streams(revoked.secret, "never")
    brief = client.issue_token(role=pb.ROLE_SCHEDULER, ttl={"seconds": 12})
    expiring = open_streams(brief.secret, "never")
    watch = client.watch_workers()
    next(watch)

    redis.send(signal.SIGSTOP)
    with refused("UNAVAILABLE", "STORE_UNAVAILABLE"):
        list(watch)
    for stream in expiring:
        with refused("UNAUTHENTICATED", "TOKEN_EXPIRED"):
            next(stream)
    (tmp_path / "signals/go").touch()
    for execution, _ in lasting:
        assert b"".join(piece.stdout for piece in execution) == b"done\n"

    redis.send(signal.SIGCONT)
    client.revoke_token(token_id=revoked.token.token_id)
    for stream in to_revoke:
        with refused("UNAUTHENTICATED", "TOKEN_UNKNOWN"):
            next(stream)
    (tmp_path / "signals/end").touch()
    for _, log in lasting:
        assert b"".join(piece.stdout for piece in log) == b"done\n"
