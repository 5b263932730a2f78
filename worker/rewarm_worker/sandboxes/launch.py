"""From a request to a sandbox that runs. Each step is noted first, so a teardown can undo it."""

import asyncio
import contextlib
import shlex
from collections.abc import Sequence
from functools import partial

from rewarm import compat, tasks
from rewarm import v1 as pb
from rewarm.errors import FailedPrecondition, InvalidArgument
from rewarm.host import v1 as calls
from rewarm.host.locations import Location
from rewarm.machine import boot_id
from rewarm.text import shorten
from rewarm_worker import network
from rewarm_worker.accounts import claims
from rewarm_worker.accounts.ledger import Intent
from rewarm_worker.drivers.base import DEFAULT_PATH, Bind, Driver, Phase, Plan, Root
from rewarm_worker.drivers.gvisor import Gvisor
from rewarm_worker.probe.runtimes import Offer
from rewarm_worker.sandboxes import logs
from rewarm_worker.sandboxes.folder import Folder
from rewarm_worker.sandboxes.works import Works
from rewarm_worker.v1 import Claim, Manifest, Recipe

_START_SECONDS, _LOOK_INTERVAL = 600, 0.004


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

    async def admit(self) -> Intent:
        """First of all, so that a pull neither holds up others nor is done for nothing."""
        works, sandbox = self._works, self._sandbox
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
        )
        claims.check_size(works.room, wanted)
        decide = partial(claims.admit, works.room, works.max_sandboxes, wanted)
        return await asyncio.to_thread(works.ledger.admit, decide)

    async def run(self, intent: Intent) -> None:
        works, folder = self._works, self._folder
        manifest, location = await self._settle_recipe()
        spec = folder.record.recipe.spec
        binds = [
            Bind(works.paths.resolve("spec.mounts", each.source), each.target, each.read_only)
            for each in spec.mounts
        ]
        root = await self._fetch_root()
        image = None
        if manifest and location and self._is_warm:
            image = await works.library.image(location, manifest, folder.launch_id, self._progress)
        env = {"PATH": DEFAULT_PATH, **root.env, **folder.env}
        self._progress.CopyFrom(pb.Progress(step="setting up"))
        gpus = await works.gpus(spec.resources).attach(folder, env)
        with contextlib.ExitStack() as ports:
            held, namespace = [intent.descriptor], None
            if spec.network or spec.ports:
                held += await self._connect(binds, ports)
                namespace = network.namespace_path(folder.launch_id)
            elif spec.resources.gpu_virtualized:
                self._sandbox.warnings.append("it has no network, which virtual GPUs need")
            folder.save()
            plan = Plan(root, env | dict(gpus.env), [*binds, *gpus.binds], namespace)
            command = await works.driver.create(folder, plan)
            if image:
                command = checkpointer(works.driver).restore_command(folder, image)
            self._progress.step = "restoring" if image else "starting"
            await folder.process.start(command, held)
        await started(works.driver, folder, is_restore=self._is_warm)

    async def _settle_recipe(self) -> tuple[Manifest | None, Location | None]:
        request, record, offer = self._request, self._folder.record, self._offer()
        manifest, location = None, Location.parse(request.location)
        spec, env = request.spec, dict(request.spec.env)
        if location:
            manifest, env = await self._works.library.read(location)
            spec = manifest.recipe.spec
        record.recipe.CopyFrom(Recipe(spec=spec, runtime=offer.runtime, cpu_mask=offer.cpu_mask))
        if manifest and self._is_warm:
            # The catalogue's stamp is anyone's word. The manifest's is the one that counts.
            if miss := compat.mismatch(manifest.recipe.runtime, offer.runtime):
                raise FailedPrecondition(
                    "RESTORE_FAILED", f"the manifest does not fit: {miss.detail}"
                )
            record.recipe.CopyFrom(manifest.recipe)
        record.recipe.spec.ClearField("env")
        record.recipe.spec.resources.CopyFrom(self._sandbox.resources)
        self._sandbox.runtime_id = compat.runtime_id(record.recipe.runtime)
        self._sandbox.source = spec.image or spec.rootfs
        self._folder.save_env(env)
        return manifest, location

    def _offer(self) -> Offer:
        for offer in self._works.offers:
            if compat.runtime_id(offer.runtime) == self._request.runtime_id:
                return offer
        raise FailedPrecondition("HOST_UNFIT", "the worker no longer has the runtime that matched")

    async def _fetch_root(self) -> Root:
        recipe = self._folder.record.recipe
        spec, rootfs = recipe.spec, None
        if (
            spec.rootfs
            and not (rootfs := self._works.paths.resolve("spec.rootfs", spec.rootfs)).is_dir()
        ):
            raise FailedPrecondition("PATH_NOT_FOUND", "spec.rootfs: is a file, not a folder")
        root = await self._works.driver.fetch(self._folder, rootfs, self._progress)
        if recipe.rootfs_digest not in ("", root.digest):
            message = f"the files in {spec.rootfs} are not those that the snapshot was taken on"
            raise FailedPrecondition("ROOTFS_DIFFERS", message)
        if not (spec.command or root.command):
            raise InvalidArgument.of([("spec.command", "is required, since the image has none")])
        recipe.rootfs_digest, spec.image = root.digest, root.pinned_image or spec.image
        self._sandbox.command_line = shorten(shlex.join(spec.command or root.command), 256)
        return root

    async def _connect(self, binds: list[Bind], ports: contextlib.ExitStack) -> Sequence[int]:
        folder, record, hosts = self._folder, self._folder.record, self._works.network
        record.address = hosts.choose_address()
        held = hosts.bind_ports(record.sandbox, record.recipe.spec.ports, ports)
        folder.save()
        await hosts.attach(folder.launch_id, record.address, record.sandbox.endpoints)
        if not any(bind.target == "/etc/resolv.conf" for bind in binds):
            binds.append(Bind(hosts.resolver_file(folder.path), "/etc/resolv.conf"))
        return held


async def started(driver: Driver, folder: Folder, *, is_restore: bool) -> None:
    """Wait until the command runs, or has run. Raises if it never will."""

    async def running() -> None:
        while await driver.phase(folder) is not Phase.RUNNING:  # noqa: ASYNC110
            await asyncio.sleep(_LOOK_INTERVAL)

    reason = "RESTORE_FAILED" if is_restore else "START_FAILED"
    try:
        async with asyncio.timeout(_START_SECONDS):
            await tasks.first_of(running(), folder.process.ended())
            if folder.process.is_alive and (
                not is_restore or await checkpointer(driver).answers(folder)
            ):
                return
            await folder.process.ended()
    except TimeoutError:
        raise FailedPrecondition(reason, f"it did not start within {_START_SECONDS} s") from None
    ending, code = await driver.ending(folder), folder.process.exit_code
    if ending.out_of_memory and code != 0:
        raise FailedPrecondition(reason, "it ran out of memory as it started")
    if ending.start_error or code is None:
        raise FailedPrecondition(reason, ending.start_error or "its launch was killed")
    # A plain exit code is the command's own, and running it again would repeat what it has done.
    said = logs.complaint(folder.path)
    if is_restore and (code >= 128 or said.startswith(("panic:", "fatal error:"))):
        message = f"it died with {code} as soon as it was restored"
        raise FailedPrecondition(reason, f"{message}: {said}" if said else message)


def checkpointer(driver: Driver) -> Gvisor:
    if isinstance(driver, Gvisor):
        return driver
    raise FailedPrecondition("CLASS_TAKES_NO_SNAPSHOTS", "the class container takes no snapshots")
