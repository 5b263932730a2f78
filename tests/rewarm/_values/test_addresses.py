import pytest

from rewarm._values.addresses import Address
from rewarm.errors import SetupError


@pytest.mark.parametrize(
    ("text", "loopback"),
    [("127.0.0.1:1", True), ("[::1]:1", True), ("localhost:1", True), ("0.0.0.0:1", False)],
)
def test_an_address_round_trips_and_knows_if_it_is_loopback(text, loopback):
    assert str(Address.parse(text)) == text
    assert Address.parse(text).is_loopback == loopback


@pytest.mark.parametrize("text", ["", "host", ":7411", "host:65536", "host:x", "http://host:1"])
def test_a_malformed_address_is_refused(text):
    with pytest.raises(SetupError, match="HOST:PORT"):
        Address.parse(text)
