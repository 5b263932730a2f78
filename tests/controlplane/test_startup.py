import pytest

from rewarm.errors import SetupError
from rewarm_server.settings import Settings
from tests.support.builders import worker, worker_states
from tests.support.processes import free_port


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--lease-ttl", "0.5"], "1 to 86,400"),
        (["--lease-ttl", "86401"], "1 to 86,400"),
        (["--lease-ttl", "nan"], "not a duration"),
        (["--lease-ttl", "soon"], "--lease-ttl"),
        (["--purge-after", "1"], "--purge-after"),
        (["--redis-wait-replicas", "17"], "--redis-wait-replicas is 17; it must be 0 to 16"),
        (["--namespace", "a/b"], "--namespace"),
        (["--data-dir", "file/folder"], "cannot write to the data folder"),
        (["--data-dir", "damaged"], "cannot open the embedded store"),
        (["--tls-cert", "file"], "--tls-key"),
        (["--tls-cert", "file", "--tls-key", "file"], "not a PEM certificate"),
        (["--config", "file"], "did you mean lease_ttl?"),
        (["--config", "absent"], "cannot read the config file"),
        (["--redis", "redis://:hunter2@127.0.0.1"], "--redis"),
    ],
    ids=str,
)
def test_a_bad_setting_fails_with_a_one_line_error(run, tmp_path, flags, cause):
    (tmp_path / "file").write_text("leese_ttl = 5")
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged/store.sqlite3").write_text("not a database" * 100)
    result = run("rewarm-server", "--listen", "127.0.0.1:0", *flags)
    (line,) = result.stderr.splitlines()
    assert result.returncode != 0
    assert cause in line
    assert "hunter2" not in line


@pytest.mark.parametrize("program", ["rewarm-server", "rewarm up"])
@pytest.mark.parametrize("deployment_env", [{}, {"REWARM_DEPLOYMENT": ""}], ids=["unset", "empty"])
def test_thunder_needs_a_deployment_name(run, program, deployment_env):
    env = {"THUNDER_API_URL": f"http://127.0.0.1:{free_port()}", "THUNDER_API_TOKEN": "unused"}
    result = run(*program.split(), "--listen", f"127.0.0.1:{free_port()}", env=env | deployment_env)
    assert result.returncode == 1
    assert "THUNDER_API_TOKEN needs --deployment" in result.stderr


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [({"no_auth": True, "allow_plaintext": True}, "loopback only"), ({}, "--allow-plaintext")],
)
def test_listening_beyond_loopback_needs_tokens_and_tls(overrides, cause):
    with pytest.raises(SetupError, match=cause):
        Settings(listen="0.0.0.0:7411", **overrides).check()
    Settings(listen="0.0.0.0:7411", allow_plaintext=True).check()


def test_a_port_or_store_in_use_is_refused_without_disturbing_its_owner(start_server, run):
    server = start_server()
    server.client().register_worker(worker())
    same_port = run("rewarm-server", "--listen", server.address)
    same_store = run("rewarm-server", "--listen", "127.0.0.1:0", "--data-dir", server.data_dir)
    assert "already in use" in same_port.stderr
    assert "another server is using" in same_store.stderr
    assert worker_states(server.client()) == {"w1": "READY"}
    assert server.stop() == 0


@pytest.mark.parametrize(
    ("flags", "env", "lease"),
    [
        ([], {}, 5),
        ([], {"REWARM_LEASE_TTL": "6"}, 6),
        (["--lease-ttl", 7], {"REWARM_LEASE_TTL": "6"}, 7),
    ],
)
def test_flags_override_the_environment_which_overrides_the_file(
    start_server, tmp_path, flags, env, lease
):
    (tmp_path / "rewarm.toml").write_bytes(b"\xef\xbb\xbf Lease-TTL = 5 \r\n")
    server = start_server(*flags, env=env | {"REWARM_CONFIG": str(tmp_path / "rewarm.toml")})
    assert server.client().register_worker(worker()).lease_ttl.seconds == lease
