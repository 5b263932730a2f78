"""Compares what sandboxes and Rewarm say about virtual GPUs with the simulator's own record."""

from tests.chaos.checker import Violation

RUNNING, SUSPENDED = "SANDBOX_STATE_RUNNING", "SANDBOX_STATE_SUSPENDED"
USAGE_TOLERANCE = 0.01


def check(history):
    found = [*_check_sessions(history)]
    for event in history.named("settled"):
        found += check_state(event.fields)
        found += _check_snapshots(history, event)
        if event["peak_gpus"] > event["capacity"]:
            detail = f"clients have held {event['peak_gpus']} GPUs of {event['capacity']}"
            found.append(Violation("zone-overbooked", detail))
    for event in history.named("usage"):
        found += _check_usage(event)
    return list(dict.fromkeys(found))


def check_state(state):
    """Yield the violations of a state at rest. `sessions` has each running sandbox's client."""
    for name, found in state["listed"].items():
        if found != SUSPENDED and not state["sessions"].get(name):
            yield Violation("cut-off", f"{name} is {found}, and cannot use its GPUs")
    for client_id in sorted(set(state["clients"]) - set(state["sessions"].values())):
        yield Violation("leaked-client", f"{client_id} is live, and no sandbox uses it")
    for token_id in state["redeemable"]:
        yield Violation("leaked-token", f"{token_id} can still be redeemed")


def sum_gpu_seconds(usage):
    """Return the simulator's GPU-seconds in the period of a `usage` event."""
    return sum(
        it["gpuCount"] * max(0, (it["end"] or usage["until"]) - max(it["start"], usage["since"]))
        for it in usage["clients"].values()
    )


def _check_sessions(history):
    for client_id, sessions in history.group_by("client_id", "session").items():
        if len(names := sorted({session["sandbox_id"] for session in sessions})) > 1:
            yield Violation("shared-client", f"{' and '.join(names)} have used {client_id}")


def _check_snapshots(history, settled):
    for stored in history.named("stored"):
        if stored.end < settled.start and stored["client_id"] in settled["clients"]:
            detail = f"{stored['folder']} has the credential of {stored['client_id']}"
            yield Violation("live-credential", detail)


def _check_usage(usage):
    expected, reported = sum_gpu_seconds(usage), usage["gpu_seconds"]
    if abs(reported - expected) > USAGE_TOLERANCE * expected:
        yield Violation("wrong-usage", f"{reported:.2f} GPU-seconds, and not {expected:.2f}")
    if count := usage["provisional_count"]:
        yield Violation("wrong-usage", f"{count} enrollments stay provisional")
