import pytest

from rewarm._system import files
from rewarm.cli import inputs
from rewarm.errors import SetupError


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
def test_an_id_list_may_have_any_encoding_prefixes_and_comments(tmp_path, text, encoding):
    (tmp_path / "ids").write_bytes(text.encode(encoding))
    assert inputs.parse_ids(files.read_text(tmp_path / "ids", "it"), "it") == ["gpu-0", "gpu-1"]


@pytest.mark.parametrize("text", ["No resources found in default namespace.", "gpu-[0-3]"])
def test_other_output_is_not_taken_for_a_list_of_ids(text):
    with pytest.raises(SetupError, match="line 1 of it"):
        inputs.parse_ids(text, "it")
