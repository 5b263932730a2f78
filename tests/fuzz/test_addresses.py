"""Fuzzes the parsers of addresses, Redis URLs, snapshot locations and lists of ids."""

import re
from urllib.parse import quote

from hypothesis import example, given
from hypothesis import strategies as st

from rewarm._host.locations import Location
from rewarm._values.addresses import Address
from rewarm._values.ids import is_id
from rewarm.cli.inputs import parse_ids
from rewarm.errors import SetupError
from rewarm_server.store import redis_url
from tests.fuzz.strategies import blanks, ids, mistyped, outcome

hosts = st.sampled_from(["127.0.0.1", "::1", "2001:db8::7", "localhost", "redis-0.example"])
addresses = st.builds(Address, hosts, st.integers(1, 65535))
stores = st.sampled_from(["", "file:///var/a b", "s3://bucket", f"s3://b/a/b/b3-{'0' * 32}"])
digests = st.binary(min_size=16, max_size=16).map(lambda digest: f"b3-{digest.hex()}")
locations = st.builds(Location, stores, ids, ids, digests)
REDIS_URLS = [
    "redis://:hunter2@one:1,two:10/0",
    "rediss+sentinel://me:hunter2@[::1]:26379/main/3?client_name=x",
    "unix:///run/redis.sock?db=1&password=hunter2",
    "rediss://one/2?ssl_ca_certs=/dev/null",
]


@given(st.lists(addresses, min_size=1, max_size=3, unique=True), blanks)
def test_addresses_round_trip(address_list, gap):
    assert Address.parse_list(f",{gap}".join(map(str, address_list))) == address_list


@given(mistyped(addresses.map(str)))
@example("2001:db8::7")
@example("one two:1")
def test_a_mistyped_address_is_refused_or_parsed_literally(text):
    if address := outcome(SetupError, Address.parse, text):
        assert re.fullmatch(r"[\w.:%-]+", address.host)
        assert ":" not in address.host or f"[{address.host}]" in text
        assert address.port == int(text.rpartition(":")[2].strip()) <= 65535


@given(
    st.lists(addresses, min_size=1, max_size=3),
    st.text(min_size=1),
    st.text(),
    st.integers(0, 15),
    st.sampled_from(["redis", "rediss"]),
)
def test_a_redis_url_is_parsed_into_its_parts(seeds, password, master, db, scheme):
    start = f"{scheme}{'+sentinel' if master else ''}://:{quote(password, safe='')}@"
    name = f"/{quote(master, safe='')}" if master else ""
    url = redis_url.parse(f"{start}{','.join(map(str, seeds))}{name}/{db}")
    assert url.seeds == [(seed.host, seed.port) for seed in seeds]
    assert url.master_name == master
    assert url.connection["password"] == password
    assert url.connection["db"] == db
    assert ("connection_class" in url.connection) == (scheme == "rediss")


@given(mistyped(st.sampled_from(REDIS_URLS)))
@example("redis://one:1, two:2")
@example("redis://one:0")
@example("redis://one?db=-1")
@example("unix://run/redis.sock")
@example("rediss://one?ssl_ca_certs=%00")
def test_a_mistyped_redis_url_is_refused_or_parsed_literally(text):
    try:
        url, message = redis_url.parse(text), ""
    except SetupError as error:
        url, message = None, str(error)
    assert "hunter2" not in message
    if url and text.lstrip().startswith("unix"):
        ((path, _),) = url.seeds
        assert (
            re.sub("^unix://([^/]*@)?", "", text.strip()).partition("?")[0] == path or "%" in text
        )
    elif url:
        assert all(re.fullmatch(r"[\w.:%-]+", host) and port > 0 for host, port in url.seeds)
    if url:
        assert url.connection.get("db", 0) >= 0


@given(locations)
def test_a_location_round_trips(location):
    assert Location.parse(str(location)) == location


@given(mistyped(locations.map(str)))
def test_no_location_reaches_outside_its_snapshots_folder(text):
    if location := Location.parse(text):
        assert str(location) == text
        assert [is_id(part) for part in location.prefix.split("/")] == [True] * 3


@given(
    st.sets(ids.filter(str.islower)), st.sampled_from(["{}\n", "pod/{}\r\n", '"{}", ', "{} #\n"])
)
def test_every_id_in_a_list_is_parsed(names, line):
    assert parse_ids("".join(map(line.format, names)), "it") == sorted(names)


@given(mistyped(st.just("pod/gpu-0\ngpu-1\n")))
def test_a_mistyped_list_is_refused_or_gives_only_ids_that_are_in_it(text):
    for name in outcome(SetupError, parse_ids, text, "it") or ():
        assert is_id(name)
        assert name in text
