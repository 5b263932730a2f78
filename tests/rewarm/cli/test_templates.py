"""`rewarm template`, and the other commands' --template, beyond what docs/templates.md runs."""

import json

import pytest

from rewarm import v1 as pb
from rewarm._setup_errors import SetupError
from rewarm.cli import template_files

TOML = 'template_id = "py"\nsetup = ["a"]\n[spec]\nrootfs = "root"\nsandbox_class = " GVisor"\n'


def test_flags_become_the_template_and_its_json_can_be_applied(cli, tmp_path):
    flags = "--image python --network --pool blue --cpu 2 -e A=b --ready-timeout 5m --json"
    lines = (
        "--setup",
        "pip install a,b; c",
        "--setup",
        "two",
        "--ready",
        "test -e x",
        "--standby-count",
        "3",
    )
    applied = cli(f"template apply py {flags}", *lines, "--", "python", "-i")["template"]
    assert applied["setup"] == ["pip install a,b; c", "two"]
    assert applied["ready_command"] == ["sh", "-c", "test -e x"]
    assert applied["spec"]["command"] == ["python", "-i"]
    assert (applied["pool"], applied["ready_timeout"]) == ("blue", "300s")

    printed = json.dumps(cli("template get py --json")).encode()
    copied = cli("template apply copy --json --file -", stdin=printed)["template"]
    assert (copied["spec"], copied["standby_count"]) == (applied["spec"], 3)
    assert 'pool "blue" has no READY rewarm-worker' in cli("template get copy")


def test_get_shows_what_every_start_is_given(cli):
    flags = "--network --port 80 --cpu 2 --memory 1Gi --on-restore seed --mount /a:/b:ro -w /c"
    cli(f"template apply py --image python --deny-egress 1.0.0.0/8 {flags}")
    assert {" ".join(line.split()) for line in cli("template get py").splitlines()} >= {
        *("network yes", "ports 80", "cpus 2", "memory 1Gi", "deny egress 1.0.0.0/8"),
        *("on restore sh -c seed", "mount /a at /b", "workdir /c"),
    }


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("template apply py", "give either --image or --rootfs"),
        ("template apply --image a", "give the template's id"),
        ("template apply --image a -- sleep 1", "give the template's id before --"),
        ("template apply py --image a --file x.toml", "with --file, give only"),
        ("template apply py --image a --gpus 1", "--virtual-gpus: is required"),
        ("sandbox run --template py --image a", "--image: comes from the template"),
        ("sandbox run --template py --sandbox-class gvisor", "--sandbox-class: comes from the"),
        ("explain --template py", "--template and a worker"),
    ],
)
def test_a_mistake_is_named_in_the_commands_terms(run, settings, line, complaint):
    result = run("rewarm", *line.split(), env=settings)
    assert result.returncode
    assert complaint in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_people_save_it_with_paths_from_its_folder(tmp_path, encoding):
    (path := tmp_path / "PY.TOML").write_bytes(TOML.replace("\n", "\r\n").encode(encoding))
    spec = {"rootfs": str(tmp_path / "root"), "sandbox_class": "gvisor"}
    assert template_files.read(path) == pb.Template(template_id="py", setup=["a"], spec=spec)


@pytest.mark.parametrize(
    ("timeout", "size"), [('"5m"', '"2Gi"'), ("300", "2147483648"), ('"300s"', '"2147483648"')]
)
def test_a_file_takes_amounts_as_the_flags_and_the_api_do(tmp_path, timeout, size):
    sizes = f"shm_size_bytes = {size}\nresources.memory_bytes = {size}"
    (path := tmp_path / "a.toml").write_text(f"ready_timeout = {timeout}\n[spec]\n{sizes}")
    spec = {"shm_size_bytes": 2**31, "resources": {"memory_bytes": 2**31}}
    assert template_files.read(path) == pb.Template(ready_timeout={"seconds": 300}, spec=spec)


def test_a_files_refused_value_is_named_by_its_field(cli):
    text = b'{"spec": {"image": "a", "ports": [99999]}}'
    assert "spec.ports[0]: must be" in cli("template apply py --file -", stdin=text, status=2)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.toml", "setups = []", 'no field named "setups"'),
        ("a.toml", "spec.resources.cpu = 2", "TOML: spec.resources: .* are cpu_millis, memory_b"),
        ("a.toml", 'ready_timeout = "soon"', 'ready_timeout: "soon" is not a duration'),
        ("a.yaml", "pool: a", r"only a file named \*.toml is read as TOML"),
        ("a.toml", 'setup = "one line"', "setup"),
        ("a.toml", "setup = [", "in TOML"),
        ("a.json", "[]", "not an object"),
        ("a.json", '{"template": 1}', "in JSON"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(SetupError, match=cause):
        template_files.read(tmp_path / name)
