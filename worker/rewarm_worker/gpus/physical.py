"""The host's own GPUs. Admission assigns them in the claim, and the driver passes them in."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import pynvml
import structlog

from rewarm_worker.driver import Capabilities
from rewarm_worker.gpus import GpuAttachment
from rewarm_worker.system.sandbox_dir import SandboxDir

log = structlog.get_logger()


class GpuDevices(NamedTuple):
    model: str = ""
    ids: tuple[str, ...] = ()


class PhysicalGpus:
    async def attach(self, folder: SandboxDir, restore_from: Path | None) -> GpuAttachment:
        return GpuAttachment((), {})

    def environment(self, folder: SandboxDir, env: Mapping[str, str]) -> dict[str, str]:
        """Expose only the claimed GPUs. CUDA images ask NVIDIA's runtime for all of them."""
        if gpu_ids := folder.record.claim.gpu_ids:
            return {"NVIDIA_VISIBLE_DEVICES": ",".join(gpu_ids)}
        return {"NVIDIA_VISIBLE_DEVICES": "void", "CUDA_VISIBLE_DEVICES": ""}

    async def release(self, folder: SandboxDir) -> None:
        """Do nothing: a GPU is free once no claim names it."""


def find_devices(capabilities: Capabilities) -> GpuDevices:
    """Find the usable GPUs of the host's most common model, since a worker has one gpu_type."""
    try:
        pynvml.nvmlInit()
        try:
            by_name = _list_cards()
            why_not = _why_unusable(capabilities) if by_name else ""
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            log.warning("offering no GPUs, since NVML fails", error=str(error))
        return GpuDevices()
    if why_not:
        log.warning("offering no GPUs", reason=why_not)
        return GpuDevices()
    name = max(by_name, key=lambda model: len(by_name[model]), default="")
    if len(by_name) > 1:
        log.warning("offering one model of GPU only", offered=name, found=sorted(by_name))
    return GpuDevices(model_name(name), tuple(by_name.get(name, ())))


def _list_cards() -> dict[str, list[str]]:
    """Return the UUIDs of each model. A card that is forbidden or broken is left out."""
    by_name: dict[str, list[str]] = {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            card = pynvml.nvmlDeviceGetHandleByIndex(index)
            name, uuid = pynvml.nvmlDeviceGetName(card), pynvml.nvmlDeviceGetUUID(card)
        except pynvml.NVMLError as error:
            log.warning(
                "not offering a GPU, since NVML fails for it", index=index, error=str(error)
            )
        else:
            by_name.setdefault(name, []).append(uuid)
    return by_name


def _why_unusable(capabilities: Capabilities) -> str:
    if capabilities.why_no_gpus or not capabilities.nvidia_drivers:
        return capabilities.why_no_gpus
    if (installed := pynvml.nvmlSystemGetDriverVersion()) in capabilities.nvidia_drivers:
        return ""
    return (
        f"the sandbox runtime does not support NVIDIA driver {installed}; install a version of it "
        f"that does, or one of these drivers: {', '.join(capabilities.nvidia_drivers)}"
    )


def model_name(name: str) -> str:
    """Normalize NVML's name: "NVIDIA A100-SXM4-80GB" becomes "a100-sxm4-80gb"."""
    return "-".join(word for word in name.lower().split() if word not in ("nvidia", "tesla"))
