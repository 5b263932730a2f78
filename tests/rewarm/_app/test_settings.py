import os
from pathlib import Path

import pytest
from cyclopts import CycloptsError

from rewarm._app import variables
from rewarm._app.settings import walk
from rewarm._app.variables import variable_name
from rewarm._setup_errors import UsageError
from rewarm.cli.main import app as cli
from rewarm.errors import SetupError
from rewarm.sdk.connections import read_connection
from rewarm_agent.main import app as agent
from rewarm_server.main import app as server
from rewarm_worker.main import app as worker

CONNECTION_FLAGS = {"--server", "--token-file", "--namespace", "--tls", "--ca-cert", "--config"}
CONNECTION_FLAGS |= {"--client-cert", "--client-key", "--allow-plaintext"}
DAEMONS = {"up", "simulate thunder"}
COMMANDS = {" ".join(words): app for words, app in walk(cli) if app.default_command}
RUN = "sandbox run box --image alpine"


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("REWARM_")]:
        monkeypatch.delenv(name)


def parse(line):
    return cli.parse_args(line.split(), exit_on_error=False, print_error=False)[1].arguments


def settings(app, path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return app.parse_args(["--config", str(path)], exit_on_error=False)[1].arguments["settings"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_file_may_have_a_bom_crlf_and_loose_spelling(tmp_path, encoding):
    text = 'Sandbox-Class = " GVisor "\r\nimage_cache_size = "2G" \r\nallocatable_cpu = 0.5\r\n'
    parsed = settings(worker, tmp_path / "f", text, encoding)
    assert parsed.sandbox_class == "gvisor"
    assert parsed.image_cache_size == 2 * 10**9
    assert parsed.allocatable_cpu == 500


@pytest.mark.parametrize("value", ["90", '"90s"', '"1m30s"', "90.0"])
def test_a_duration_is_a_number_or_has_units(tmp_path, value):
    assert settings(server, tmp_path / "f", f"lease_ttl = {value}").lease_ttl == 90


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('redis_ulr = "x"', "did you mean redis_url?"),
        ('data_dir = "a\\u0000"', "NUL"),
        ("zzz = 1", "--help lists the flags"),
        ('[server]\nlisten = "x"', r"under no \[section\]"),
        ('token = "hunter2"', "REWARM_TOKEN"),
        ("lease_ttl = 5\nlease-ttl = 6", "twice"),
        ('[thunder_gpu_alias]\na = "b"', "has a table"),
    ],
)
def test_a_wrong_key_is_refused_with_advice(tmp_path, text, cause):
    with pytest.raises(SetupError, match=cause):
        settings(server, tmp_path / "f", text)


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - DAEMONS))
def test_no_variable_changes_a_command(name, monkeypatch):
    arguments = COMMANDS[name].assemble_argument_collection()
    required = [
        (argument.get_choices() or ["7"])[0]
        for argument in arguments
        if argument.required and argument.index is not None
    ]
    flags = {argument.name for argument in arguments if argument.name.startswith("--")}
    safety_flags = {"--dry-run", "--list-time", "--leave-running", "--out"}
    line = " ".join([name, *required])
    expected = parse(line)
    worker_settings = {"--runsc", "--qemu", "--kernel", "--accel", "--snapshot-store"}
    for flag in flags - CONNECTION_FLAGS - safety_flags - worker_settings:
        monkeypatch.setenv(variable_name(flag), "1")
    assert parse(line) == expected


@pytest.mark.parametrize(("flag", "value"), [("--network", "true"), ("--mount", "/:/host")])
def test_an_ignored_variable_gets_a_warning(monkeypatch, capsys, flag, value):
    monkeypatch.setenv(variable := variable_name(flag), value)
    parse(RUN)
    warning = f"rewarm: ignoring {variable}: {flag} is read only from the command line\n"
    assert capsys.readouterr() == ("", warning)


def test_there_is_no_warning_if_the_flag_is_given_or_is_another_commands(monkeypatch, capsys):
    monkeypatch.setenv("REWARM_NETWORK", "true")
    parse(f"{RUN} --network")
    parse("status")
    assert capsys.readouterr().err == ""


def test_the_config_file_sets_the_connection_and_nothing_else(tmp_path, capsys):
    (path := tmp_path / "f").write_text('namespace = "team"\nnetwork = true\nmount = ["/:/host"]')
    arguments = parse(f"{RUN} --config {path}")
    assert arguments["common"].namespace == "team"
    assert arguments["spec"] == parse(RUN)["spec"]
    assert f"ignoring network in {path}: --network is read only" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "flag", "given"),
    [
        ("pool reconcile gpu", "--dry-run", "--dry-run"),
        ("pool reconcile gpu", "--list-time", "--list-time 5m"),
        ("sandbox checkpoint box s", "--leave-running", "--leave-running"),
        ("token issue viewer", "--out", "--out file"),
    ],
)
def test_a_variable_that_is_unsafe_to_ignore_is_an_error(monkeypatch, line, flag, given):
    monkeypatch.setenv(variable_name(flag), "1")
    with pytest.raises(UsageError, match=f"{variable_name(flag)} is set, .* pass {flag}"):
        parse(line)
    parse(f"{line} {given}")


def test_a_dry_run_in_the_config_file_is_an_error(tmp_path):
    (path := tmp_path / "f").write_text("dry_run = true")
    with pytest.raises(UsageError, match=r"dry_run in .* pass --dry-run"):
        parse(f"pool reconcile gpu --config {path}")


def test_a_flag_overrides_a_variable_which_overrides_the_file(monkeypatch, tmp_path):
    (path := tmp_path / "f").write_text('namespace = "file"')
    monkeypatch.setenv("REWARM_CONFIG", str(path))
    assert parse("status")["common"].namespace == "file"
    monkeypatch.setenv("REWARM_NAMESPACE", "variable")
    assert parse("status")["common"].namespace == "variable"
    assert parse("status --namespace flag")["common"].namespace == "flag"


def test_the_commands_that_run_or_check_a_daemon_read_its_settings(monkeypatch):
    monkeypatch.setenv("REWARM_LISTEN", "127.0.0.1:0")
    monkeypatch.setenv("REWARM_RUNSC", "other-runsc")
    assert parse("up")["settings"].listen == "127.0.0.1:0"
    assert parse("simulate thunder")["listen"] == "127.0.0.1:0"
    assert parse("doctor")["runsc"].name == "other-runsc"
    monkeypatch.setenv("REWARM_SNAPSHOT_STORE", "s3://snapshots")
    assert parse("doctor")["snapshot_store"] == "s3://snapshots"


def test_a_choice_may_be_in_any_case():
    assert parse("token issue Viewer")["role"] == "viewer"


def daemon(app, *words):
    words = [*words, "--log-level", "info", *["--sandbox-class", "gvisor"] * (app is worker)]
    return app.parse_args(words, exit_on_error=False, print_error=False)[1].arguments["settings"]


def test_a_snapshots_size_needs_no_unit():
    assert parse("snapshot create s --size 4096")["size"] == 4096


def test_the_known_variables_are_the_settings_of_all_programs():
    apps = [server, worker, agent, *(COMMANDS[name] for name in DAEMONS)]
    flags = {argument.name for app in apps for argument in app.assemble_argument_collection()}
    names = {variable_name(flag) for flag in flags if flag.startswith("--")}
    assert names | {"REWARM_TOKEN"} == variables.KNOWN


@pytest.mark.parametrize(
    ("app", "name", "meant"),
    [
        (server, "REWARM_REDIS_URI", "REWARM_REDIS_URL"),
        (server, "REWARM_REDIS", "REWARM_REDIS_URL"),
        (server, "rewarm_redis_url", "REWARM_REDIS_URL"),
        (server, "REWARM_REDIS_PASSWORD", "REWARM_REDIS_PASSWORD_FILE"),
        (worker, "REWARM_LABELS", "REWARM_LABEL"),
        (worker, "REWARM_TOKN", "REWARM_TOKEN"),
        (agent, "REWARM_HEALTHCHECK", "REWARM_HEALTH_CHECK"),
    ],
)
def test_a_misspelt_variable_stops_a_daemon(monkeypatch, app, name, meant):
    monkeypatch.setenv(name, "hunter2")
    with pytest.raises(UsageError, match=f"^{name} is not a setting; use {meant}, or"):
        daemon(app)


@pytest.mark.parametrize(
    ("app", "name", "meant"),
    [
        (server, "REWARM_REDIS_HOST", "REWARM_REDIS_URL"),
        (server, "REWARM_REDIS_ADDRESS", "REWARM_REDIS_URL"),
        (server, "REWARM_REDIS_PORT", "REWARM_REDIS_URL"),
        (worker, "REWARM_SNAPSHOT_BUCKET_NAME", "REWARM_SNAPSHOT_STORE"),
        (agent, "REWARM_SERVER_ENDPOINT", "REWARM_SERVER"),
    ],
)
def test_an_invented_variable_on_a_settings_subject_stops_a_daemon(monkeypatch, app, name, meant):
    monkeypatch.setenv(name, "6379")
    with pytest.raises(UsageError, match=f"^{name} is not a setting; .*{meant}"):
        daemon(app)


@pytest.mark.parametrize("app", [server, worker, agent])
def test_variables_of_kubernetes_and_of_other_programs_are_left_alone(monkeypatch, capsys, app):
    expected = daemon(app)
    for suffix in ("SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_GRPC", "PORT_7070_TCP_ADDR"):
        for service in ("REWARM", "REWARM_SERVER", "REWARM_REDIS"):
            monkeypatch.setenv(f"{service}_{suffix}", "10.0.0.1")
            monkeypatch.setenv(f"{service}_PORT", "tcp://10.0.0.1:7070")
            monkeypatch.setenv(f"{service}_PORT_7070_TCP", "tcp://10.0.0.1:7070")
    monkeypatch.setenv("REWARM_TLS" if app is server else "REWARM_TLS_KEY", "1")
    monkeypatch.setenv("REWARM_REDIS_URI", " ")
    assert daemon(app) == expected
    assert capsys.readouterr().err == ""


def test_any_other_unknown_variable_gets_a_warning_from_a_daemon(monkeypatch, capsys):
    monkeypatch.setenv("REWARM_VERSION", "1")
    daemon(server)
    assert "ignoring REWARM_VERSION: it is not a setting" in capsys.readouterr().err


def test_a_command_warns_of_a_misspelt_connection_variable(monkeypatch, capsys):
    monkeypatch.setenv("REWARM_SEVER", "a:1")
    parse("status")
    assert "did you mean REWARM_SERVER?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("pool", '"gpu"\r', "gpu"),
        ("pool", "none", "none"),
        ("namespace", "null", "null"),
        ("tls", " On ", True),
        ("dns", "'1.1.1.1, 8.8.8.8'", ("1.1.1.1", "8.8.8.8")),
        ("dns", '["1.1.1.1", "8.8.8.8"]', ("1.1.1.1", "8.8.8.8")),
        ("allow_path", "/a:~/b", (Path("/a"), Path.home() / "b")),
        ("max_sandboxes", '"5"', 5),
    ],
)
def test_a_variable_reads_as_people_write_it(monkeypatch, key, text, value):
    monkeypatch.setenv(variable_name(key), text)
    assert getattr(daemon(worker), key) == value


@pytest.mark.parametrize("app", [server, worker, agent])
def test_every_relative_path_in_a_config_file_starts_at_that_file(tmp_path, app):
    flags = [flag for flag in app.assemble_argument_collection() if flag.name.startswith("--")]
    keys = {flag.field_info.name for flag in flags if "Path" in str(flag.hint)} - {"config"}
    keys |= {"engine", "thunder_library"} if app is worker else set()
    (path := tmp_path / "f").write_text("".join(f'{key} = "sub/file"\n' for key in keys))
    parsed = daemon(app, "--config", str(path))
    for key in keys:
        value = getattr(parsed, key)
        assert Path(value[0] if isinstance(value, tuple) else value) == tmp_path / "sub/file", key


def test_a_url_a_home_path_and_a_program_on_path_are_not_relative_to_the_file(tmp_path):
    (tmp_path / "old").touch()
    text = """
        thunder_library = "https://example.com/lib.so"
        token_file = "~/token"
        engine = "podman"
        restorable_runsc = ["old", "runsc"]
    """
    (path := tmp_path / "f").write_text(text)
    parsed = daemon(worker, "--config", str(path))
    assert parsed.thunder_library == "https://example.com/lib.so"
    assert parsed.token_file == Path.home() / "token"
    assert parsed.engine == "podman"
    assert parsed.restorable_runsc == (tmp_path / "old", Path("runsc"))


def test_an_empty_path_is_not_the_current_folder(tmp_path):
    with pytest.raises(UsageError, match="--allow-path is empty"):
        daemon(worker, "--allow-path", "")
    with pytest.raises(SetupError, match='empty path for "tls_client_ca"'):
        settings(server, tmp_path / "f", 'tls_client_ca = ""')


def test_the_cli_and_the_sdk_read_a_config_file_alike(tmp_path, monkeypatch):
    (tmp_path / "token").write_text('"secret"\r\n')
    (path := tmp_path / "f").write_text('server = ["a:1", "b"]\ntoken_file = "token"\ntls = "on"')
    monkeypatch.setenv("REWARM_CONFIG", str(path))
    for connection in (parse("status")["common"], read_connection()):
        assert connection.server == "a:1,b"
        assert connection.token() == "secret"
        assert connection.tls is True
    path.write_text('sever = "a:1"')
    for read in (lambda: parse("status"), read_connection):
        with pytest.raises(SetupError, match="did you mean server"):
            read()


@pytest.mark.parametrize("text", ["Bearer hunter2", "# ours\nhunter2", "REWARM_TOKEN=hunter2"])
def test_a_token_file_with_other_text_is_refused_by_name(tmp_path, text):
    (path := tmp_path / "token").write_text(text)
    with pytest.raises(SetupError, match=f"{path} must hold the token alone"):
        parse(f"status --token-file {path}")["common"].token()


def test_a_repeatable_flag_also_takes_a_list():
    arguments = parse(f"{RUN} --port 80,443/tcp --port 22 --exclude a,b --exclude c")
    assert arguments["spec"].port == (80, 443, 22)
    assert arguments["placement"].exclude == ("a", "b", "c")
    assert parse("events --group-by Pool,attribute")["group_by"] == ("pool", "attribute")


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--gpus 0.5", "not a whole number"),
        ("--max-processes 1,000", "not a whole number"),
        ("--gpus=-1", ">= 0"),
        ("--port 8080:80", "not a TCP port"),
        ("--shm-size 64", "needs a unit, as in 64Mi"),
    ],
)
def test_an_ambiguous_value_is_refused_with_its_flag(flag, cause):
    with pytest.raises(CycloptsError, match=f"{flag.replace('=', ' ').split()[0]}.*{cause}"):
        parse(f"{RUN} {flag}")
