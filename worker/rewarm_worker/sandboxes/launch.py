"""From a request to a sandbox that runs. Each step is noted first, so a teardown can undo it."""

import asyncio
import contextlib
import shlex
from collections.abc import Iterator, Sequence
from functools import partial

from rewarm import compat
from rewarm import v1 as pb
from rewarm._host import v1 as calls
from rewarm._host.locations import Location
from rewarm._system.machine import boot_id
from rewarm._values.sandboxes import DEFAULT_MAX_PROCESSES
from rewarm._values.text import shorten
from rewarm.errors import FailedPrecondition, InvalidArgument
from rewarm_worker import network
from rewarm_worker.accounts import claims
from rewarm_worker.accounts.ledger import Intent
from rewarm_worker.drivers.base import DEFAULT_PATH, Bind, Plan, Root
from rewarm_worker.drivers.gvisor import checkpointer
from rewarm_worker.probe.runtimes import Offer
from rewarm_worker.sandboxes import waits
from rewarm_worker.sandboxes.folder import Folder
from rewarm_worker.sandboxes.works import Works
from rewarm_worker.v1 import Claim, Manifest, Recipe, WritableMount


class Launch:
    def __init__(
        self, works: Works, folder: Folder, request: calls.LaunchRequest, progress: pb.Progress
    ) -> None:
        self._works = works
        self._folder = folder
        self._request = request
        self._progress = progress
        self._sandbox = folder.record.sandbox
        self._is_warm = request.sandbox.start == pb.START_KIND_WARM
        self._location = Location.parse(request.location)
        self._manifest: Manifest | None = None
        self._env = dict(request.spec.env)
        self._binds: list[Bind] = []

    async def read_recipe(self) -> None:
        """Settle what is to run. It comes before admission, which must know the mounts."""
        record, offer, spec = self._folder.record, self._offer(), self._request.spec
        if self._location:
            self._manifest, self._env = await self._works.library.read(self._location)
            spec = self._manifest.recipe.spec
        record.recipe.CopyFrom(Recipe(spec=spec, runtime=offer.runtime, cpu_mask=offer.cpu_mask))
        record.recipe.spec.max_processes = spec.max_processes or DEFAULT_MAX_PROCESSES
        if self._manifest and self._is_warm:
            # The catalogue's stamp is anyone's word. The manifest's is the one that counts.
            if miss := compat.mismatch(self._manifest.recipe.runtime, offer.runtime):
                message = f"the manifest does not fit: {miss.detail}"
                raise FailedPrecondition("RESTORE_FAILED", message)
            record.recipe.CopyFrom(self._manifest.recipe)
        record.recipe.spec.ClearField("env")
        self._settle_network()
        record.recipe.spec.resources.CopyFrom(self._sandbox.resources)
        self._sandbox.runtime_id = compat.runtime_id(record.recipe.runtime)
        self._sandbox.source = spec.image or spec.rootfs
        self._binds = [
            Bind(self._works.paths.resolve("spec.mounts", each.source), each.target, each.read_only)
            for each in spec.mounts
        ]

    async def admit(self) -> Intent:
        """Claim its room, before any pull, which would otherwise be done for nothing."""
        works, sandbox = self._works, self._sandbox
        await works.disk.make_room()
        if why := works.disk.trouble:
            raise FailedPrecondition("DISK_FULL", why)
        if why := works.driver.unenforceable:
            if self._request.limits_required:
                raise FailedPrecondition("LIMIT_NOT_ENFORCEABLE", f"no limit would hold: {why}")
            sandbox.warnings.append(f"its default limits are counted, but not enforced: {why}")
        wanted = Claim(
            launch_id=sandbox.launch_id,
            sandbox_id=sandbox.sandbox_id,
            scope=f"{works.server}/{self._request.namespace}",
            owner=str(works.folder),
            resources=sandbox.resources,
            create_time=sandbox.create_time,
            boot_id=boot_id(),
            writable_mounts=self._writable_mounts(),
        )
        claims.check_size(works.room, wanted)
        decide = partial(claims.admit, works.room, works.max_sandboxes, wanted)
        return await asyncio.to_thread(works.ledger.admit, decide)

    async def run(self, intent: Intent) -> None:
        works, folder = self._works, self._folder
        manifest, location, binds = self._manifest, self._location, self._binds
        spec = folder.record.recipe.spec
        folder.save_env(self._env)
        root = await self._fetch_root()
        image = None
        if manifest and location and self._is_warm:
            image = await works.library.image(location, manifest, folder.launch_id, self._progress)
        env = {"PATH": DEFAULT_PATH, **root.env, **folder.env}
        self._progress.CopyFrom(pb.Progress(step="setting up"))
        gpus = await works.gpus(spec.resources).attach(folder, env)
        with contextlib.ExitStack() as ports:
            held, namespace = [intent.descriptor], None
            if folder.record.recipe.has_network:
                held += await self._connect(binds, ports)
                namespace = network.namespace_path(folder.launch_id)
            if spec.resources.gpu_virtualized and not (spec.network or spec.egress.allow):
                self._sandbox.warnings.append("it has no network, which virtual GPUs need")
            folder.save()
            plan = Plan(root, env | dict(gpus.env), [*binds, *gpus.binds], namespace)
            command = await works.driver.create(folder, plan)
            if image:
                command = checkpointer(works.driver).restore_command(folder, image)
            self._progress.step = "restoring" if image else "starting"
            await folder.process.start(command, held)
        await waits.started(works.driver, folder, is_restore=self._is_warm)

    def _settle_network(self) -> None:
        """Apply a restore's own egress. A warm sandbox cannot gain or lose its interface."""
        recipe = self._folder.record.recipe
        recipe.has_network |= network.is_wanted(recipe.spec)
        if self._request.HasField("egress"):
            if self._request.egress.allow and not recipe.has_network:
                fault = "cannot give a network to a snapshot that was taken without one"
                raise InvalidArgument.of([("spec.egress.allow", fault)])
            recipe.spec.egress.CopyFrom(self._request.egress)

    def _writable_mounts(self) -> Iterator[WritableMount]:
        for mount, bind in zip(self._folder.record.recipe.spec.mounts, self._binds, strict=True):
            if not mount.read_only:
                found = bind.source.stat()
                yield WritableMount(
                    path=str(bind.source),
                    file_id=f"{found.st_dev}:{found.st_ino}",
                    shared=mount.shared,
                    has_host_locks=self._works.driver.has_host_locks,
                )

    def _offer(self) -> Offer:
        for offer in self._works.offers:
            if compat.runtime_id(offer.runtime) == self._request.runtime_id:
                return offer
        raise FailedPrecondition("HOST_UNFIT", "the worker no longer has the runtime that matched")

    async def _fetch_root(self) -> Root:
        recipe = self._folder.record.recipe
        works, spec = self._works, recipe.spec
        if self._location and self._manifest and recipe.HasField("root"):
            download = partial(
                works.library.download_root, self._location, self._manifest, self._progress
            )
            root = await checkpointer(works.driver).fetch_saved(self._folder, download)
        else:
            rootfs = works.paths.resolve("spec.rootfs", spec.rootfs) if spec.rootfs else None
            if rootfs and not rootfs.is_dir():
                raise FailedPrecondition("PATH_NOT_FOUND", "spec.rootfs: is a file, not a folder")
            root = await works.driver.fetch(self._folder, rootfs, self._progress)
        if root.tree_digest:
            recipe.root.CopyFrom(root.to_record(root.tree_digest))
        if not (spec.command or root.command):
            raise InvalidArgument.of([("spec.command", "is required, since the image has none")])
        recipe.rootfs_digest, spec.image = root.digest, root.pinned_image or spec.image
        self._sandbox.command_line = shorten(shlex.join(spec.command or root.command), 256)
        return root

    async def _connect(self, binds: list[Bind], ports: contextlib.ExitStack) -> Sequence[int]:
        """Gives the descriptors that hold its published ports."""
        folder, record, net = self._folder, self._folder.record, self._works.network
        record.address = net.choose_address()
        held = net.bind_ports(record.sandbox, record.recipe.spec.ports, ports)
        folder.save()
        await net.attach(folder)
        if not any(bind.target == "/etc/resolv.conf" for bind in binds):
            binds.append(Bind(net.resolver_file(folder.path), "/etc/resolv.conf"))
        return held
