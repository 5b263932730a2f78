import pytest

from rewarm.errors import SetupError
from rewarm_server.main import app as server
from rewarm_worker.main import app as worker


def settings(app, path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return app.parse_args(["--config", str(path)], exit_on_error=False)[1].arguments["settings"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(tmp_path, encoding):
    text = 'Sandbox-Class = " GVisor "\r\nimage_cache_size = "2G" \r\nallocatable_cpu = 0.5\r\n'
    found = settings(worker, tmp_path / "f", text, encoding)
    assert found.sandbox_class == "gvisor"
    assert found.image_cache_size == 2 * 10**9
    assert found.allocatable_cpu == 500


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
