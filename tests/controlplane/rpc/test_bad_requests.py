import pytest
from hypothesis import given
from hypothesis import strategies as st

from rewarm import compat
from rewarm import v1 as pb
from rewarm.errors import InvalidArgument
from rewarm_server import validation
from rewarm_server.api.paging import Pager
from tests.support.builders import refused, runtime, sandbox, worker, worker_states


def v1_runtime(attributes, **fields):
    return compat.build("gvisor", "v1", attributes, **fields)


def attributes(count):
    return v1_runtime({f"k{number}": "v" for number in range(count)})


def restorable(count):
    return [runtime(build=str(number)) for number in range(count)]


ATTRIBUTES = "default_runtime.compat_version.attributes"
LIMIT_CASES = {
    "32 attributes": (worker(default=attributes(32)), None),
    "33 attributes": (worker(default=attributes(33)), ATTRIBUTES),
    "no attributes": (worker(default=attributes(0)), ATTRIBUTES),
    "32 restorable": (worker(restorable=restorable(32)), None),
    "33 restorable": (worker(restorable=restorable(33)), "restorable_runtimes"),
    "one bad restorable runtime": (
        worker(restorable=[*restorable(17), v1_runtime({"a": ""}), *restorable(14)]),
        "restorable_runtimes[17].compat_version.attributes[0].value",
    ),
    "a repeated key": (
        worker(default=v1_runtime([("a", "1"), ("a", "1")])),
        f"{ATTRIBUTES}[1].key",
    ),
    "an empty key": (worker(default=v1_runtime({"": "1"})), f"{ATTRIBUTES}[0].key"),
    "8,192 characters": (worker(default=v1_runtime({"a": "x" * 8192})), None),
    "8,193 characters": (worker(default=v1_runtime({"a": "x" * 8193})), f"{ATTRIBUTES}[0].value"),
    "16 KiB": (worker(default=v1_runtime({"a": "x" * 8191, "b": "x" * 8191})), None),
    "16 KiB and a byte": (
        worker(default=v1_runtime({"a": "x" * 8191, "b": "x" * 8190 + "é"})),
        ATTRIBUTES,
    ),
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
    "neither snapshot nor runtime": (pb.FindRestoreCandidatesRequest(), ""),
    "both snapshot and runtime": (
        pb.FindRestoreCandidatesRequest(snapshot_id="s", runtime=runtime()),
        "",
    ),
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
    "1,001 reservations": (
        pb.BatchReserveRequest(requests=[{"sandbox_id": "s"}] * 1001),
        "requests",
    ),
    "a negative ttl": (pb.ReserveRequest(sandbox_id="s", ttl={"seconds": -1}), "ttl"),
    "local_only with no holder": (
        pb.CreateSnapshotRequest(snapshot_id="s", runtime=runtime(), local_only=True),
        "",
    ),
}


@pytest.mark.parametrize(("request_", "field"), LIMIT_CASES.values(), ids=LIMIT_CASES)
def test_each_limit_accepts_its_boundary_and_refuses_beyond_it(request_, field):
    fields = []
    try:
        validation.check(request_)
    except InvalidArgument as error:
        fields = [violation.field for violation in error.details[0].field_violations]
    assert fields == ([] if field is None else [field])


def test_an_error_names_each_bad_field_and_changes_nothing(client):
    stored = client.register_worker(worker()).worker
    with refused("INVALID_ARGUMENT", "INVALID_REQUEST") as error:
        client.register_worker(worker(pool="a b", default=runtime(","), address="x" * 513))
    fields = [violation.field for violation in error.value.details[0].field_violations]
    assert fields == ["pool", "address", f"{ATTRIBUTES}[1].value"]
    assert all(field in error.value.message for field in fields)
    assert client.get_worker(worker_id="w1").worker == stored


def test_a_request_with_thousands_of_faults_gets_a_short_error(client):
    with refused("INVALID_ARGUMENT") as error:
        client.register_worker(
            worker(labels={f"{number} " + "é" * 300: "" for number in range(5000)})
        )
    assert "labels" in error.value.message


def test_an_oversized_message_is_refused_and_the_server_keeps_serving(client):
    with refused("RESOURCE_EXHAUSTED"):
        client.register_worker(worker(address="x" * 21 * 2**20))
    assert worker_states(client) == {}


def test_a_page_token_is_valid_only_for_its_own_list(client, server):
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
def test_an_arbitrary_page_token_is_refused(text):
    with pytest.raises(InvalidArgument):
        Pager(pb.ListWorkersRequest(page_token=text), "default")


def test_parsing_drops_unknown_fields():
    request = pb.FindRestoreCandidatesRequest(runtime=runtime())
    clean = request.SerializeToString()
    request.runtime.MergeFromString(
        pb.RegisterWorkerRequest(address="x" * 2**20).SerializeToString()
    )
    assert validation.parse(type(request), request.SerializeToString()).SerializeToString() == clean
