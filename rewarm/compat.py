"""The rules for matching a snapshot's runtime with a worker's, as the server applies them.

>>> from rewarm import compat
>>> old = compat.build("gvisor", "v2", {"architecture": "x86_64", "cpu_features": "avx"})
>>> new = compat.build("gvisor", "v2", {"architecture": "amd64", "cpu_features": "AVX avx2"})
>>> compat.matches(snapshot=old, worker=new)
True
>>> compat.mismatch(snapshot=new, worker=old).detail
'the worker lacks CPU features: avx2'
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from rewarm import v1 as pb
from rewarm._values.text import format_list, quote

# These names are public. The others are for Rewarm's own programs.
__all__ = [
    "ARCHITECTURE",
    "CPU_FEATURES",
    "Mismatch",
    "build",
    "matches",
    "matching_runtime",
    "mismatch",
    "normalise",
    "parse_features",
    "runtime_id",
]

ARCHITECTURE = "architecture"
CPU_FEATURES = "cpu_features"
MAX_RUNTIME_BYTES = 16 * 1024
# Under these schema versions CPU features match by the subset rule. Others compare them exactly.
_FEATURE_SUBSET_SCHEMAS = frozenset({"v2"})
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Runtime:
    """A normalised runtime without its name: immutable, hashable and quick to compare."""

    id: str
    sandbox_class: str = field(compare=False)
    schema_version: str = field(compare=False)
    attributes: tuple[tuple[str, str], ...] = field(compare=False)
    # `exact` must be equal on both sides. A worker may have more `cpu_features` than a snapshot.
    exact: tuple[tuple[str, str], ...] = field(compare=False, repr=False)
    cpu_features: frozenset[str] = field(compare=False, repr=False)

    @classmethod
    def from_proto(cls, runtime: pb.SandboxRuntime) -> "Runtime":
        version = runtime.compat_version.schema_version
        attributes = tuple(
            sorted(
                (entry.key, normalise_value(version, entry.key, entry.value))
                for entry in runtime.compat_version.attributes
            )
        )
        exact, features = attributes, frozenset[str]()
        if version in _FEATURE_SUBSET_SCHEMAS:
            exact = tuple(pair for pair in attributes if pair[0] != CPU_FEATURES)
            features = parse_features(dict(attributes).get(CPU_FEATURES, ""))
        # The digest is over JSON, since ids are stored and protobuf has no stable encoding.
        canonical = json.dumps([runtime.sandbox_class, version, attributes])
        digest = hashlib.sha256(canonical.encode()).hexdigest()[:20]
        return cls(digest, runtime.sandbox_class, version, attributes, exact, features)

    def to_proto(self, name: str = "") -> pb.SandboxRuntime:
        return build(self.sandbox_class, self.schema_version, self.attributes, name=name)

    def attribute(self, key: str) -> str:
        return dict(self.attributes).get(key, "")

    def restores(self, snapshot: "Runtime") -> bool:
        """Return whether a worker with this runtime can restore a snapshot with that one."""
        return (
            self.exact == snapshot.exact
            and self.sandbox_class == snapshot.sandbox_class
            and self.schema_version == snapshot.schema_version != ""
            and self.cpu_features >= snapshot.cpu_features
        )


@dataclass(frozen=True, slots=True)
class Mismatch:
    """The first reason why a worker's runtime does not match a snapshot's."""

    reason: pb.RejectionReason.ValueType
    detail: str
    attribute: str = ""
    # The number of attributes that differ, or of features that are missing.
    differences: int = 1

    @property
    def distance(self) -> tuple[int, int]:
        """A sort key that puts the closest first: features, attributes, schema, then class."""
        return -self.reason, self.differences


def matches(snapshot: pb.SandboxRuntime | Runtime, worker: pb.SandboxRuntime | Runtime) -> bool:
    """Return whether a worker with the runtime `worker` can restore the snapshot's runtime."""
    return _parse(worker).restores(_parse(snapshot))


def mismatch(
    snapshot: pb.SandboxRuntime | Runtime, worker: pb.SandboxRuntime | Runtime
) -> Mismatch | None:
    """Return why the runtimes do not match, or None if they do."""
    need, have = _parse(snapshot), _parse(worker)
    if have.restores(need):
        return None
    if need.sandbox_class != have.sandbox_class:
        detail = _describe_difference("sandbox_class", need.sandbox_class, have.sandbox_class)
        return Mismatch(pb.REJECTION_REASON_SANDBOX_CLASS, detail)
    if need.schema_version != have.schema_version or not need.schema_version:
        detail = _describe_difference("schema_version", need.schema_version, have.schema_version)
        return Mismatch(pb.REJECTION_REASON_SCHEMA_VERSION, detail)
    if need.exact != have.exact:
        # No key differs only if an entry is repeated, which the server rejects.
        keys = differing_keys(need.exact, have.exact) or [need.exact[0][0]]
        detail = _describe_difference(keys[0], need.attribute(keys[0]), have.attribute(keys[0]))
        if len(keys) > 1:
            detail += f"; also different: {format_list(keys[1:], 5)}"
        return Mismatch(pb.REJECTION_REASON_ATTRIBUTE, detail, keys[0], len(keys))
    missing = sorted(need.cpu_features - have.cpu_features)
    detail = f"the worker lacks CPU features: {format_list(missing, 40)}"
    return Mismatch(pb.REJECTION_REASON_CPU_FEATURES, detail, CPU_FEATURES, len(missing))


def matching_runtime(snapshot: pb.SandboxRuntime, worker: pb.Worker) -> pb.SandboxRuntime | None:
    """Return the worker's first runtime that matches the snapshot's, trying the default first."""
    offered = (worker.default_runtime, *worker.restorable_runtimes)
    return next((runtime for runtime in offered if matches(snapshot, runtime)), None)


def normalise(runtime: pb.SandboxRuntime) -> pb.SandboxRuntime:
    """Return the runtime in the form that the server stores."""
    return Runtime.from_proto(runtime).to_proto(runtime.name)


def normalise_value(schema_version: str, key: str, value: str) -> str:
    if key == ARCHITECTURE:
        folded = value.strip().lower()
        return _ARCHITECTURES.get(folded, folded)
    if key == CPU_FEATURES and schema_version in _FEATURE_SUBSET_SCHEMAS:
        return ",".join(sorted(parse_features(value)))
    return value


# A fleet has few kinds of CPU, and the cache lets their runtimes share one set.
@lru_cache(maxsize=1024)
def parse_features(text: str) -> frozenset[str]:
    """Parse CPU features, separated by commas or spaces, into a set of lower-case names."""
    return frozenset(text.lower().replace(",", " ").split())


def runtime_id(runtime: pb.SandboxRuntime) -> str:
    """Return a short digest of the normalised runtime. Its name does not count."""
    return Runtime.from_proto(runtime).id


def differing_keys(left: Iterable[tuple[str, str]], right: Iterable[tuple[str, str]]) -> list[str]:
    return sorted({key for key, _ in set(left) ^ set(right)})


def build(
    sandbox_class: str,
    schema_version: str,
    attributes: Mapping[str, str] | Iterable[tuple[str, str]],
    *,
    name: str = "",
) -> pb.SandboxRuntime:
    """Build a SandboxRuntime from plain values."""
    pairs = attributes.items() if isinstance(attributes, Mapping) else attributes
    entries = [pb.AttributeEntry(key=key, value=value) for key, value in pairs]
    compat = pb.VersionedSandboxCompat(schema_version=schema_version, attributes=entries)
    return pb.SandboxRuntime(sandbox_class=sandbox_class, name=name, compat_version=compat)


def violations(compat: pb.VersionedSandboxCompat) -> Iterator[tuple[str, str]]:
    """Yield (field, problem) for each broken rule that the proto's own rules cannot express."""
    seen, size = set(), 0
    for index, entry in enumerate(compat.attributes):
        if entry.key in seen:
            yield f"attributes[{index}].key", f"{quote(entry.key)} is repeated; keys must be unique"
        if entry.value and not normalise_value(compat.schema_version, entry.key, entry.value):
            yield f"attributes[{index}].value", f"{entry.key} must not be blank"
        seen.add(entry.key)
        size += len(entry.key.encode()) + len(entry.value.encode())
    if size > MAX_RUNTIME_BYTES:
        yield "attributes", f"keys and values add up to {size} bytes; at most {MAX_RUNTIME_BYTES}"
    if compat.schema_version in _FEATURE_SUBSET_SCHEMAS:
        for key in sorted({ARCHITECTURE, CPU_FEATURES} - seen):
            yield "attributes", f"schema {compat.schema_version} requires the key {key}"


def _parse(runtime: pb.SandboxRuntime | Runtime) -> Runtime:
    return runtime if isinstance(runtime, Runtime) else Runtime.from_proto(runtime)


def _describe_difference(what: str, need: str, have: str) -> str:
    needed, offered = (quote(value) if value else "none" for value in (need, have))
    return f"{what}: the snapshot has {needed}, the worker has {offered}"
