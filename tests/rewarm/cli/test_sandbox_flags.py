import pytest

from rewarm import v1 as pb
from rewarm.cli.sandbox_flags import SpecFlags, parse_env
from rewarm.errors import SetupError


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
def test_a_mounts_suffix_sets_its_mode(mode, fields):
    (mount,) = SpecFlags(mount=(f"/a:/b{mode}",)).spec([]).mounts
    assert mount == pb.Mount(source="/a", target="/b", **fields)
