import pytest

from tests.promises import names

PROMISED = """\
$ rewarm drain
  #1 required value
  --format $REWARM_FORMAT =json =text value
"""


def test_the_public_names_are_those_that_were_promised():
    promised, found = names.parse(names.RECORDED.read_text()), names.current()
    broken = "\n".join(names.breaches(promised, found))
    assert not broken, f"this breaks programs that users have written; keep the old too:\n{broken}"
    assert names.render(found) == names.render(promised), "to promise these, run `make promises`"


@pytest.mark.parametrize(
    ("old", "new", "breach"),
    [
        ("drain", "empty", " is gone"),
        ("--format", "--output", ": --format is gone"),
        (" $REWARM_FORMAT", "", ": --format has lost $REWARM_FORMAT"),
        (" =text", "", ": --format has lost =text"),
        ("=text value", "=text switch", ": --format has lost value"),
        ("=text", "=text required", ": --format is newly required"),
        ("  --format", "  #2 required\n  --format", ": #2 is newly required"),
        ("#1 required", "#1", None),
        ("=text", "=text =yaml", None),
        ("  --format", "  --force switch\n  --format", None),
        ("$ rewarm drain", "$ rewarm resume\n  #1 required\n$ rewarm drain", None),
    ],
)
def test_what_counts_as_a_breach(old, new, breach):
    found = names.breaches(names.parse(PROMISED), names.parse(PROMISED.replace(old, new)))
    assert list(found) == ([f"$ rewarm drain{breach}"] if breach else [])
