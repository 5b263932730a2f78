"""Checks that a run of handovers did enough for a clean history to be meaningful."""

from tests.chaos.handovers import checker
from tests.chaos.real.sandboxes import BALLAST_BYTES

HANDOVERS = 500


def tally(history):
    """Return each required kind of event with its count and its minimum."""
    (plan,), volleys = history.named("plan"), history.group_by("fault", "volley")
    done, wanted = checker.count_handovers(history), plan["handovers"]
    steps = [step for volley in history.named("volley") for step in volley["hit"]]
    writes = {event["key"] for event in history.named("bucket_write")}
    layers = history.group_by("layer_id", "pages").values()
    counts = {
        "handovers": (done.total(), wanted),
        **{kind: (count, wanted // 10) for kind, count in done.items()},
        "deltas stored": (sum(map(_is_delta, layers)), wanted // 4),
        "restores given up": (sum(key.endswith(".released") for key in writes), 3),
        "evacuations hit": (sum(step.startswith("evacuation") for step in steps), 1),
        "execs": (len(history.named("words")), wanted // 2),
        "empty workers filled": (sum(it["outcome"] == "OK" for it in history.named("filled")), 3),
    }
    for fault, aims in plan["aims"].items():
        hit = {step for volley in volleys.get(fault, ()) for step in volley["hit"]}
        counts[f"steps hit by {fault}"] = len(hit & set(aims)), len(aims)
    return counts


def _is_delta(writes):
    sizes = {write["object"]: write["size"] for write in writes}
    return "table" in sizes and sum(sizes.values()) < BALLAST_BYTES
