"""Turns a request into a running sandbox. Each step is recorded first, so teardown can undo it."""

import asyncio
import contextlib
import shlex
import shutil
from collections.abc import Iterator
from copy import copy
from functools import partial
from pathlib import Path, PurePosixPath

from rewarm import compat
from rewarm import v1 as pb
from rewarm._host import v1 as calls
from rewarm._host.locations import Location
from rewarm._system.machine import boot_id
from rewarm._values.sandboxes import DEFAULT_MAX_PROCESSES, copy_settings
from rewarm._values.templates import ready_seconds
from rewarm._values.text import shorten
from rewarm._values.times import seconds
from rewarm.errors import FailedPrecondition, InvalidArgument
from rewarm_worker import guest, network
from rewarm_worker.admission import claims
from rewarm_worker.admission.ledger import Intent
from rewarm_worker.driver import DEFAULT_PATH, BindMount, RootFs, RuntimeOffer, SandboxConfig
from rewarm_worker.images.references import strip_version
from rewarm_worker.sandboxes import guest_calls, handover, readiness, reboot, rootfs
from rewarm_worker.sandboxes.sandbox import Sandbox
from rewarm_worker.snapshots.manager import LoadedSnapshot
from rewarm_worker.system import env_file, logs, records
from rewarm_worker.v1 import Claim, Recipe, Setup, WritableMount

_MAX_ENV_BYTES = 2**20


class Launch:
    """The steps of one launch, in order: `resolve_recipe`, `admit` and `start`."""

    def __init__(self, sandbox: Sandbox, request: calls.LaunchRequest) -> None:
        self._context = sandbox.context
        self._sandbox = sandbox
        self._folder = sandbox.folder
        self._status = sandbox.status
        self.request = request
        self._is_warm = request.sandbox.start == pb.START_KIND_WARM
        self._is_reboot = request.sandbox.start == pb.START_KIND_FILES
        self.snapshot: LoadedSnapshot | None = None
        self._binds: list[BindMount] = []
        self.env: dict[str, str] = {}
        self.mounted_files: list[tuple[int, int]] = []
        """The device and the inode of each mount's source."""

    @property
    def can_use_standby(self) -> bool:
        status = self._status
        is_plain = not (status.resumed_snapshot_id or status.resources.gpu_count)
        return self._is_warm and is_plain and bool(status.template_id)

    async def resolve_recipe(self, loaded: LoadedSnapshot | None = None) -> None:
        """Record the spec, runtime and mounts to run with. Admission needs the mounts.

        `loaded` is the request's snapshot, if a standby has already read and checked it.
        """
        recipe, offer, spec = self._folder.record.recipe, self._find_offer(), self.request.spec
        if location := Location.parse(self.request.location):
            if self._status.resumed_snapshot_id:
                await self._check_handover()
            self.snapshot = loaded or await self._context.snapshots.read(location)
            spec = self.snapshot.manifest.recipe.spec
        recipe.CopyFrom(Recipe(spec=spec, runtime=offer.runtime, cpu_mask=offer.cpu_mask))
        recipe.spec.max_processes = spec.max_processes or DEFAULT_MAX_PROCESSES
        if self.snapshot and self._is_warm:
            recipe.CopyFrom(self.snapshot.manifest.recipe)
            self._check_restore(recipe, offer)
            self._folder.record.base.CopyFrom(self.snapshot.next_base)
        elif self.snapshot and self._is_reboot:
            earlier = self.snapshot.manifest.recipe
            recipe.root.CopyFrom(earlier.root)
            recipe.rootfs_digest, recipe.has_network = earlier.rootfs_digest, earlier.has_network
        else:
            _check_mount_targets(spec)
        inherited = bool(self.snapshot and self.snapshot.manifest.recipe.limits_required)
        recipe.limits_required = self.request.limits_required or inherited
        self._resolve_setup()
        if self.request.on_restore:
            recipe.spec.on_restore[:] = self.request.on_restore
        self._resolve_env()
        recipe.spec.ClearField("env")
        recipe.spec.resources.CopyFrom(self._status.resources)
        self._resolve_network()
        self._status.runtime_id = compat.runtime_id(recipe.runtime)
        self._status.source = spec.image or spec.rootfs
        resolve = partial(self._context.allowed_paths.resolve, "spec.mounts")
        for mount in spec.mounts:
            self._binds.append(BindMount(resolve(mount.source), mount.target, mount.read_only))
            info = self._binds[-1].source.stat()
            self.mounted_files.append((info.st_dev, info.st_ino))

    async def admit(self) -> Intent:
        """Claim capacity on the host. This comes before any pull, which a refusal would waste."""
        decide = partial(
            claims.admit,
            self._context.capacity,
            self._context.settings.max_sandboxes,
            await self.prepare_claim(),
            source_launch_id=self.request.source_launch_id,
            replaces_source=self._is_reboot,
        )
        return await asyncio.to_thread(self._context.ledger.admit, decide)

    async def prepare_claim(self) -> Claim:
        """Return what the launch would claim. Raise if even an empty host could not take it."""
        context, status = self._context, self._status
        await context.disk.reclaim()
        if why := context.disk.problem:
            raise FailedPrecondition("DISK_FULL", why)
        if why := context.driver.capabilities.why_no_limits:
            if self._folder.record.recipe.limits_required:
                raise FailedPrecondition("LIMIT_NOT_ENFORCEABLE", f"no limit would hold: {why}")
            status.warnings.append(f"its default limits are counted, but not enforced: {why}")
        claim = Claim(
            launch_id=status.launch_id,
            sandbox_id=status.sandbox_id,
            scope=f"{context.settings.server}/{self.request.namespace}",
            owner=str(context.sandboxes_dir),
            resources=status.resources,
            create_time=status.create_time,
            boot_id=boot_id(),
            writable_mounts=self._writable_mounts(),
        )
        claims.check_size(context.capacity, claim)
        return claim

    async def start(self, intent: Intent) -> None:
        await self.create(intent)
        await readiness.wait_ready(self._sandbox)

    async def create(self, intent: Intent) -> None:
        """Fetch the files, attach GPUs and the network, and have the driver start the sandbox."""
        context, folder, snapshot = self._context, self._folder, self.snapshot
        recipe, spec = folder.record.recipe, folder.record.recipe.spec
        progress, files = self._sandbox.progress, None
        folder.save_env(self.env)
        root = await self._fetch_root()
        if snapshot and (self._is_warm or self._is_reboot):
            files = await context.snapshots.fetch_files(snapshot, folder.launch_id, progress)
        restore_from = files if self._is_warm else None
        env = {"PATH": DEFAULT_PATH, **root.env, **folder.env}
        progress.CopyFrom(pb.Progress(step="setting up"))
        gpu_provider = context.gpu_provider(spec.resources)
        gpus = await gpu_provider.attach(folder, restore_from)
        if not restore_from and self._find_offer().has_init:
            recipe.init_command[:] = guest.init_command(
                (),
                sandbox_id=self._status.sandbox_id,
                user=root.init_user,
                env=env,
                keep_hosts=guest.is_mounted(guest.HOSTS_PATH, spec),
                keep_hostname=guest.is_mounted(guest.HOSTNAME_PATH, spec),
                stop_signal=root.stop_signal,
                waits=self._is_reboot or bool(recipe.setup.lines),
                volumes=[path for path in root.volumes if not guest.is_mounted(path, spec)],
                fifos=[path for path in root.fifos if not guest.is_mounted(path, spec)],
                links=[link for link in gpus.links.items() if not guest.is_mounted(link[0], spec)],
            )
        with contextlib.ExitStack() as sockets:
            ports, namespace = [], None
            if recipe.has_network:
                ports = await self._attach_network(sockets)
                namespace = network.namespace_path(folder.launch_id)
            if snapshot and files and self._status.resumed_snapshot_id:
                await self._claim_snapshot(snapshot, files)
            folder.save()
            config = SandboxConfig(
                folder=folder.path,
                sandbox_id=self._status.sandbox_id,
                spec=copy(spec),
                root=root,
                env={**env, **gpu_provider.environment(folder, env)},
                init_command=tuple(recipe.init_command),
                binds=(*self._binds, *gpus.binds),
                network_namespace=namespace,
                runtime=copy(recipe.runtime),
                cpu_mask=recipe.cpu_mask,
                gpu_ids=tuple(intent.claim.gpu_ids),
                claim_label=records.dumps(intent.claim),
                held_descriptors=(intent.descriptor, *ports),
            )
            progress.step = "restoring" if restore_from else "starting"
            self._sandbox.handle = await context.driver.create(config, restore_from)

    def _check_restore(self, recipe: Recipe, offer: RuntimeOffer) -> None:
        # Any client can set the stamp in the catalogue, so check the manifest's own.
        if mismatch := compat.mismatch(recipe.runtime, offer.runtime):
            message = f"the manifest does not fit: {mismatch.detail}"
            raise FailedPrecondition("RESTORE_FAILED", message)
        if not self._context.driver.capabilities.can_checkpoint:
            raise FailedPrecondition("CLASS_TAKES_NO_SNAPSHOTS", "the class has no snapshots")
        if self.request.env and not recipe.init_command:
            raise guest_calls.no_init_error("spec.env in a restore")
        if self.request.on_restore and not recipe.init_command:
            raise guest_calls.no_init_error("spec.on_restore")

    async def _check_handover(self) -> None:
        """Refuse a claimed snapshot before its download, and take any later settings from it."""
        status, request = self._status, self.request
        snapshot = handover.open_snapshot(self._context, request.location)
        if not request.force:
            await snapshot.check_unclaimed(self._folder.launch_id)
        saved = await snapshot.load_suspension()
        # After a rollback, the control plane may lack an update, such as a stricter egress rule.
        if saved and seconds(saved.update_time) > seconds(status.update_time):
            copy_settings(saved, status)
            if saved.HasField("egress"):
                request.egress.CopyFrom(saved.egress)

    async def _claim_snapshot(self, snapshot: LoadedSnapshot, files: Path) -> None:
        """Claim the sandbox's snapshot, and inherit its log and any changed files.

        This is the last step before the start: if the host dies while it holds the claim, the
        sandbox waits until an admin resumes it with force.
        """
        context, folder = self._context, self._folder
        shutil.copyfile(files / logs.INHERITED, folder.path / logs.INHERITED)
        if self._is_reboot:
            (folder.path / reboot.CHANGES).hardlink_to(files / reboot.CHANGES)
        folder.record.claimed_location = self.request.location
        folder.save()
        taken_at = seconds(snapshot.manifest.create_time)
        await handover.open_snapshot(context, self.request.location).claim(
            folder.launch_id, context.worker_id, taken_at, force=self.request.force
        )

    def _find_offer(self) -> RuntimeOffer:
        for offer in self._context.fingerprint.all_offers:
            if compat.runtime_id(offer.runtime) == self.request.runtime_id:
                return offer
        raise FailedPrecondition("HOST_UNFIT", "the worker no longer has the runtime that matched")

    def _resolve_setup(self) -> None:
        record, request = self._folder.record, self.request
        template = request.template
        if request.HasField("template"):
            setup = Setup(lines=template.setup, ready_command=template.ready_command)
            setup.ready_seconds = ready_seconds(template)
            record.recipe.setup.CopyFrom(setup)
            record.is_trial = self._is_warm
        elif self.snapshot and self.snapshot.manifest.recipe.HasField("setup"):
            record.recipe.setup.CopyFrom(self.snapshot.manifest.recipe.setup)
        if template.image_digest and (image := request.spec.image):
            record.recipe.spec.image = f"{strip_version(image)}@{template.image_digest}"

    def _resolve_env(self) -> None:
        """Add a restore's own env to the snapshot's. The sum is limited, since it is inherited."""
        inherited = self.snapshot.env if self.snapshot else self.request.spec.env
        self.env = {**inherited, **self.request.env}
        if self.request.env and len(env_file.encode(self.env)) > _MAX_ENV_BYTES:
            raise InvalidArgument.of([("spec.env", "may total 1 MiB, with the snapshot's env")])

    def _resolve_network(self) -> None:
        """Apply a restore's own egress. A warm sandbox cannot gain or lose its interface."""
        recipe = self._folder.record.recipe
        recipe.has_network |= network.is_requested(recipe.spec)
        if self.request.HasField("egress"):
            if self.request.egress.allow and not recipe.has_network:
                rule = (
                    "cannot give a network to a snapshot that was taken without one; "
                    "its sandbox or template needs --network"
                )
                raise InvalidArgument.of([("spec.egress.allow", rule)])
            recipe.spec.egress.CopyFrom(self.request.egress)

    def _writable_mounts(self) -> Iterator[WritableMount]:
        mounts = self._folder.record.recipe.spec.mounts
        for mount, bind, (device, inode) in zip(
            mounts, self._binds, self.mounted_files, strict=True
        ):
            if not mount.read_only:
                yield WritableMount(
                    path=str(bind.source),
                    file_id=f"{device}:{inode}",
                    shared=mount.shared,
                    has_host_locks=self._context.driver.capabilities.has_host_locks,
                )

    async def _fetch_root(self) -> RootFs:
        recipe, spec = self._folder.record.recipe, self._folder.record.recipe.spec
        if self.snapshot and recipe.HasField("root"):
            root = await rootfs.fetch_from_snapshot(self._sandbox, self.snapshot)
        elif spec.rootfs and (digest := self.request.template.image_digest):
            root = await rootfs.fetch_pinned_folder(self._sandbox, digest)
        else:
            path = rootfs.find_folder(self._context, spec.rootfs) if spec.rootfs else None
            root = await rootfs.fetch_from_spec(self._sandbox, path)
        if not (spec.no_command or root.main_command(spec)):
            raise InvalidArgument.of([("spec.command", "is required, since the image has none")])
        recipe.rootfs_digest, spec.image = root.digest, root.pinned_image or spec.image
        if root.warning:
            self._status.warnings.append(root.warning)
            self._sandbox.log.warning(root.warning)
        self._status.command_line = shorten(shlex.join(root.main_command(spec)), 256)
        return root

    async def _attach_network(self, sockets: contextlib.ExitStack) -> list[int]:
        """Set up the sandbox's network, and return the descriptors that hold its ports."""
        folder, record, net = self._folder, self._folder.record, self._context.network
        record.address = net.choose_address()
        descriptors = net.bind_ports(record.sandbox, record.recipe.spec.ports, sockets)
        folder.save()
        await net.attach(folder)
        if not any(bind.target == "/etc/resolv.conf" for bind in self._binds):
            self._binds.append(BindMount(net.write_resolv_conf(folder.path), "/etc/resolv.conf"))
        return descriptors


def _check_mount_targets(spec: pb.SandboxSpec) -> None:
    if any(PurePosixPath(mount.target).is_relative_to(guest.RUN_PATH) for mount in spec.mounts):
        rule = f"cannot have a target in {guest.RUN_PATH}, which init uses"
        raise InvalidArgument.of([("spec.mounts", rule)])
