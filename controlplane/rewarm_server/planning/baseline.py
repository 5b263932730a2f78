"""The CPU features that workers share: the mask that makes their snapshots interchangeable."""

from collections import defaultdict
from collections.abc import Iterable

from rewarm import compat
from rewarm import v1 as pb
from rewarm._values.labels import CPU_MODEL
from rewarm_server.fleet.model import Worker

MAX_MODELS = 1000

# A CPU's name, and its features.
_Model = tuple[str, frozenset[str]]


def baselines(workers: Iterable[Worker]) -> list[pb.CpuBaseline]:
    """One for each build, since feature names are a runsc build's own vocabulary."""
    builds = defaultdict[tuple[str, str], dict[_Model, list[str]]](dict)
    for worker in workers:
        default = worker.default_runtime
        if default.sandbox_class == "gvisor" and default.cpu_features:
            build = default.attribute("gvisor_asset_hash"), default.attribute(compat.ARCHITECTURE)
            builds[build].setdefault(_model(worker), []).append(worker.id)
    found = [_baseline(*build, models) for build, models in sorted(builds.items())]
    return sorted(found, key=lambda each: -each.worker_count)


def _model(worker: Worker) -> _Model:
    """A levelled worker's default is masked. The host's full set is in a restorable runtime."""
    default = worker.default_runtime
    wider = (named.runtime for named in worker.runtimes if named.runtime.restores(default))
    features = max((runtime.cpu_features for runtime in wider), key=len)
    return default.attribute("cpu_model") or dict(worker.labels).get(CPU_MODEL, ""), features


def _baseline(build: str, architecture: str, models: dict[_Model, list[str]]) -> pb.CpuBaseline:
    common = frozenset.intersection(*(features for _, features in models))
    rows = [
        pb.CpuModel(
            name=name,
            worker_count=len(worker_ids),
            worker_ids=sorted(worker_ids)[:5],
            lost_features=sorted(features - common),
        )
        for (name, features), worker_ids in models.items()
    ]
    rows.sort(key=lambda row: (-len(row.lost_features), row.name))
    return pb.CpuBaseline(
        gvisor_asset_hash=build,
        architecture=architecture,
        worker_count=sum(row.worker_count for row in rows),
        cpu_features=sorted(common),
        models=rows[:MAX_MODELS],
    )
