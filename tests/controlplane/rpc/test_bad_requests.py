import pytest
from hypothesis import given
from hypothesis import strategies as st

from rewarm import compat
from rewarm import v1 as pb
from rewarm.errors import InvalidArgument
from rewarm_server import validation
from rewarm_server.api.paging import Pager
from tests.support.builders import refused, runtime, sandbox, states, worker


def v1(attributes, **more):
    return compat.build("gvisor", "v1", attributes, **more)


def attributes(count):
    return v1({f"k{number}": "v" for number in range(count)})


def restorable(count):
    return [runtime(build=str(number)) for number in range(count)]


ATTRIBUTES = "default_runtime.compat_version.attributes"
EDGES = {
    "32 attributes": (worker(default=attributes(32)), None),
    "33 attributes": (worker(default=attributes(33)), ATTRIBUTES),
    "no attributes": (worker(default=attributes(0)), ATTRIBUTES),
    "32 restorable": (worker(restorable=restorable(32)), None),
    "33 restorable": (worker(restorable=restorable(33)), "restorable_runtimes"),
    "a bad one among them": (
        worker(restorable=[*restorable(17), v1({"a": ""}), *restorable(14)]),
        "restorable_runtimes[17].compat_version.attributes[0].value",
    ),
    "a repeated key": (worker(default=v1([("a", "1"), ("a", "1")])), f"{ATTRIBUTES}[1].key"),
    "an empty key": (worker(default=v1({"": "1"})), f"{ATTRIBUTES}[0].key"),
    "8,192 characters": (worker(default=v1({"a": "x" * 8192})), None),
    "8,193 characters": (worker(default=v1({"a": "x" * 8193})), f"{ATTRIBUTES}[0].value"),
    "16 KiB": (worker(default=v1({"a": "x" * 8191, "b": "x" * 8191})), None),
    "a byte more": (worker(default=v1({"a": "x" * 8191, "b": "x" * 8190 + "é"})), ATTRIBUTES),
    "v2 without features": (
        worker(default=compat.build("gvisor", "v2", {"architecture": "amd64"})),
        ATTRIBUTES,
    ),
    "v2 with blank features": (worker(default=runtime(" , ")), f"{ATTRIBUTES}[1].value"),
    "no schema": (
        worker(default=compat.build("gvisor", "", {"a": "1"})),
        "default_runtime.compat_version.schema_version",
    ),
    "no compat": (
        worker(default=pb.SandboxRuntime(sandbox_class="gvisor")),
        "default_runtime.compat_version",
    ),
    "no runtime": (pb.RegisterWorkerRequest(worker_id="w1"), "default_runtime"),
    "an unknown class": (
        worker(default=runtime(sandbox_class="jail")),
        "default_runtime.sandbox_class",
    ),
    "a name of 253": (worker(default=runtime(name="x" * 253)), None),
    "a name of 254": (worker(default=runtime(name="x" * 254)), "default_runtime.name"),
    "an id of 253": (worker("x" * 253), None),
    "an id of 254": (worker("x" * 254), "worker_id"),
    "an id with a slash": (worker("a/b"), "worker_id"),
    "an id with a newline": (worker("a\n"), "worker_id"),
    "an id that starts with a dash": (worker("-a"), "worker_id"),
    "negative capacity": (worker(capacity={"cpu_millis": -1}), "capacity.cpu_millis"),
    "a bad label": (worker(labels={"a b": "c"}), 'labels["a b"]'),
    "a repeated sandbox": (
        worker(sandboxes=[sandbox("a"), sandbox("a")]),
        "sandboxes[1].sandbox_id",
    ),
    "a limit of 1,000": (pb.FindRestoreCandidatesRequest(snapshot_id="s", limit=1000), None),
    "a limit of 1,001": (pb.FindRestoreCandidatesRequest(snapshot_id="s", limit=1001), "limit"),
    "a query's runtime": (
        pb.FindRestoreCandidatesRequest(runtime=attributes(33)),
        "runtime.compat_version.attributes",
    ),
    "nothing to find": (pb.FindRestoreCandidatesRequest(), ""),
    "two things to find": (pb.FindRestoreCandidatesRequest(snapshot_id="s", runtime=runtime()), ""),
    "1,001 queries": (
        pb.BatchFindRestoreCandidatesRequest(requests=[{"snapshot_id": "s"}] * 1001),
        "requests",
    ),
    "a bad query in a batch": (
        pb.BatchFindRestoreCandidatesRequest(
            requests=[{"snapshot_id": "s"}, {"runtime": runtime(",")}]
        ),
        "requests[1].runtime.compat_version.attributes[1].value",
    ),
    "a negative ttl": (pb.ReserveRequest(sandbox_id="s", ttl={"seconds": -1}), "ttl"),
    "local_only with no holder": (
        pb.CreateSnapshotRequest(snapshot_id="s", runtime=runtime(), local_only=True),
        "",
    ),
}


@pytest.mark.parametrize(("request_", "field"), EDGES.values(), ids=EDGES)
def test_each_limit_at_its_edge(request_, field):
    fields = []
    try:
        validation.check(request_)
    except InvalidArgument as error:
        fields = [each.field for each in error.details[0].field_violations]
    assert fields == ([] if field is None else [field])


def test_an_error_names_each_bad_field_and_harms_nothing(client):
    stored = client.register_worker(worker()).worker
    with refused("INVALID_ARGUMENT", "INVALID_REQUEST") as error:
        client.register_worker(worker(pool="a b", default=runtime(","), address="x" * 513))
    fields = [each.field for each in error.value.details[0].field_violations]
    assert fields == ["pool", "address", f"{ATTRIBUTES}[1].value"]
    assert all(field in error.value.message for field in fields)
    assert client.get_worker(worker_id="w1").worker == stored


def test_a_request_with_thousands_of_faults_gets_a_short_answer(client):
    with refused("INVALID_ARGUMENT") as error:
        client.register_worker(
            worker(labels={f"{number} " + "é" * 300: "" for number in range(5000)})
        )
    assert "labels" in error.value.message


def test_an_oversized_message_is_refused_and_the_server_lives(client):
    with refused("RESOURCE_EXHAUSTED"):
        client.register_worker(worker(address="x" * 21 * 2**20))
    assert states(client) == {}


def test_a_page_token_is_good_only_for_its_own_list(client, server):
    for worker_id in "ab":
        client.register_worker(worker(worker_id))
    token = client.list_workers(page_size=1).next_page_token
    for call, fields in (
        (client.list_workers, {"page_token": token[:-4]}),
        (client.list_workers, {"page_token": token, "pool": "other"}),
        (client.list_snapshots, {"page_token": token}),
        (server.client().list_workers, {"page_token": token}),
    ):
        with refused("INVALID_ARGUMENT") as error:
            call(**fields)
        assert error.value.message.startswith("page_token")


@given(st.text(min_size=1) | st.from_regex(r"M[A-Za-z0-9_=-]{8,30}", fullmatch=True))
def test_any_other_page_token_is_a_clear_error(text):
    with pytest.raises(InvalidArgument):
        Pager(pb.ListWorkersRequest(page_token=text), "default")


def test_unknown_fields_are_dropped_before_anything_can_keep_them():
    request = pb.FindRestoreCandidatesRequest(runtime=runtime())
    clean = request.SerializeToString()
    request.runtime.MergeFromString(
        pb.RegisterWorkerRequest(address="x" * 2**20).SerializeToString()
    )
    assert validation.parse(type(request), request.SerializeToString()).SerializeToString() == clean
