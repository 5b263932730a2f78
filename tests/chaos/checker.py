"""What a history must never show. Pure, and it shares no rule with the product.

A call takes effect at some moment between its start and its end. One with an unknown outcome may
take effect at any later time, or never. So it proves nothing, and excuses what it could explain.
"""

from itertools import combinations
from math import inf
from typing import NamedTuple

_AMOUNTS = "cpu_millis", "memory_bytes"


class Violation(NamedTuple):
    kind: str
    detail: str


class Span(NamedTuple):
    """For all of which a sandbox certainly had room on a worker."""

    sandbox_id: str
    worker_id: str
    resources: dict
    start: float
    end: float
    why: str = ""


def check(history):
    holds, runs = _holds(history), runs_in(history)
    findings = {
        "incompatible": _incompatible(history),
        "lost-write": [*_lost_snapshots(history), *_lost_reservations(history, holds)],
        "overbooked": _above_capacity(history, holds),
        "placed-twice": (f"{a} and {b}" for a, b in on_two_workers(holds)),
        "leaked-enrollment": _leaked(history),
        "cut-off": _cut_off(history),
        "over-capacity": _above_capacity(history, runs),
        "duplicate-left": _duplicates_left(history, runs),
        "wrong-one-stopped": _wrongly_stopped(history, runs),
        "slow-recovery": _slow_recoveries(history),
    }
    return [Violation(kind, detail) for kind, details in findings.items() for detail in details]


def _restores(have, need):
    """As docs/matching.md has it, for runtimes that are already in their normal form."""

    def parts(runtime):
        version = runtime["compat_version"]
        exact = {each["key"]: each["value"] for each in version["attributes"]}
        features = exact.pop("cpu_features") if version["schema_version"] == "v2" else ""
        return (runtime["sandbox_class"], version["schema_version"], exact), {*features.split(",")}

    (have_exact, have_features), (need_exact, need_features) = parts(have), parts(need)
    return have_exact == need_exact and need_features <= have_features


def _incompatible(history):
    stamps = {each["snapshot_id"]: each["runtime"] for each in history.named("create_snapshot")}
    offers = {
        each["worker_id"]: [each["default_runtime"], *each.facts.get("restorable_runtimes", ())]
        for each in history.named("worker")
    }
    for call in history.done("find_restore_candidates", "reserve"):
        need = call.facts.get("runtime") or stamps.get(call.facts.get("snapshot_id"))
        given = [call.answer["reservation"]] if call.name == "reserve" else []
        for each in call.answer.get("candidates", given) if need else ():
            if not any(_restores(have, need) for have in offers[each["worker_id"]]):
                yield f"{call.name} gave {each['worker_id']} for {need}"


def _kept_until(losses, call):
    """When the store may first have lost what this call wrote."""
    return min((loss.start for loss in losses if loss.end >= call.start), default=inf)


def _lost_snapshots(history):
    losses, listings = history.named("loss"), history.named("catalogue")
    listed = [(each, set(each["snapshot_ids"])) for each in listings]
    deletes = history.by("snapshot_id", "delete_snapshot")
    gets = history.by("snapshot_id", "get_snapshot")
    for name, creates in history.by("snapshot_id", "create_snapshot").items():
        reads = [(it, it.outcome == "OK") for it in gets.get(name, ()) if not it.is_unknown]
        reads += [(listing, name in names) for listing, names in listed]
        removals = deletes.get(name, ())
        first_removal = min((each.start for each in removals), default=inf)
        writes = [(each, True, first_removal) for each in creates]
        if not any(each.is_unknown for each in creates):
            writes += [(each, False, inf) for each in removals]
        for write, exists, undone in writes:
            end = min(undone, _kept_until(losses, write))
            for read, found in reads if write.outcome == "OK" else ():
                if write.end < read.start and read.end < end and found != exists:
                    yield f"{read.name} at {read.start:.2f} missed {write.name} of {name}"


def _holds(history):
    """From a reservation's answer until anything began that could end it."""
    losses, endings = history.named("loss"), history.by("sandbox_id", "release", "stop")
    holds = []
    for name, calls in history.by("sandbox_id", "reserve").items():
        # A repeat only renews, and its lease may have been set long before its answer came.
        lapse = min(it.start + float(it.facts.get("ttl", "60s")[:-1]) for it in calls)
        end = min([lapse, *(each.start for each in endings.get(name, ()))])
        for call in calls:
            if call.outcome == "OK" and call.end < (until := min(end, _kept_until(losses, call))):
                worker_id = call.answer["reservation"]["worker_id"]
                holds.append(Span(name, worker_id, call["resources"], call.end, until))
    return holds


def _lost_reservations(history, holds):
    """The only Release of a sandbox that never ran, well within its ttl, must find it."""
    losses, releases = history.named("loss"), history.by("sandbox_id", "release")
    reserves = history.by("sandbox_id", "reserve")
    for hold in holds:
        first, *others = releases.get(hold.sandbox_id, [None])
        if first and not others and first.start == hold.end and first.answer == {}:
            asked = min(reserves[hold.sandbox_id], key=lambda each: each.start)
            lapse = asked.start + float(asked.facts.get("ttl", "60s")[:-1])
            if first.end < min(lapse, _kept_until(losses, asked)):
                yield f"Release found nothing of {hold}"


def runs_in(history):
    runs, going = [], {}
    for event in history.named("launch", "stop"):
        key = event["sandbox_id"], event["worker_id"]
        if event.name == "launch":
            going[key] = Span(*key, event["resources"], event.end, max(event.end, history[-1].end))
        else:
            runs.append(going.pop(key)._replace(end=event.end, why=event["why"]))
    return runs + list(going.values())


def _above_capacity(history, spans):
    for worker in history.named("worker"):
        own, going = [each for each in spans if each.worker_id == worker["worker_id"]], []
        for span in sorted(own, key=lambda each: each.start):
            going = [each for each in going if each.end > span.start] + [span]
            taken = {each.sandbox_id: each.resources for each in going}
            for amount in _AMOUNTS:
                total = sum(int(each.get(amount, 0)) for each in taken.values())
                if total > int(worker["capacity"][amount]):
                    yield f"{span.worker_id} had {total} {amount} at {span.start:.2f}: {[*taken]}"


def on_two_workers(spans):
    """The pairs that overlap, the earlier first."""
    by_id = {}
    for span in sorted(spans, key=lambda each: each.start):
        by_id.setdefault(span.sandbox_id, []).append(span)
    pairs = (pair for same in by_id.values() for pair in combinations(same, 2))
    return [(a, b) for a, b in pairs if a.worker_id != b.worker_id and b.start < a.end]


def _leaked(history):
    created = history.done("create_client_enrollment")
    owners = {each.answer["display_name"]: each["sandbox_id"] for each in created}
    over = {each["sandbox_id"]: each.end for each in history.named("over")}
    for audit in history.named("thunder"):
        for name in audit["live"]:
            if name not in owners or over.get(owners[name], inf) < audit.start:
                yield f"{name} was still live at {audit.end:.2f}"


def _cut_off(history):
    """Revoking everything would leak nothing. A create that came late may replace a client."""
    creates = history.by("sandbox_id", "create_client_enrollment")
    for resident in history.named("resident"):
        first, *others = creates[resident["sandbox_id"]]
        for audit in history.named("thunder") if first.answer and not others else ():
            if first.answer["display_name"] not in audit["live"]:
                yield f"{resident['sandbox_id']} had no client at {audit.end:.2f}"


def _two_intervals(history):
    return 2 * history.named("plan")[0]["heartbeat_interval"]


def _duplicates_left(history, runs):
    for earlier, later in on_two_workers(runs):
        if min(earlier.end, later.end) - later.start > _two_intervals(history):
            yield f"{later} ran on beside {earlier}"


def _wrongly_stopped(history, runs):
    reserves, pairs = history.by("sandbox_id", "reserve"), on_two_workers(runs)

    def asked_for(run):
        """The earliest and the latest that its reservation can have been made."""
        starts, ends = [], []
        for call in reserves[run.sandbox_id]:
            named = call.answer["reservation"] if call.answer else call.facts
            if named.get("worker_id") in (None, run.worker_id) and (call.answer or call.is_unknown):
                starts.append(call.start)
                ends.append(inf if call.is_unknown else call.end)
        return min(starts), max(ends)

    for run in (each for each in runs if each.why == "duplicate"):
        rivals = [each for pair in pairs if run in pair for each in pair if each != run]
        if all(asked_for(each)[1] < asked_for(run)[0] for each in rivals):
            yield f"{run} was stopped, though no other worker ran a later launch"


def recovery_times(history):
    """For each loss, the seconds until each replica had shown each worker ready and reporting."""
    looks = history.done("get_worker")
    replicas = range(history.named("plan")[0]["replicas"])
    everyone = [(each["worker_id"], n) for each in history.named("worker") for n in replicas]
    for loss in history.named("loss"):
        back = {}
        for look in looks:
            worker = look.answer["worker"]
            running = [each["sandbox_id"] for each in worker.get("sandboxes", ())]
            marker = loss["markers"][look["worker_id"]]
            is_whole = worker["state"] == "WORKER_STATE_READY" and marker in running
            if is_whole and look.start > loss.end:
                back.setdefault((look["worker_id"], look.replica), look.end - loss.end)
        yield max(back.get(each, inf) for each in everyone)


def _slow_recoveries(history):
    for number, seconds in enumerate(recovery_times(history)):
        if seconds > _two_intervals(history):
            yield f"the fleet took {seconds:.1f} s to be whole after loss {number}"
