import pytest
from hypothesis import given
from hypothesis import strategies as st

from rewarm._values import units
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
def test_an_amount_is_parsed_with_its_unit(parse, text, amount):
    assert parse(text) == amount


@pytest.mark.parametrize("text", ["1h30", "1M", "1,5h", "-1s", "1e3", "h", "1h 1y", "1..5s2m"])
def test_an_ambiguous_duration_is_refused(text):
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
