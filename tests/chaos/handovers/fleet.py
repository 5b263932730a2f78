"""Three real workers and their bucket, and what their logs, disks and processes show."""

import asyncio
import contextlib
import os
from pathlib import Path
from types import SimpleNamespace

import obstore
from obstore.store import S3Store

from tests.chaos import deployments
from tests.chaos.real.fleet import find_kernels
from tests.support.s3 import KEYS, S3Proxy, S3Server
from tests.support.sandboxes import Worker

LEASE_FLAGS = "--lease-ttl", 8, "--purge-after", 8
# What a worker keeps of an ended launch, for a day.
_KEPT = {"record.json", "log", "earlier-log", "printed"}
# Markers are empty, and stay for a week.
_MARKERS = ".deleted", ".abandoned"


@contextlib.asynccontextmanager
async def running(folder, servers, rootfs, planted=()):
    """Start the bucket, its proxy and the workers. On exit, stop them and their sandboxes."""
    async with contextlib.AsyncExitStack() as stack:
        s3 = await asyncio.to_thread(stack.enter_context, S3Server(folder / "s3").running())
        proxy = await stack.enter_async_context(S3Proxy(s3.url))
        fleet = Fleet(folder, servers, rootfs, planted, s3, proxy)
        for worker in fleet.workers.values():
            stack.callback(lambda worker=worker: worker.popen and worker.stop())
        await deployments.start(stack, *fleet.workers.values())
        yield fleet


class Fleet:
    def __init__(self, folder, servers, rootfs, planted, s3, proxy):
        self.rootfs, self.proxy, self.workers = rootfs, proxy, {}
        self.flags = folder / "flags"
        """Every sandbox mounts this folder. A file with its id makes its restores fail."""
        self.flags.mkdir()
        self._offsets = {}
        self._bucket = S3Store(
            "snapshots",
            prefix="default",
            endpoint=s3.url,
            client_options={"allow_http": True},
            **{key.lower(): value for key, value in KEYS.items()},
        )
        all_replicas = SimpleNamespace(address=",".join(server.address for server in servers))
        flags = "--allow-path", rootfs, "--allow-path", self.flags
        # Under systrap, which spins after each system call, the counters would take half a core.
        flags += "--snapshot-store", "s3://snapshots", "--platform", "ptrace"
        for name in "abc":
            env = KEYS | {
                "AWS_ENDPOINT_URL": proxy.url,
                "PYTHONPATH": Path(__file__).with_name("patches"),
                "BREAKPOINTS": folder / name / "breakpoints",
                "PLANTED": ",".join(planted),
            }
            self.workers[name] = Worker(folder / name, all_replicas, name, *flags, env=env)

    def read_counts(self):
        """Return the sandbox, worker and counts of each launch that has counted since last time.

        A launch's output goes to a file through its shim, whether or not its worker is up.
        """
        found = {}
        for worker_id, launch in self._launches():
            with contextlib.suppress(FileNotFoundError):
                if lines := self._read_output(f"{launch.path}/log").decode().splitlines():
                    counts = [int(line.split()[1]) for line in lines]
                    found[launch.name] = lines[0].split()[0], worker_id, counts
        return found

    def kernels(self):
        """Return the ids of the launches that have a process, whether they run or are frozen."""
        folders = {worker.worker_dir / "sandboxes" for worker in self.workers.values()}
        return sorted(bundle.name for bundle in find_kernels(folders))

    async def files(self):
        """Return the id of the snapshot or launch that each file belongs to, or "" if shared."""
        found = {}
        for entry in await obstore.list(self._bucket).collect_async():
            if (top := entry["path"].partition("/")[0]) not in _MARKERS:
                is_shared = top.startswith(".")
                found[f"bucket/{entry['path'] if is_shared else top}"] = "" if is_shared else top
        for worker in self.workers.values():
            for copy in worker.worker_dir.glob("snapshot-cache/*"):
                location = f"{copy.name}/"
                with contextlib.suppress(OSError):
                    location = (copy / ".location").read_text()
                found[f"{worker.id}/snapshot-cache/{copy.name}"] = location.split("/")[-2]
        for worker_id, launch in self._launches():
            if extra := set(os.listdir(launch)) - _KEPT:  # noqa: PTH208
                found[f"{worker_id}/{launch.name}"] = launch.name
            if "checkpoint" in extra:
                found[f"{worker_id}/{launch.name}/checkpoint"] = "a finished checkpoint"
        return found

    def _launches(self):
        for worker in self.workers.values():
            with contextlib.suppress(FileNotFoundError):
                yield from ((worker.id, it) for it in os.scandir(worker.worker_dir / "sandboxes"))

    def _read_output(self, path):
        """Return a log's new stdout. Each frame has a stream, a 3-byte length, and the bytes."""
        offset, output = self._offsets.get(path, 0), b""
        if os.stat(path).st_size > offset:  # noqa: PTH116
            rest = Path(path).read_bytes()[offset:]
            while len(rest) >= (size := 4 + int.from_bytes(rest[1:4])):
                output += rest[4:size] if rest[0] == 1 else b""
                rest, offset = rest[size:], offset + size
        self._offsets[path] = offset
        return output
