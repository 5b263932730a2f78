import pytest

from rewarm._values.text import printable, redact_secrets


def test_control_characters_cannot_reach_a_terminal():
    assert printable("é\x1b[2J\n") == "é\\x1b[2J\\n"


@pytest.mark.parametrize(
    "url", ["redis://u:hunter2@h:1", "redis://:hunter2@x@h", "unix:///s?password=hunter2"]
)
def test_passwords_are_scrubbed(url):
    assert "hunter2" not in redact_secrets(f"cannot use '{url}'")
