import pytest
from hypothesis import given
from hypothesis import strategies as st

from rewarm import v1 as pb
from rewarm._system import files
from rewarm._values import units
from rewarm._values.addresses import Address
from rewarm._values.text import printable, without_credentials
from rewarm.cli import inputs
from rewarm.cli.sandbox_flags import Running, parse_env
from rewarm.errors import SetupError


@pytest.mark.parametrize(
    ("parse", "text", "amount"),
    [
        (units.parse_cpu_millis, "0.5", 500),
        (units.parse_cpu_millis, "250m", 250),
        (units.parse_cpu_millis, "0.0001", 1),
        (units.parse_bytes, "512Mi", 512 * 2**20),
        (units.parse_bytes, " 2 gb ", 2 * 10**9),
        (units.parse_seconds, "90s", 90),
        (units.parse_seconds, "1.5h", 5400),
        (units.parse_seconds, "1h30m", 5400),
        (units.parse_seconds, "1 min 500ms", 60.5),
    ],
)
def test_amounts(parse, text, amount):
    assert parse(text) == amount


@pytest.mark.parametrize("text", ["1h30", "1M", "1,5h", "-1s", "1e3", "h", "1h 1y", "1..5s2m"])
def test_a_doubtful_duration_is_refused(text):
    with pytest.raises(SetupError, match="is not a duration"):
        units.parse_seconds(text)


@given(st.text() | st.from_regex(r"-?[0-9.]{0,30}[a-zA-Z]{0,3}", fullmatch=True))
def test_any_text_is_an_amount_that_fits_or_a_clear_error(text):
    for parse in (units.parse_cpu_millis, units.parse_bytes, units.parse_seconds):
        try:
            amount = parse(text)
        except SetupError:
            continue
        assert 0 <= amount < 2**63


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "pod/gpu-0\npod/gpu-1\n",
        "gpu-0  \r\ngpu-0  \r\n\r\ngpu-1  ",
        '# alive\r"gpu-0",\r"gpu-1" # new\r',
        "node/gpu-1\nstatefulset.apps/gpu-0",
    ],
)
def test_id_lists_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "ids").write_bytes(text.encode(encoding))
    assert inputs.parse_ids(files.read_text(tmp_path / "ids", "it"), "it") == ["gpu-0", "gpu-1"]


@pytest.mark.parametrize("text", ["No resources found in default namespace.", "gpu-[0-3]"])
def test_other_output_does_not_pass_for_a_list_of_ids(text):
    with pytest.raises(SetupError, match="line 1 of it"):
        inputs.parse_ids(text, "it")


@pytest.mark.parametrize(
    ("text", "loopback"),
    [("127.0.0.1:1", True), ("[::1]:1", True), ("localhost:1", True), ("0.0.0.0:1", False)],
)
def test_addresses(text, loopback):
    assert str(Address.parse(text)) == text
    assert Address.parse(text).is_loopback == loopback


@pytest.mark.parametrize("text", ["", "host", ":7411", "host:65536", "host:x", "http://host:1"])
def test_bad_addresses(text):
    with pytest.raises(SetupError, match="HOST:PORT"):
        Address.parse(text)


def test_control_characters_cannot_reach_a_terminal():
    assert printable("é\x1b[2J\n") == "é\\x1b[2J\\n"


@pytest.mark.parametrize(
    "url", ["redis://u:hunter2@h:1", "redis://:hunter2@x@h", "unix:///s?password=hunter2"]
)
def test_passwords_are_scrubbed(url):
    assert "hunter2" not in without_credentials(f"cannot use '{url}'")


def test_an_env_file_reads_as_dotenv_files_do():
    text = "# keys\nexport A = one two  # why\n\nB='$x # y'\nC=\n"
    assert parse_env(text, "f") == {"A": "one two", "B": "$x # y", "C": ""}
    for bad in ("A=1\n\nhunter2\n", "A=1\n\nB='hunter2\n"):
        with pytest.raises(SetupError, match=r"^line 3 of f is not NAME=VALUE$"):
            parse_env(bad, "f")


@pytest.mark.parametrize(
    ("mode", "fields"),
    [("", {}), (":rw", {}), (":ro", {"read_only": True}), (":shared", {"shared": True})],
)
def test_a_mounts_mode(mode, fields):
    (mount,) = Running(mount=(f"/a:/b{mode}",)).spec([]).mounts
    assert mount == pb.Mount(source="/a", target="/b", **fields)
