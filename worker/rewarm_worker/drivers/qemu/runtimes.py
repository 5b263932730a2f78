"""The microVM runtimes that a host offers. docs/matching.md says why each attribute is there."""

import asyncio
import re
import socket
import subprocess
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from rewarm import compat
from rewarm._system import commands, microvms
from rewarm._values.text import format_list
from rewarm.errors import SetupError
from rewarm_worker.driver import MAX_RESTORABLE_RUNTIMES, RuntimeOffer
from rewarm_worker.drivers.qemu import machine, monitor
from rewarm_worker.settings import Settings

# Every supported QEMU has this type, so old and new ones can share a fleet.
DEFAULT_MACHINE_TYPE = "pc-q35-7.2"
# Under TCG, `max` changes with each release of QEMU, and is slow.
_DEFAULT_CPU_MODELS = {"kvm": "host", "tcg": "Haswell-v4"}
_IDENTITY = "vendor", "family", "model", "stepping", "model-id", "min-level", "min-xlevel"
# No guest gets nested virtualisation, power management, or what CPUs and QEMU have dropped.
_HIDDEN_FEATURES = re.compile(
    r"vmx.*|svm.*|npt|lbrv|nrip-save|tsc-scale|vmcb-clean|flushbyasid|decodeassists|pause-filter|"
    r"pfthreshold|avic|v-vmsave-vmload|vgif|vnmi|sgx.*|invtsc|monitor|mpx|pcommit"
)
_PROBE_SECONDS = 60


class Vmm(NamedTuple):
    """What one QEMU can give a guest on this host."""

    version: microvms.Version
    accelerator: microvms.Accelerator
    machine_types: list[str]
    """The type for cold starts, and then the earlier ones."""
    cpu_model: str
    cpu_identity: dict[str, str]
    cpu_features: frozenset[str]


async def probe(qemu: Path, settings: Settings) -> Vmm:
    version, accelerator = microvms.read_qemu_version(qemu), settings.accelerator
    model = (settings.cpu_model or "").strip() or _DEFAULT_CPU_MODELS[accelerator]
    machines, wanted, possible = await _ask(qemu, accelerator, model)
    features = (name for name, value in wanted.items() if value is possible.get(name) is True)
    return Vmm(
        version,
        accelerator,
        select_machine_types(machines, settings.machine_type or DEFAULT_MACHINE_TYPE),
        model,
        {name: str(wanted[name]).replace(",", "") for name in _IDENTITY},
        frozenset(name for name in features if not _HIDDEN_FEATURES.fullmatch(name)),
    )


def select_machine_types(machines: list[dict[str, Any]], wanted: str) -> list[str]:
    """Return the wanted type by its versioned name, and then the earlier ones, newest first."""
    versions = {
        each["name"]: (int(found[1]), int(found[2]))
        for each in machines
        if (found := re.fullmatch(r"pc-q35-(\d+)\.(\d+)", each["name"]))
    }
    newest_first = sorted(versions, key=versions.__getitem__, reverse=True)
    for each in machines:
        if wanted.strip() in (each["name"], each.get("alias")) and "q35-" in each["name"]:
            chosen = versions.get(each["name"], microvms.OLDEST_QEMU)
            earlier = (it for it in newest_first if microvms.OLDEST_QEMU <= versions[it] < chosen)
            return [each["name"], *earlier][: 1 + MAX_RESTORABLE_RUNTIMES]
    known = format_list(newest_first, 5)
    raise SetupError(f"--machine-type {wanted} is no q35 machine of this QEMU, which has {known}")


def list_offers(vmm: Vmm) -> list[RuntimeOffer]:
    attributes = {
        compat.ARCHITECTURE: "amd64",
        compat.CPU_FEATURES: ",".join(sorted(vmm.cpu_features)),
        "vmm": "qemu",
        machine.ACCELERATOR: vmm.accelerator,
        "spec_version": machine.SPEC_VERSION,
    }
    if vmm.accelerator == "kvm":
        attributes["cpu_vendor"] = vmm.cpu_identity["vendor"]
    name = "QEMU {}.{}, {}".format(*vmm.version, vmm.cpu_model)[:253]
    return [
        RuntimeOffer(
            compat.build("microvm", "v2", attributes | {machine.MACHINE_TYPE: it}, name=name)
        )
        for it in vmm.machine_types
    ]


async def _ask(qemu: Path, accelerator: str, model: str) -> tuple[Any, Any, Any]:
    """Return QEMU's machine types, the model's properties, and those of its richest CPU here."""
    ours, theirs = socket.socketpair()
    command = [str(qemu), "-nodefaults", "-no-user-config", "-display", "none", "-machine", "none"]
    command += ["-accel", accelerator, "-chardev", "socket,id=qmp,fd=0", "-mon", "qmp,mode=control"]
    with TemporaryFile() as errors:
        with theirs:
            process = subprocess.Popen(  # noqa: ASYNC220
                command, stdin=theirs.fileno(), stderr=errors, env=commands.child_env()
            )
        try:
            async with asyncio.timeout(_PROBE_SECONDS), monitor.attach(ours) as qmp:
                machines = await qmp.execute("query-machines")
                return machines, await _expand(qmp, model), await _expand(qmp, "max")
        except (monitor.MonitorError, TimeoutError) as error:
            errors.seek(0)
            problem = errors.read(500).decode(errors="replace").strip() or error
            remedy = "; to emulate the CPU, pass --accel tcg" if accelerator == "kvm" else ""
            raise SetupError(f"{qemu} does not start: {problem}{remedy}") from None
        finally:
            process.kill()
            await commands.wait_for_exit(process)


async def _expand(qmp: monitor.Monitor, model: str) -> Any:
    models = await qmp.execute("query-cpu-definitions")
    if model not in (each["name"] for each in models):
        raise SetupError(f"--cpu-model {model} is unknown to this QEMU; `-cpu help` lists its own")
    expanded = await qmp.execute("query-cpu-model-expansion", type="static", model={"name": model})
    return expanded["model"]["props"]
