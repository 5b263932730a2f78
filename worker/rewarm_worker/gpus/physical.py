"""The host's own GPUs. Admission locks them, in the claim, and the driver passes them in."""

from collections.abc import Mapping
from typing import NamedTuple

import pynvml
import structlog

from rewarm_worker.gpus import GpuAttachment
from rewarm_worker.system.sandbox_dir import SandboxDir

log = structlog.get_logger()


class GpuDevices(NamedTuple):
    model: str = ""
    ids: tuple[str, ...] = ()


class PhysicalGpus:
    async def attach(self, folder: SandboxDir, env: Mapping[str, str]) -> GpuAttachment:
        """CUDA images ask for all GPUs, and NVIDIA's runtime would give them."""
        if own := folder.record.claim.gpu_ids:
            return GpuAttachment({"NVIDIA_VISIBLE_DEVICES": ",".join(own)})
        return GpuAttachment({"NVIDIA_VISIBLE_DEVICES": "void", "CUDA_VISIBLE_DEVICES": ""})

    async def release(self, folder: SandboxDir) -> None:
        """They are free once no claim names them."""


def find_devices() -> GpuDevices:
    """A worker has one gpu_type, so of several models it offers the commonest."""
    by_name: dict[str, list[str]] = {}
    try:
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            card = pynvml.nvmlDeviceGetHandleByIndex(index)
            ids = by_name.setdefault(pynvml.nvmlDeviceGetName(card), [])
            ids.append(pynvml.nvmlDeviceGetUUID(card))
        pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            log.warning("offering no GPUs, since NVML fails", error=str(error))
        return GpuDevices()
    name = max(by_name, key=lambda each: len(by_name[each]), default="")
    if len(by_name) > 1:
        log.warning("offering one model of GPU only", offered=name, found=sorted(by_name))
    return GpuDevices(model_name(name), tuple(by_name.get(name, ())))


def model_name(name: str) -> str:
    """For example, a100-sxm4-80gb for NVIDIA A100-SXM4-80GB."""
    return "-".join(word for word in name.lower().split() if word not in ("nvidia", "tesla"))
