"""From settings and the host to what the worker offers. It never claims what the host lacks."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import structlog

from rewarm._values import units
from rewarm.compat import parse_features
from rewarm.errors import SetupError
from rewarm_worker.accounts.inventory import Engine
from rewarm_worker.accounts.ledger import Ledger
from rewarm_worker.disk import Disk
from rewarm_worker.drivers import cgroup, gvisor
from rewarm_worker.drivers.base import Bind, Driver
from rewarm_worker.drivers.container import Container
from rewarm_worker.drivers.engine_images import EngineImages
from rewarm_worker.drivers.gvisor import Gvisor
from rewarm_worker.drivers.images import Images
from rewarm_worker.gpus import physical, thunder_files
from rewarm_worker.gpus.physical import Cards
from rewarm_worker.probe import host, runsc, runtimes, trial
from rewarm_worker.probe.builds import BuildCopies
from rewarm_worker.probe.host import Host
from rewarm_worker.probe.runtimes import Offer
from rewarm_worker.settings import Settings

log = structlog.get_logger()


@dataclass(frozen=True)
class Equipment:
    offers: Sequence[Offer]
    """The default, then the restorable ones."""
    driver: Driver
    cards: Cards
    verdict: trial.Verdict
    earlier: Sequence[Offer] = ()
    """Those of builds that no flag names any more. They are offered while something needs them."""


async def equip(
    settings: Settings, machine: Host, ledger: Ledger, folder: Path, disk: Disk
) -> Equipment:
    if settings.sandbox_class == "gvisor":
        return await _gvisor(settings, machine, ledger, folder, disk)
    names = [settings.engine] if settings.engine else ["podman", "docker"]
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        raise SetupError(f"the class container needs {' or '.join(names)} on PATH")
    engine = Engine(Path(path).absolute(), ledger.folder)
    driver = await Container.open(engine, EngineImages(engine.path, folder / "engine-images", disk))
    ledger.add_engine(engine)
    offers = _with_attributes(settings, [runtimes.container(machine, engine.path.name)])
    return Equipment(offers, driver, physical.find_cards(), trial.Verdict())


def microvm(settings: Settings, machine: Host) -> Offer:
    parts = {"vmm": settings.vmm, "kernel": settings.kernel, "rootfs": settings.rootfs}
    given = {part: path for part, path in parts.items() if path}
    if missing := [f"--{part}" for part in parts if part not in given]:
        raise SetupError(f"the class microvm needs {', '.join(missing)}")
    digests = {part: host.file_digest(path, f"the {part}") for part, path in given.items()}
    return _with_attributes(settings, [runtimes.microvm(machine, given["vmm"].name, digests)])[0]


async def thunder(settings: Settings, folder: Path) -> list[Bind]:
    """The files for virtual GPUs, or none. A worker without them is still good for the rest."""
    try:
        if settings.thunder_library:
            digest = settings.thunder_library_sha256 or ""
            library = await thunder_files.library(settings.thunder_library, digest, folder)
        elif settings.thunder_installer:
            library = await thunder_files.library_from_installer(settings.thunder_installer, folder)
        else:
            return []
        return [
            Bind(library, thunder_files.LIBRARY),
            *thunder_files.nvidia_files(settings.nvidia_root),
        ]
    except SetupError as error:
        log.error("offering no virtual GPUs", reason=str(error))
        return []


async def _gvisor(
    settings: Settings, machine: Host, ledger: Ledger, folder: Path, disk: Disk
) -> Equipment:
    copies = BuildCopies(folder)
    builds = [
        copies.keep(runsc.probe(path)) for path in (settings.runsc, *settings.restorable_runsc)
    ]
    earlier_builds = copies.others({build.digest for build in builds})
    mask = parse_features(settings.cpu_mask or "")
    offers = _with_attributes(settings, runtimes.gvisor(machine, builds, settings.platform, mask))
    images = Images(folder / "images", settings.image_cache_size, disk)
    driver = Gvisor(
        [*builds, *earlier_builds],
        ledger.runsc,
        images,
        await cgroup.why_unusable(),
        allow_lossy_checkpoints=settings.allow_lossy_checkpoints,
    )
    if not (builds[0].keeps_running or settings.allow_lossy_checkpoints):
        reason = f"runsc {builds[0].version} ends a sandbox even when its checkpoint fails"
        log.warning("taking no checkpoints; upgrade runsc", reason=reason)
    verdict = await trial.attempt(driver, offers[0], folder / "trial")
    earlier: list[Offer] = []
    if not verdict.cannot_restore:
        await _try_other_builds(driver, offers, folder / "trial")
        for build in earlier_builds:
            own = runtimes.gvisor(machine, [build], settings.platform, frozenset())
            if why := (await trial.attempt(driver, own[0], folder / "trial")).cannot_restore:
                log.error("not offering an earlier runsc", reason=why)
            else:
                earlier += _with_attributes(settings, own)
    cards = physical.find_cards()
    if cards.ids and not (builds[0].has_nvproxy and shutil.which(gvisor.NVIDIA_HOOK)):
        log.warning(
            "offering no GPUs", reason=f"they need runsc's nvproxy and {gvisor.NVIDIA_HOOK}"
        )
        cards = Cards()
    return Equipment(offers, driver, cards, verdict, earlier)


async def _try_other_builds(driver: Gvisor, offers: Sequence[Offer], place: Path) -> None:
    tried = {offers[0].build}
    for offer in offers:
        if offer.build not in tried:
            tried.add(offer.build)
            if why := (await trial.attempt(driver, offer, place)).cannot_restore:
                raise SetupError(f"--restorable-runsc is of no use: {why}")


def _with_attributes(settings: Settings, offers: list[Offer]) -> list[Offer]:
    own = units.parse_pairs("--attribute", settings.attribute)
    for offer in offers:
        runtimes.add_attributes(offer.runtime, own)
    return offers
