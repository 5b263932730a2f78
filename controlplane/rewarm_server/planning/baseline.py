"""CPU baselines: the features that workers share. Masking to them makes snapshots portable."""

from collections import defaultdict
from collections.abc import Iterable

from rewarm import compat
from rewarm import v1 as pb
from rewarm._values.labels import CPU_MODEL
from rewarm_server.fleet.model import Worker

MAX_MODELS = 1000

# A CPU model is its name and its features.
_Model = tuple[str, frozenset[str]]


def compute(workers: Iterable[Worker]) -> list[pb.CpuBaseline]:
    """Return a baseline per runsc build and architecture, since feature names vary by build."""
    builds = defaultdict[tuple[str, str], dict[_Model, list[str]]](dict)
    for worker in workers:
        default = worker.default_runtime
        if default.sandbox_class == "gvisor" and default.cpu_features:
            build = default.attribute("gvisor_asset_hash"), default.attribute(compat.ARCHITECTURE)
            builds[build].setdefault(_cpu_model(worker), []).append(worker.id)
    baselines = [_intersect(*build, models) for build, models in sorted(builds.items())]
    return sorted(baselines, key=lambda baseline: -baseline.worker_count)


def _cpu_model(worker: Worker) -> _Model:
    """Return the host's CPU model. The default runtime may be masked, so use the widest one."""
    default = worker.default_runtime
    wider = (named.runtime for named in worker.runtimes if named.runtime.restores(default))
    features = max((runtime.cpu_features for runtime in wider), key=len)
    return default.attribute("cpu_model") or dict(worker.labels).get(CPU_MODEL, ""), features


def _intersect(build: str, architecture: str, models: dict[_Model, list[str]]) -> pb.CpuBaseline:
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
