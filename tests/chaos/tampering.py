"""Edits that put one bug into a real run's history. Each names the kind that it plants."""

from dataclasses import replace

from tests.chaos.fleet import CAPACITY, IDLE

PLANTS = []


def plants(kind):
    return lambda edit: PLANTS.append((kind, edit)) or edit


def _add(history, *events):
    history.extend(events)
    history.sort(key=lambda each: each.end)


def _before_any_loss(history, name):
    return [each for each in history.done(name) if each.end < history.named("loss")[0].start]


def _first_reservation(history):
    """A resident's: it is never released."""
    return history.done("reserve")[0]


def _duplicate_stop(history):
    stops = history.named("stop")
    return next(it for it in stops if it["why"] == "duplicate" and "twin" in it["sandbox_id"])


@plants("incompatible")
def a_candidate_with_another_build(history):
    queries = history.done("find_restore_candidates")
    next(each for each in queries if "candidates" in each.answer).answer["candidates"].append(
        {"worker_id": IDLE[0]}
    )


@plants("lost-write")
def a_snapshot_is_missing_from_the_catalogue(history):
    listing, deleted = history.named("catalogue")[0], history.by("snapshot_id", "delete_snapshot")
    created = (each["snapshot_id"] for each in history.done("create_snapshot"))
    listing["snapshot_ids"].remove(next(each for each in created if each not in deleted))


@plants("lost-write")
def a_deleted_snapshot_is_back(history):
    creates = history.by("snapshot_id", "create_snapshot")
    deleted = (each["snapshot_id"] for each in history.done("delete_snapshot"))
    name = next(each for each in deleted if len(creates[each]) == 1)
    history.named("catalogue")[0]["snapshot_ids"].append(name)


@plants("lost-write")
def releases_find_no_reservation(history):
    for release in _before_any_loss(history, "release"):
        release.answer = {}


@plants("overbooked")
def two_reservations_of_a_whole_worker(history):
    real = _first_reservation(history)
    _add(history, *(replace(real, facts={"sandbox_id": n, "resources": CAPACITY}) for n in "ab"))


@plants("placed-twice")
def a_repeat_names_another_worker(history):
    real = _first_reservation(history)
    _add(history, replace(real, answer={"reservation": {"worker_id": IDLE[0]}}))


@plants("leaked-enrollment")
def an_ended_sandbox_keeps_its_client(history):
    over = history.by("sandbox_id", "over")
    redeemed = next(each for each in history.named("redeemed") if each["sandbox_id"] in over)
    history.named("thunder")[-1]["live"].append(redeemed["display_name"])


@plants("cut-off")
def every_client_is_revoked(history):
    history.named("thunder")[-1]["live"].clear()


@plants("over-capacity")
def a_full_worker_admits_one_more(history):
    next(each for each in history.named("refusal") if "big" in each["sandbox_id"]).name = "launch"


@plants("duplicate-left")
def neither_copy_is_stopped(history):
    name = _duplicate_stop(history)["sandbox_id"]
    for stop in history.by("sandbox_id", "stop")[name]:
        stop.start = stop.end = stop.end + 7
    _add(history)


@plants("wrong-one-stopped")
def the_later_copies_are_stopped(history):
    for name, stops in history.by("sandbox_id", "stop").items():
        if "twin" in name:
            one, other = (each.facts for each in stops)
            one["worker_id"], other["worker_id"] = other["worker_id"], one["worker_id"]


@plants("slow-recovery")
def a_worker_is_back_late(history):
    late = 2 * history.named("plan")[0]["heartbeat_interval"]
    for look in history.by("worker_id", "get_worker")[IDLE[-1]]:
        look.end += late
