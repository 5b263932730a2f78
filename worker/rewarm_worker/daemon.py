"""The worker's parts, put together."""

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
from rewarm._host.protocol import DELETION_MARKERS, EGRESS, PROCESS_LIMITS, SHARED_MOUNTS
from rewarm._system import files, locks, tasks
from rewarm._system.machine import host_id
from rewarm._values import labels, units
from rewarm._values.addresses import Address
from rewarm_worker import stored
from rewarm_worker.accounts.claims import Room
from rewarm_worker.accounts.ledger import Ledger
from rewarm_worker.disk import Disk
from rewarm_worker.gpus.thunder import Thunder
from rewarm_worker.network import Network
from rewarm_worker.port import Port
from rewarm_worker.probe import equipment, host
from rewarm_worker.probe.builds import BuildCopies
from rewarm_worker.probe.host import Host
from rewarm_worker.reporter import Reporter
from rewarm_worker.restorable import RestorableRuntimes
from rewarm_worker.sandboxes.paths import AllowedPaths
from rewarm_worker.sandboxes.roster import Roster
from rewarm_worker.sandboxes.works import Works
from rewarm_worker.service import Service
from rewarm_worker.settings import Settings
from rewarm_worker.snapshots.gc import SnapshotGc
from rewarm_worker.snapshots.holders import Holders
from rewarm_worker.snapshots.library import Library
from rewarm_worker.snapshots.store import Store
from rewarm_worker.snapshots.uploads import Uploads

log = structlog.get_logger()

# Threads wait for locks and disks. With the default handful, slow launches would hold up others.
_THREADS = 256


async def serve(settings: Settings, stop: asyncio.Event) -> None:
    settings.check()
    machine = host.probe()
    data_dir = files.make_data_dir(settings.data_dir or files.state_dir() / "worker")
    request = _registration(settings, machine, data_dir)
    async with AsyncClient(settings.server, **settings.options()) as client:
        if settings.sandbox_class == "microvm":
            request.default_runtime.CopyFrom(equipment.microvm(settings, machine).runtime)
            await tasks.until_set(stop, Registration(client, request).run())
            return
        _prepare_process()
        with _own_folder(data_dir, request.worker_id) as folder:
            while not stop.is_set():
                await tasks.until_set(stop, _host(settings, machine, folder, copy(request), client))


def _registration(settings: Settings, machine: Host, data_dir: Path) -> pb.RegisterWorkerRequest:
    cpu_millis, memory_bytes = settings.allocatable(machine.cpu_millis, machine.memory_bytes)
    return pb.RegisterWorkerRequest(
        worker_id=host_id() if settings.worker_id is None else settings.worker_id,
        machine_id=settings.machine_id or host_id(),
        instance_id=host.instance_id(data_dir),
        pool=settings.pool,
        sandbox_class=settings.sandbox_class,
        labels={labels.CPU_MODEL: machine.cpu.name} | units.parse_pairs("--label", settings.label),
        capacity=pb.Capacity(
            cpu_millis=cpu_millis, memory_bytes=memory_bytes, max_sandboxes=settings.max_sandboxes
        ),
    )


async def _host(
    settings: Settings,
    machine: Host,
    folder: Path,
    request: pb.RegisterWorkerRequest,
    client: AsyncClient,
) -> None:
    """Run sandboxes, until cancelled. It returns only to be started anew."""
    default_host_dir = files.state_dir() / "host" if os.geteuid() else Path("/run/rewarm")
    ledger = Ledger(settings.host_dir or default_host_dir)
    store = Store(settings.snapshot_store) if settings.snapshot_store else None
    if store:
        store.identify(folder)
    private = [folder, ledger.folder, *([store.folder] if store and store.folder else [])]
    paths = AllowedPaths(settings.allow_path, private)
    port = Port(Address.parse(settings.listen), folder, request.instance_id)
    advertised = settings.advertised(port.address)
    network = Network(settings, port.address)
    holders = Holders(client, request.worker_id)
    disk = Disk(folder)
    library = Library(folder, store, settings.snapshot_cache_size, disk, holders.announce)
    found = await equipment.equip(settings, machine, ledger, folder, disk)
    # A trial that has failed on a full disk says nothing, so it is repeated once there is room.
    was_full = disk.trouble if found.verdict.cannot_restore else ""
    thunder_files = await equipment.thunder(settings, folder)

    request.MergeFrom(
        pb.RegisterWorkerRequest(
            default_runtime=found.offers[0].runtime,
            capacity=pb.Capacity(
                gpu_count=len(found.cards.ids),
                gpu_type=found.cards.model,
                gpu_virtualized=bool(thunder_files),
            ),
            address=str(advertised),
            host_access=port.access(),
            capabilities=[DELETION_MARKERS, EGRESS, PROCESS_LIMITS, SHARED_MOUNTS],
            snapshot_formats=range(1, stored.FORMATS["Manifest"] + 1),
        )
    )
    request.host_access.MergeFrom(
        pb.HostAccess(
            snapshot_store=library.store_url,
            snapshot_store_id=store.id if store else "",
            local_store_id=library.own_store.id,
            allowed_paths=paths.names,
        )
    )
    if found.verdict.cannot_restore:
        log.warning("taking cold starts only", reason=found.verdict.cannot_restore)
    registration, capacity = Registration(client, request), request.capacity
    works = Works(
        worker_id=request.worker_id,
        server=settings.server,
        client=client,
        folder=files.make_data_dir(folder / "sandboxes"),
        room=Room(capacity.cpu_millis, capacity.memory_bytes, found.cards.ids),
        max_sandboxes=settings.max_sandboxes,
        ledger=ledger,
        disk=disk,
        offers=[*found.offers, *found.earlier],
        driver=found.driver,
        cannot_restore=found.verdict.cannot_restore,
        paths=paths,
        network=network,
        library=library,
        uploads=Uploads(library, client, request.worker_id),
        thunder=Thunder(client, request.worker_id, thunder_files),
        changed=lambda: reporter.changed(),
        reported=lambda: reporter.reported(),
    )
    roster = Roster(works)
    disk.add_source(roster.evictable_logs)
    reporter: Reporter = Reporter(works, roster, registration, was_full or found.verdict.cannot_run)
    restorable = RestorableRuntimes(works, roster, registration, found, BuildCopies(folder))
    snapshot_gc = SnapshotGc(library, works.uploads, client)
    try:
        # Before the first registration, so that a busy worker never looks free.
        roster.adopt_all()
        await reporter.look()
        await restorable.report()
        async with port.serving(Service(works, roster, snapshot_gc)):
            await tasks.first_of(
                registration.run(),
                holders.run(),
                network.watch([each.folder for each in roster.living()]),
                reporter.watch_host(),
                reporter.watch_sandboxes(),
                restorable.run(),
                disk.watch(),
                snapshot_gc.run(registration.registered),
                *([_has_room(disk)] if was_full else []),
            )
    finally:
        await roster.let_go()


async def _has_room(disk: Disk) -> None:
    while disk.trouble:  # noqa: ASYNC110
        await asyncio.sleep(1)


def _prepare_process() -> None:
    # Nearly every file that it writes can hold a secret.
    os.umask(0o077)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))


@contextlib.contextmanager
def _own_folder(data_dir: Path, worker_id: str) -> Iterator[Path]:
    """Two processes under one id would each take the other's sandboxes for their own."""
    folder = files.make_data_dir(data_dir / "workers" / worker_id)
    with locks.held(folder / "worker.lock", f"another worker with this id is using {data_dir}"):
        stored.stamp(folder, stored.WORKER_LAYOUT)
        yield folder
