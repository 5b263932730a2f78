import os

import pytest

from rewarm._app.settings import variable_name, walk
from rewarm._setup_errors import UsageError
from rewarm.cli.main import app as cli
from rewarm.errors import SetupError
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
        (argument.get_choices() or ["x"])[0]
        for argument in arguments
        if argument.required and argument.index is not None
    ]
    flags = {argument.name for argument in arguments if argument.name.startswith("--")}
    safety_flags = {"--dry-run", "--list-time", "--leave-running", "--out"}
    line = " ".join([name, *required])
    expected = parse(line)
    for flag in flags - CONNECTION_FLAGS - safety_flags - {"--runsc"}:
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


def test_a_choice_may_be_in_any_case():
    assert parse("token issue Viewer")["role"] == "viewer"
