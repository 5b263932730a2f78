import socket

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


def test_a_list_of_replicas_may_have_spaces_and_leave_out_the_port():
    addresses = Address.parse_list(" localhost, [::1] 10.0.0.1;a:1,,a:1")
    assert list(map(str, addresses)) == ["localhost:7411", "[::1]:7411", "10.0.0.1:7411", "a:1"]


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("https://a:1", "leave out the scheme"),
        (":7411", "name a host too"),
        ("7411", "name a host too"),
        ("a 7411", "a port without a host"),
        ("::1:7411", "in brackets"),
        (",", "give one host"),
    ],
)
def test_the_refusal_of_an_address_names_the_fix(text, fix):
    with pytest.raises(SetupError, match=fix):
        Address.parse_list(text)


def test_a_port_is_checked_without_looking_open_meanwhile(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(socket.socket, "listen", lambda *_: pytest.fail("the check listened"))
        assert Address("127.0.0.1", 0).check_free().port
        with pytest.raises(SetupError, match="already in use; name another"):
            Address(*taken.getsockname()).check_free()
