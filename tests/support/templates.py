"""Helpers for templates: on real workers, and on a fleet in memory whose builds the test ends."""

import itertools

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm.errors import FailedPrecondition
from rewarm_server.scheduling import queries
from rewarm_server.templates import builds, rollout, status, versions
from tests.support.builders import host_access_fields, runtime, snapshot_location, worker
from tests.support.core import InMemoryCore
from tests.support.processes import eventually

BUILDING, READY = pb.VARIANT_STATE_BUILDING, pb.VARIANT_STATE_READY
FAILED, PENDING = pb.VARIANT_STATE_FAILED, pb.VARIANT_STATE_PENDING


def get(client, template_id="py"):
    return client.get_template(template_id=template_id).template


def wait_ready(client, workers=1, template_id="py"):
    """Wait until this many workers are ready, and return the template. A failed build raises."""

    def if_ready():
        template = get(client, template_id)
        assert not [it for it in template.variants if it.state == FAILED]
        return template.ready_worker_count == template.worker_count == workers and template

    return eventually(if_ready, 120)


def wait_for_standbys(client, count, template_id="py"):
    eventually(lambda: get(client, template_id).ready_standby_count == count, 120)


def wait_for_variant(client, state, template_id="py"):
    def find():
        return next((it for it in get(client, template_id).variants if it.state == state), None)

    return eventually(find, 120)


class Site(InMemoryCore):
    _tokens = map(str, itertools.count())

    def add(
        self, name, features="avx", build="new", older=(), store="s3://one", lacks=(), **fields
    ):
        restorable = [runtime(features, each) for each in older]
        request = worker(
            name, runtime(features, build), restorable, **host_access_fields(store), **fields
        )
        request.capabilities[:], request.snapshot_formats[:] = (
            set(protocol.CAPABILITIES) - set(lacks),
            (1, 2),
        )
        self.register(request)

    def apply(self, setup="true", digest="sha256:a", rebuild=False, **fields):
        template = {"template_id": "py", "spec": {"image": "python"}, "setup": [setup]} | fields
        request = pb.ApplyTemplateRequest(template=template, rebuild=rebuild)
        self.commit(versions.apply(self.fleet, request, digest, None, self.now))
        return self.settle()

    @property
    def template(self):
        return self.fleet.templates.find("py")

    def settle(self):
        """Make every change that needs no build, and return the template's status."""
        for _ in range(10):
            edit = rollout.reconcile(self.fleet, self.template, self.now, 0, self._tokens.__next__)
            if edit is None:
                return status.describe(self.fleet, self.template)
            self.commit(edit)
        raise AssertionError("the template keeps changing")

    def builders(self, state=BUILDING):
        return sorted(it.worker_id for it in self.settle().variants if it.state == state)

    def build(self, failing=()):
        """End the builds that are under way, and any that follow. Those on `failing` fail."""
        while building := [it for it in self.settle().variants if it.state == BUILDING]:
            for variant in building:
                self.end(variant, variant.worker_id not in failing)
        return self.settle()

    def end(self, variant, succeeds=True):
        snapshot_id, builder = variant.snapshot_id, self.fleet.worker(variant.worker_id)
        if not succeeds:
            error = FailedPrecondition("SETUP_FAILED", "it failed")
            self.commit(builds.fail(self.fleet, snapshot_id, error, "oops", self.now))
            return
        snapshot = pb.Snapshot(
            snapshot_id=snapshot_id,
            runtime=builder.runtimes[0].to_proto(),
            runtime_id=builder.default_runtime.id,
            location=snapshot_location(builder.snapshot_store, snapshot_id),
            format=2,
        )
        self.commit(builds.succeed(self.fleet, snapshot, self.now))

    def ask(self, **fields):
        answer = pb.FindRestoreCandidatesResponse()
        request = pb.FindRestoreCandidatesRequest(template_id="py", limit=1000, **fields)
        queries.fill_for_template(self.fleet, request, self.template, 0, answer)
        return answer

    def served(self):
        """Return, for each candidate, the worker that built its variant."""
        built_on = {it.snapshot_id: it.worker_id for it in self.settle().variants}
        return {it.worker_id: built_on[it.snapshot_id] for it in self.ask().candidates}
