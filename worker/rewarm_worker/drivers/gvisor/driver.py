"""Fingerprints runsc, and creates, recovers and destroys its sandboxes."""

import asyncio
import contextlib
import json
import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import structlog

from rewarm import v1 as pb
from rewarm._system import tasks
from rewarm.compat import Runtime, parse_features
from rewarm.errors import SetupError
from rewarm_worker import driver, guest
from rewarm_worker.admission import claims
from rewarm_worker.drivers import self_test
from rewarm_worker.drivers.gvisor import (
    hosts_file,
    legacy_exec,
    oci,
    overlay,
    runtimes,
    self_test_sandbox,
)
from rewarm_worker.drivers.gvisor.builds import BuildCopies, Runsc, list_nvidia_drivers, probe
from rewarm_worker.drivers.gvisor.checkpointer import GvisorCheckpointer
from rewarm_worker.drivers.gvisor.handle import SPEC_FILE, GvisorHandle
from rewarm_worker.drivers.gvisor.inventory import RunscRoot
from rewarm_worker.images.cache import ImageCache
from rewarm_worker.settings import Settings
from rewarm_worker.system import file_ops, original_id
from rewarm_worker.system.cgroup import Cgroup, why_unusable
from rewarm_worker.system.freezer import Freezer
from rewarm_worker.system.host import Host

log = structlog.get_logger()

_NVIDIA_HOOK = "nvidia-container-runtime-hook"
_CPU_MASK = "dev.gvisor.internal.cpufeatures"
_RUNSC_THREADS = 1024


class GvisorDriver:
    def __init__(
        self, settings: Settings, host: Host, worker_dir: Path, host_dir: Path, images: ImageCache
    ) -> None:
        self._settings = settings
        self._host = host
        self._images = images
        self._root = RunscRoot(host_dir)
        self._self_test_dir = worker_dir / "trial"
        self._copies = BuildCopies(worker_dir)
        paths = settings.runsc, *settings.restorable_runsc
        self._builds = [self._copies.keep(probe(path)) for path in paths]
        self._earlier_builds = self._copies.probe_others({build.digest for build in self._builds})
        has_gpus = self._builds[0].has_nvproxy and shutil.which(_NVIDIA_HOOK)
        why_no_limits = why_unusable()
        self.capabilities = driver.Capabilities(
            can_checkpoint=True,
            has_host_locks=False,
            why_no_limits=why_no_limits,
            why_no_gpus="" if has_gpus else f"they need runsc's nvproxy and {_NVIDIA_HOOK}",
            nvidia_drivers=list_nvidia_drivers(self._builds[0]) if has_gpus else (),
            # An older build has no standbys: the sandbox's id is in files mounted at its start.
            can_freeze=self._builds[0].keeps_running
            and not why_no_limits
            and Freezer.is_available(),
        )

    async def fingerprint(self) -> driver.Fingerprint:
        """List the runtimes of every build, and self-test each build."""
        settings, default = self._settings, self._builds[0]
        test = partial(self_test.run, self, self._self_test_dir, prepare=self_test_sandbox.prepare)
        mask = parse_features(settings.cpu_mask or "")
        offers = runtimes.list_offers(self._host, self._builds, settings.platform, mask)
        if not (default.keeps_running or settings.allow_lossy_checkpoints):
            reason = f"runsc {default.version} ends a sandbox even when its checkpoint fails"
            log.warning("taking no checkpoints; upgrade runsc", reason=reason)
        if (result := await test(offers[0])).why_cannot_restore:
            return result._replace(offers=offers)
        tested = {default.digest}
        for offer in offers:
            if (digest := runtimes.build_digest(offer.runtime)) not in tested:
                tested.add(digest)
                if why := (await test(offer)).why_cannot_restore:
                    raise SetupError(f"--restorable-runsc is of no use: {why}")
        earlier: list[driver.RuntimeOffer] = []
        for build in self._earlier_builds:
            candidates = runtimes.list_offers(self._host, [build], settings.platform, frozenset())
            if why := (await test(candidates[0])).why_cannot_restore:
                log.error("not offering an earlier runsc", reason=why)
            else:
                earlier += candidates
        limit = max(0, driver.MAX_RESTORABLE_RUNTIMES - len(offers[1:]))
        return driver.Fingerprint(
            offers,
            runtimes.EarlierBuilds(self._copies, earlier[:limit]),
            takes_snapshots=self._builds[0].keeps_running or settings.allow_lossy_checkpoints,
        )

    async def fetch_root(
        self, folder: Path, spec: pb.SandboxSpec, rootfs: Path | None, progress: pb.Progress
    ) -> driver.RootFs:
        if rootfs is None:
            return await self._images.fetch(spec.image, folder.name, progress)
        # Without root there are no snapshots, and a copy would lose its files' owners.
        if os.geteuid():
            return driver.RootFs(rootfs)
        return await self._images.copy(rootfs, folder.name, progress)

    async def create(self, config: driver.SandboxConfig, restore_from: Path | None) -> GvisorHandle:
        state = driver.RecoveryState(
            runtime=config.runtime,
            cpu_millis=config.spec.resources.cpu_millis,
            memory_bytes=config.spec.resources.memory_bytes,
            has_network=bool(config.network_namespace),
            has_gpus=bool(config.gpu_ids),
        )
        if config.init_command:
            binary = driver.BindMount(guest.install_init(config.folder), guest.INIT_PATH)
            config = replace(config, binds=(*config.binds, binary))
        handle = self._handle(config.folder, state)
        handle.probes_restore = not config.init_command
        handle.check_exact_build()
        spec = _prepare_spec(config, handle.build)
        if handle.uses_cgroups:
            # Use a thread: this waits for a kernel lock that each starting runsc takes many times.
            await tasks.run_to_end(asyncio.to_thread(_limit_resources, handle.cgroup, config))
            spec["linux"]["cgroupsPath"] = f"/{handle.cgroup.name}"
        file_ops.replace(config.folder / SPEC_FILE, json.dumps(spec).encode())
        command = handle.start_command(restore_from)
        await handle.start(command, config.held_descriptors, is_restore=bool(restore_from))
        return handle

    def recover(self, folder: Path, state: driver.RecoveryState) -> GvisorHandle:
        # The spec names the sandbox's cached tree even if the worker's record is lost.
        with contextlib.suppress(OSError, ValueError, KeyError):
            root = json.loads((folder / SPEC_FILE).read_bytes())["root"]["path"]
            self._images.hold_tree(overlay.find_tree(folder) or Path(root), folder.name)
        return self._handle(folder, state)

    async def destroy(self, folder: Path) -> None:
        self._root.remove_files(name := original_id.read(folder))
        if not self.capabilities.why_no_limits:
            await Cgroup(name).remove()
        await self._images.release(folder.name)

    def _handle(self, folder: Path, state: driver.RecoveryState) -> GvisorHandle:
        """Return a handle that uses the sandbox's own build of runsc.

        If the worker has lost that build, use the default one, which can usually signal and exec.
        """
        digest, builds = runtimes.build_digest(state.runtime), self._builds + self._earlier_builds
        build = next((build for build in builds if build.digest == digest), builds[0])
        handle = GvisorHandle(folder, state, build, self._root, not self.capabilities.why_no_limits)
        allow_lossy = self._settings.allow_lossy_checkpoints
        handle.checkpointer = GvisorCheckpointer(handle, allow_lossy=allow_lossy)
        if not guest.is_init_installed(folder):
            handle.legacy_exec = partial(legacy_exec.run, handle)
        return handle


def _prepare_spec(config: driver.SandboxConfig, build: Runsc) -> oci.Spec:
    """Prepare the overlay and pin the user's mounts, and return the OCI spec that uses them."""
    assert config.root.path
    root = replace(config.root, path=overlay.prepare(config.folder, config.root.path))
    user_targets = {mount.target for mount in config.spec.mounts}
    binds = list(config.binds)
    for index, bind in enumerate(binds):
        if bind.target in user_targets:
            binds[index] = bind._replace(source=overlay.pin(config.folder, bind.source))
    if config.init_command and not build.keeps_running:
        names = hosts_file.write(config.folder, config.root.path, config.sandbox_id)
        binds += [bind for bind in names if not guest.is_mounted(bind.target, config.spec)]
    build_spec = oci.SPEC_BUILDERS[Runtime.from_proto(config.runtime).attribute("spec_version")]
    spec = build_spec(replace(config, root=root, binds=binds), build.keeps_running)
    spec["annotations"] = {claims.LABEL: config.claim_label}
    if config.cpu_mask:
        spec["annotations"][_CPU_MASK] = config.cpu_mask
    if config.gpu_ids:
        hook = {"path": shutil.which(_NVIDIA_HOOK), "args": [_NVIDIA_HOOK, "prestart"]}
        spec["hooks"] = {"prestart": [hook]}
    return spec


def _limit_resources(cgroup: Cgroup, config: driver.SandboxConfig) -> None:
    cgroup.create(config.spec.resources)
    if max_processes := config.spec.max_processes:
        # gVisor counts processes for each user, so only this stops a root that switches users.
        is_ptrace = Runtime.from_proto(config.runtime).attribute("platform") == "ptrace"
        cgroup.limit_tasks(max_processes * (16 if is_ptrace else 4) + _RUNSC_THREADS)
