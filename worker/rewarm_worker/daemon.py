"""Wires the worker's parts together. This is the only module that names the drivers."""

import asyncio
import contextlib
import os
import resource
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from pathlib import Path

import structlog

from rewarm import AsyncClient, Registration
from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._system import files, locks, tasks
from rewarm._system.machine import host_id
from rewarm._values import labels, units
from rewarm._values.addresses import Address
from rewarm.errors import SetupError
from rewarm_worker import guest
from rewarm_worker.admission.claims import Capacity
from rewarm_worker.admission.ledger import Ledger
from rewarm_worker.api.handlers import HostService
from rewarm_worker.api.reporter import Reporter
from rewarm_worker.api.server import HostServer
from rewarm_worker.driver import Capabilities, Driver, Fingerprint
from rewarm_worker.drivers import foreign_vmm
from rewarm_worker.drivers.container.driver import ContainerDriver
from rewarm_worker.drivers.container.engine import EngineInventory
from rewarm_worker.drivers.gvisor.driver import GvisorDriver
from rewarm_worker.drivers.gvisor.inventory import RunscRoot
from rewarm_worker.drivers.qemu.driver import QemuDriver
from rewarm_worker.drivers.qemu.inventory import QemuInventory
from rewarm_worker.gpus import physical, thunder, thunder_files
from rewarm_worker.images.cache import ImageCache
from rewarm_worker.network import Network
from rewarm_worker.sandboxes import departures, gpu_connections
from rewarm_worker.sandboxes.allowed_paths import AllowedPaths
from rewarm_worker.sandboxes.context import WorkerContext
from rewarm_worker.sandboxes.manager import SandboxManager
from rewarm_worker.settings import Settings
from rewarm_worker.snapshots.gc import SnapshotGc
from rewarm_worker.snapshots.holders import HolderUpdater
from rewarm_worker.snapshots.manager import SnapshotManager
from rewarm_worker.snapshots.object_store import ObjectStore
from rewarm_worker.snapshots.uploads import UploadTracker
from rewarm_worker.system import pinned_flags, records
from rewarm_worker.system.disk import Disk
from rewarm_worker.system.host import Host, instance_id, probe_host

log = structlog.get_logger()

_ADOPTION = "adoption"

# Threads wait for locks and disks. With the default handful, slow launches would hold up others.
_THREADS = 256


async def serve(settings: Settings, stop: asyncio.Event) -> None:
    settings.check()
    host = probe_host()
    data_dir = files.make_data_dir(settings.data_dir or files.state_dir() / "worker")
    request = _base_request(settings, host, data_dir)
    async with AsyncClient(settings.server, **settings.options()) as client:
        if settings.sandbox_class == "microvm" and settings.vmm:
            request.default_runtime.CopyFrom(foreign_vmm.probe_runtime(settings, host))
            attributes = units.parse_pairs("--attribute", settings.attribute)
            _add_attributes(request.default_runtime, attributes)
            await tasks.run_until(stop, Registration(client, request).run())
            return
        guest.load_init_binary()
        _prepare_process()
        with _lock_worker_dir(data_dir, request.worker_id) as folder:
            store = ObjectStore(settings.snapshot_store) if settings.snapshot_store else None
            if store:
                store.identify(folder)
            async with store.opened() if store else contextlib.nullcontext():
                while not stop.is_set():
                    running = _run_worker(settings, folder, store, copy(request), client, stop)
                    evacuates = settings.on_terminate == "evacuate"
                    await (running if evacuates else tasks.run_until(stop, running))


def _base_request(settings: Settings, host: Host, data_dir: Path) -> pb.RegisterWorkerRequest:
    cpu, memory = settings.allocatable(host.cpu_millis, host.memory_bytes)
    return pb.RegisterWorkerRequest(
        worker_id=host_id() if settings.worker_id is None else settings.worker_id,
        machine_id=settings.machine_id or host_id(),
        instance_id=instance_id(data_dir),
        pool=settings.pool,
        sandbox_class=settings.sandbox_class,
        labels={labels.CPU_MODEL: host.cpu.name} | units.parse_pairs("--label", settings.label),
        capacity=pb.Capacity(
            cpu_millis=cpu, memory_bytes=memory, max_sandboxes=settings.max_sandboxes
        ),
    )


def open_ledger(host_dir: Path) -> Ledger:
    """Open the ledger with every driver's inventory, since workers of all classes share a host."""
    return Ledger(host_dir, [RunscRoot, EngineInventory, QemuInventory])


async def open_driver(
    settings: Settings, host: Host, folder: Path, host_dir: Path, disk: Disk, images: ImageCache
) -> Driver:
    if settings.sandbox_class == "gvisor":
        return GvisorDriver(settings, host, folder, host_dir, images)
    if settings.sandbox_class == "microvm":
        return await QemuDriver.open(settings, folder, host_dir, images)
    return await ContainerDriver.open(settings, host, folder, host_dir, disk)


async def _run_worker(
    settings: Settings,
    folder: Path,
    store: ObjectStore | None,
    request: pb.RegisterWorkerRequest,
    client: AsyncClient,
    stop: asyncio.Event,
) -> None:
    """Run sandboxes until cancelled, or until an evacuation has ended.

    Also return once a disk that was full at the self-test has space, so that the caller restarts.
    """
    default_host_dir = files.state_dir() / "host" if os.geteuid() else Path("/run/rewarm")
    ledger = open_ledger(settings.host_dir or default_host_dir)
    pinned_flags.pin(folder, "sandbox-class", settings.sandbox_class)
    pinned_flags.pin(folder, "host-dir", str(ledger.folder.resolve()))
    private = [folder, ledger.folder, *([store.folder] if store and store.folder else [])]
    allowed_paths = AllowedPaths(settings.allow_path, private)
    server = HostServer(Address.parse(settings.listen), folder, request.instance_id)
    request.address = str(settings.advertised(server.address))
    attributes = units.parse_pairs("--attribute", settings.attribute)
    network = Network(settings, server.address)
    holders = HolderUpdater(client, request.worker_id)
    disk = Disk(folder)
    snapshots = SnapshotManager(folder, store, settings.snapshot_cache_size, disk, holders)
    images = ImageCache(folder / "images", settings.image_cache_size, disk)
    # Until the running sandboxes are adopted, any cached image may be the root of one.
    images.hold_all(_ADOPTION)
    driver = await open_driver(settings, probe_host(), folder, ledger.folder, disk, images)
    fingerprint = await driver.fingerprint()
    for offer in fingerprint.all_offers:
        _add_attributes(offer.runtime, attributes)
    if fingerprint.why_cannot_restore:
        log.warning("taking cold starts only", reason=fingerprint.why_cannot_restore)
    # A self-test that failed on a full disk proves nothing, so it is repeated once there is space.
    disk_problem = disk.problem if fingerprint.why_cannot_restore else ""
    gpus = physical.find_devices(driver.capabilities)
    gpu_files = await thunder_files.prepare(settings, folder)
    why_no_mounts = "" if driver.capabilities.can_mount else "its sandboxes cannot mount a library"
    if gpu_files and (why := network.why_unavailable or why_no_mounts):
        log.error("offering no virtual GPUs", reason=why)
        gpu_files = None

    request.default_runtime.CopyFrom(fingerprint.offers[0].runtime)
    request.capacity.gpu_count, request.capacity.gpu_type = len(gpus.ids), gpus.model
    request.capacity.gpu_virtualized = bool(gpu_files)
    request.capabilities[:] = _list_capabilities(driver.capabilities, fingerprint)
    request.snapshot_formats[:] = range(1, records.FORMATS["Manifest"] + 1)
    request.host_access.CopyFrom(server.access())
    request.host_access.snapshot_store = snapshots.store_url
    request.host_access.snapshot_store_id = store.id if store else ""
    request.host_access.local_store_id = snapshots.local_store.id
    request.host_access.allowed_paths[:] = allowed_paths.names
    context = WorkerContext(
        worker_id=request.worker_id,
        settings=settings,
        client=client,
        registration=Registration(client, request),
        sandboxes_dir=files.make_data_dir(folder / "sandboxes"),
        capacity=Capacity(request.capacity.cpu_millis, request.capacity.memory_bytes, gpus.ids),
        ledger=ledger,
        disk=disk,
        driver=driver,
        fingerprint=fingerprint,
        images=images,
        allowed_paths=allowed_paths,
        network=network,
        snapshots=snapshots,
        uploads=UploadTracker(snapshots, client, request.worker_id),
        thunder=thunder.ThunderGpus(client, request.worker_id, gpu_files),
    )
    await _run_loops(context, server, disk_problem, stop)


async def _run_loops(
    context: WorkerContext, server: HostServer, disk_problem: str, stop: asyncio.Event
) -> None:
    """Adopt the existing sandboxes, and then serve calls and run the background loops."""
    manager = SandboxManager(context)
    context.disk.add_source(manager.evictable_logs)
    reporter = Reporter(context, manager, disk_problem or context.fingerprint.why_cannot_run)
    gc = SnapshotGc(context.uploads, context.client)
    evacuates = context.settings.on_terminate == "evacuate"
    try:
        # Adopt before the first registration, so that a busy worker never looks free.
        manager.adopt_all()
        await manager.standbys.clear()
        await reporter.poll_ledger()
        await context.images.release(_ADOPTION)
        await reporter.report_restorable()
        async with server.serving(HostService(context, manager, reporter, gc)):
            await tasks.race(
                context.registration.run(),
                context.snapshots.holders.run(),
                context.network.watch([sandbox.folder for sandbox in manager.admitted()]),
                reporter.watch_ledger(),
                reporter.watch_sandboxes(),
                reporter.watch_restorable(),
                context.disk.watch(),
                gc.run(context.registration),
                manager.standbys.run(),
                departures.watch_idleness(manager),
                gpu_connections.watch(manager),
                *([departures.evacuate_at(stop, context, manager)] if evacuates else []),
                *([context.disk.wait_for_space()] if disk_problem else []),
            )
    finally:
        await manager.detach()


def _list_capabilities(driver: Capabilities, fingerprint: Fingerprint) -> list[str]:
    depends = {
        protocol.CHECKPOINTS: fingerprint.takes_snapshots,
        protocol.STANDBYS: driver.can_freeze,
        protocol.REBOOTS: driver.can_reboot,
        protocol.MOUNTS: driver.can_mount,
        protocol.SHARED_MOUNTS: driver.can_mount,
        protocol.THUNDER_NODES: driver.can_mount,
    }
    return [name for name in protocol.CAPABILITIES if depends.get(name, True)]


def _add_attributes(runtime: pb.SandboxRuntime, attributes: dict[str, str]) -> None:
    """Add each --attribute. An operator may narrow what matches, but not override a probe."""
    probed = {entry.key for entry in runtime.compat_version.attributes}
    for key, value in attributes.items():
        if key in probed:
            raise SetupError(f"--attribute cannot set {key}, which the worker finds out itself")
        if not value:
            raise SetupError(f"--attribute {key} needs a value")
        runtime.compat_version.attributes.add(key=key, value=value)


def _prepare_process() -> None:
    # Nearly every file that the worker writes can hold a secret.
    os.umask(0o077)
    max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))


@contextlib.contextmanager
def _lock_worker_dir(data_dir: Path, worker_id: str) -> Iterator[Path]:
    """Lock the worker's folder: two processes with one id would adopt each other's sandboxes."""
    folder = files.make_data_dir(data_dir / "workers" / worker_id)
    with locks.acquire(folder / "worker.lock", f"another worker with this id is using {data_dir}"):
        records.ensure_layout(folder, records.WORKER_LAYOUT)
        yield folder
