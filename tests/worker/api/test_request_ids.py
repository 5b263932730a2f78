"""A request id passes from the client through the server to a worker's log."""

import contextlib
import json

from rewarm import RewarmError
from tests.support.builders import refused
from tests.support.sandboxes import SMALL_RESOURCES, execute, wait_until_ended


def lines_of(worker, **fields):
    lines = (json.loads(line) for line in worker.log.splitlines() if line.startswith("{"))
    return [line for line in lines if fields.items() <= line.items()]


def events(worker, request_id):
    return [line["event"] for line in lines_of(worker, request_id=request_id)]


def test_an_id_follows_a_call_to_the_worker_and_no_further(
    server, client, namespace, new_worker, create, rootfs
):
    worker = new_worker()
    script = "until [ -e /tmp/done ]; do sleep 0.1; done"
    spec = {"rootfs": str(rootfs), "command": ["sh", "-c", script], "resources": SMALL_RESOURCES}
    client.create_sandbox(sandbox_id="box", spec=spec, request_id=namespace)
    assert events(server, namespace) == ["called a worker", "audit"]
    assert events(worker, namespace) == ["launching", "started"]

    # The sandbox may end before the exec has.
    with contextlib.suppress(RewarmError):
        execute(client, "box", "touch /tmp/done")
    wait_until_ended(client, "box")
    (ending,) = lines_of(worker, event="ended", sandbox_id="box")
    assert "request_id" not in ending

    create("saved")
    client.checkpoint_sandbox(sandbox_id="saved", snapshot_id="first")
    (audit,) = lines_of(server, event="audit", namespace=namespace, rpc="CheckpointSandbox")
    assert events(worker, audit["request_id"]) == ["checkpointing", "checkpointed"]
    # The launch id leads from a call to the lines of the sandbox's own task.
    (call,) = lines_of(worker, event="checkpointing", request_id=audit["request_id"])
    launch_events = [line["event"] for line in lines_of(worker, launch_id=call["launch_id"])]
    assert launch_events == ["launching", "started", "checkpointing", "ended", "checkpointed"]

    with refused("FAILED_PRECONDITION", "PATH_NOT_ALLOWED") as caught:
        create("bad", rootfs="/usr")
    assert events(worker, caught.value.request_id) == ["launching", "ended", "refused"]
    assert events(server, caught.value.request_id) == ["called a worker", "audit", "refused"]
