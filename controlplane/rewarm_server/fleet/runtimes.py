"""Runtimes, parsed once and shared: a fleet has many workers, and few distinct runtimes."""

from functools import lru_cache
from typing import NamedTuple
from weakref import WeakValueDictionary

from rewarm import compat
from rewarm import v1 as pb
from rewarm.compat import Runtime
from rewarm_server.v1 import records_pb2 as records

CACHED_RUNTIMES = 8192
_by_id: WeakValueDictionary[str, Runtime] = WeakValueDictionary()


@lru_cache(CACHED_RUNTIMES)
def decode(encoded: bytes) -> Runtime:
    runtime = Runtime.from_proto(pb.SandboxRuntime.FromString(encoded))
    return _by_id.setdefault(runtime.id, runtime)


@lru_cache(CACHED_RUNTIMES)
def encode(runtime: Runtime) -> bytes:
    return runtime.to_proto().SerializeToString()


@lru_cache(CACHED_RUNTIMES)
def build_of(runtime: Runtime) -> str:
    """Return what a retirement applies to. A snapshot and all that restore it have one build."""
    if digest := runtime.attribute("gvisor_asset_hash"):
        return digest
    family = compat.build(runtime.sandbox_class, runtime.schema_version, runtime.exact)
    return compat.runtime_id(family)


def parse(runtime: pb.SandboxRuntime) -> Runtime:
    return decode(runtime.SerializeToString())


class NamedRuntime(NamedTuple):
    runtime: Runtime
    name: str

    @classmethod
    def from_proto(cls, runtime: pb.SandboxRuntime) -> "NamedRuntime":
        return cls(parse(runtime), runtime.name)

    @classmethod
    def from_record(cls, record: records.NamedRuntime) -> "NamedRuntime":
        return _from_stored(record.body, record.name)

    def to_proto(self) -> pb.SandboxRuntime:
        runtime = pb.SandboxRuntime.FromString(encode(self.runtime))
        runtime.name = self.name
        return runtime

    def fill(self, record: records.NamedRuntime) -> None:
        record.name, record.body = self.name, encode(self.runtime)

    def to_record(self) -> records.NamedRuntime:
        self.fill(record := records.NamedRuntime())
        return record


@lru_cache(CACHED_RUNTIMES)
def _from_stored(body: bytes, name: str) -> NamedRuntime:
    return NamedRuntime(decode(body), name)
