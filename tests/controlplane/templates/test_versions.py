"""What applying and deleting a template change, and which saved copy brings it back."""

import pytest

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm_server.fleet import keys
from rewarm_server.fleet.launch_ids import LaunchIds
from rewarm_server.fleet.templates import StoreRef
from rewarm_server.rpc import redaction
from rewarm_server.sandboxes import launch_plan, records
from rewarm_server.store.edit import Edit
from rewarm_server.templates import copies, versions
from rewarm_server.v1.records_pb2 import SandboxRecord
from tests.support.builders import GIB, refused, runtime
from tests.support.templates import BUILDING, Site

STORE = StoreRef("s3://one", "")


@pytest.fixture
def site():
    site = Site()
    site.add("w")
    site.apply()
    site.build()
    return site


def save(site):
    return copies.encode(site.fleet, site.fleet.templates.get("py"))


def recover(site, saved):
    site.commit(copies.recover(site.fleet, saved, STORE, site.now))


@pytest.mark.parametrize(
    ("change", "version"),
    [
        ({}, 1),
        ({"pool": "default"}, 1),
        ({"ready_timeout": {"seconds": 5}}, 1),
        ({"digest": ""}, 1),
        ({"version": 9, "variants": [{}]}, 1),
        ({"digest": "sha256:b"}, 2),
        ({"setup": "other"}, 2),
        ({"ready_command": ["true"]}, 2),
        ({"spec": {"image": "python", "env": {"A": "b"}}}, 2),
        ({"rebuild": True}, 2),
    ],
)
def test_only_a_change_to_what_is_built_makes_a_new_version(site, change, version):
    template = site.apply(**change)
    assert template.version == version
    assert len(template.variants) == version


def test_applying_the_serving_version_again_needs_no_build(site):
    site.apply("broken")
    site.build(failing=["w"])
    template = site.apply()
    assert (template.version, template.serving_version) == (1, 1)
    assert site.builders() == []
    assert site.apply("next").version == 3


def test_applying_again_retries_a_failed_build_at_once(site):
    site.apply("broken")
    site.build(failing=["w"])
    assert site.apply("broken").variants[0].state == BUILDING


def test_a_deletion_schedules_the_clean_up_of_every_variant(site):
    snapshot_ids = {variant.snapshot_id for variant in site.apply("next").variants}
    assert site.decide(versions.delete, "py", site.now)
    assert site.fleet.templates.unused.keys() == snapshot_ids
    assert not site.fleet.templates.owners
    assert not site.decide(versions.delete, "py", site.now)


def test_a_deletion_between_a_loss_and_the_reindex_holds(site):
    emptied = Site()
    emptied.now = site.now + 1
    assert not emptied.decide(versions.delete, "py", emptied.now)
    recover(emptied, save(site))
    assert "py" not in emptied.fleet.templates.by_id


def test_a_namespace_has_a_limited_number_of_templates(site, monkeypatch):
    monkeypatch.setattr(versions, "MAX_TEMPLATES", 1)
    site.apply("a change is still allowed")
    with refused("RESOURCE_EXHAUSTED", "TOO_MANY_TEMPLATES"):
        site.apply(template_id="second")


def test_the_latest_copy_wins_in_any_order(site):
    first = save(site)
    site.apply("second")
    site.build()
    second = save(site)
    for order in ((first, second), (second, first)):
        emptied = Site()
        emptied.add("w")
        for saved in order:
            recover(emptied, saved)
        assert emptied.template.wanted.setup == ["second"]
        assert emptied.served() == {"w": "w"}


def test_an_old_copy_does_not_bring_a_deleted_template_back_and_is_replaced(site):
    saved = save(site)
    site.decide(versions.delete, "py", site.now)
    recover(site, saved)
    assert "py" not in site.fleet.templates.by_id
    assert copies.list_due(site.fleet, site.fleet.templates.get("py")) == [STORE]


def test_a_later_build_on_a_rolled_back_record_does_not_outrank_a_lost_apply(site):
    rolled_back = Site()
    rolled_back.add("w")
    recover(rolled_back, save(site))
    site.now += 5
    site.apply("second")
    rolled_back.now += 50
    rolled_back.add("other", "amd")
    rolled_back.build()
    recover(rolled_back, save(site))
    assert rolled_back.template.wanted.setup == ["second"]


@pytest.mark.parametrize("has_template", [True, False])
def test_a_copy_that_the_server_has_not_signed_is_refused(site, has_template):
    forger = Site()
    forger.fleet.launch_ids, forger.now = LaunchIds(b"another key"), site.now + 5
    forger.apply("forged")
    with refused("INVALID_ARGUMENT", "SNAPSHOT_DAMAGED"):
        recover(site if has_template else Site(), save(forger))


def test_a_damaged_copy_is_refused(site):
    saved = save(site)
    saved.record += b"\xff"
    with refused("INVALID_ARGUMENT", "SNAPSHOT_DAMAGED"):
        recover(site, saved)


@pytest.mark.parametrize(("pool", "writers"), [("blue", ["b"]), ("empty", ["b", "w"])])
def test_a_copy_goes_through_a_worker_of_the_templates_pool_if_there_is_one(site, pool, writers):
    site.add("b", pool="blue")
    assert site.fleet.workers.sample_ids(copies.find_writers(site.fleet, STORE, pool)) == writers


def test_a_new_admin_token_has_every_copy_signed_again(site):
    site.commit(copies.record_saved(site.fleet, save(site), [STORE], site.now))
    assert not copies.list_due(site.fleet, site.template)
    site.fleet.launch_ids = LaunchIds(b"another key")
    assert copies.list_due(site.fleet, site.template) == [STORE]


def test_a_build_that_waits_for_capacity_rewrites_no_copy(site):
    site.apply(spec={"image": "a", "resources": {"memory_bytes": 9 * GIB}})
    site.commit(copies.record_saved(site.fleet, save(site), [STORE], site.now))
    before = site.settle().variants[0].retry_time
    site.now += 60
    assert site.settle().variants[0].retry_time != before
    assert not copies.list_due(site.fleet, site.template)


def test_a_deleted_templates_build_pins_no_digest_on_its_successor():
    site = Site()
    site.apply(digest="")
    deleted = site.template.wanted
    site.decide(versions.delete, "py", site.now)
    site.apply(digest="", spec={"image": "another"})
    site.commit(versions.pin(site.fleet, deleted, "sha256:python", site.now))
    assert site.template.wanted.image_digest == ""


def start(site, **fields):
    request = pb.CreateSandboxRequest(sandbox_id="box", template_id="py", **fields)
    plan = launch_plan.LaunchPlan(request, None, [])
    placed = launch_plan.place(site.fleet, plan, site.now, 0)
    site.commit(placed.edit)
    return plan.worker_request(placed.result, "default")


def test_a_variant_stays_while_a_start_restores_it(site):
    sandbox = start(site).sandbox
    site.decide(versions.delete, "py", site.now)
    site.now += versions.GRACE_SECONDS
    assert not versions.find_due_clean_ups(site.fleet, site.now)

    site.heartbeat("w", sandboxes=[{"sandbox_id": "box"}])
    assert not versions.find_due_clean_ups(site.fleet, site.now)

    sandbox.state = pb.SANDBOX_STATE_RUNNING
    site.commit(records.put(Edit(), SandboxRecord(sandbox=sandbox)))
    assert versions.find_due_clean_ups(site.fleet, site.now) == {sandbox.snapshot_id}


def test_a_repeated_cold_start_does_not_carry_a_later_version():
    site = Site()
    site.add("w")
    site.apply("first")
    assert start(site, allow_cold_start=True).template.setup == ["first"]
    assert start(site, allow_cold_start=True).template.setup == ["first"]
    site.apply("second")
    assert not start(site, allow_cold_start=True).HasField("spec")


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"spec": None}, "template.spec"),
        ({"spec": {}}, "template.spec"),
        ({"spec": {"image": "a", "sandbox_class": "container"}}, "template.spec.sandbox_class"),
        ({"spec": {"image": "a", "resources": {"gpu_count": 1}}}, "template.spec.resources"),
        ({"spec": {"image": "a", "mounts": [{"source": "/a", "target": "/a"}]}}, "mounts[0]"),
        ({"setup": ["a\0"]}, "template.setup[0]"),
        ({"setup": ["a" * 100_000] * 3}, "template: takes more than 256 KiB"),
        ({"ready_command": [""]}, "template.ready_command[0]"),
        ({"ready_timeout": {"seconds": 3601}}, "template.ready_timeout"),
        ({"standby_count": 1001}, "template.standby_count"),
        ({"standby_count": 1, "spec": {"resources": {"gpu_count": 1}}}, "template.standby_count"),
    ],
)
def test_a_bad_template_is_refused_by_field(client, fields, field):
    with refused("INVALID_ARGUMENT") as caught:
        client.apply_template(template={"template_id": "py", "spec": {"image": "a"}} | fields)
    assert field in str(caught.value)


def test_templates_are_listed_in_pages_and_an_unknown_one_is_not_found(client):
    for name in "cab":
        client.apply_template(template={"template_id": name, "spec": {"image": "a"}})
    assert [it.template_id for it in client.iter_templates(page_size=2)] == ["a", "b", "c"]
    for call in (client.get_template, client.find_restore_candidates):
        with refused("NOT_FOUND", "TEMPLATE_NOT_FOUND"):
            call(template_id="unknown")
    for call in (client.reserve, client.create_sandbox):
        with refused("NOT_FOUND", "TEMPLATE_NOT_FOUND"):
            call(sandbox_id="box", template_id="unknown")
    batch = client.batch_find_restore_candidates(requests=[{"template_id": it} for it in "ax"])
    assert [result.error.reason for result in batch.results] == ["", "TEMPLATE_NOT_FOUND"]


def test_a_variant_that_arrives_after_its_build_was_given_up_is_due_for_clean_up(client):
    labels = {protocol.TEMPLATE_LABEL: "py"}
    for snapshot_id in ("py.template.0", "mine"):
        client.create_snapshot(snapshot_id=snapshot_id, runtime=runtime(), labels=labels)
    stored = [record.key for it in client.export_store() for record in it.records.records]
    assert [key for key in stored if key.startswith(keys.UNUSED)] == ["unused/py.template.0"]


def test_a_viewer_gets_no_commands_and_no_output():
    template = pb.Template(
        spec={"command": ["x"], "on_restore": ["x"]},
        setup=["x"],
        ready_command=["x"],
        variants=[{"error": "x", "output": "x"}],
    )
    redaction.redact(response := pb.GetTemplateResponse(template=template))
    assert '"x"' not in str(response)
