"""What a worker for microVMs finds out about its host, and the errors that it gives."""

import lzma
import shutil
from pathlib import Path

import pytest

from rewarm._system import microvms
from rewarm.cli.checks import host
from rewarm.errors import SetupError
from rewarm_worker.drivers.qemu import runtimes
from rewarm_worker.settings import Settings
from tests.conftest import require_program

MACHINES = [{"name": f"pc-q35-{version}"} for version in ("7.1", "9.2", "7.2", "4.0.1")]
MACHINES += [{"name": "pc-q35-10.0", "alias": "q35"}, {"name": "microvm"}]


@pytest.fixture
def kernel():
    return Path(require_program("vmlinuz"))


@pytest.mark.parametrize(
    ("wanted", "versions"),
    [("pc-q35-7.2", ["7.2"]), ("q35", ["10.0", "9.2", "7.2"]), (" pc-q35-7.1 ", ["7.1"])],
)
def test_a_worker_offers_its_machine_type_and_the_earlier_ones(wanted, versions):
    assert runtimes.select_machine_types(MACHINES, wanted) == [f"pc-q35-{it}" for it in versions]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"cpu_model": "Pentium9"}, "--cpu-model Pentium9 is unknown"),
        ({"cpu_model": "Haswell,+avx512f"}, "is unknown"),
        ({"machine_type": "microvm"}, "--machine-type microvm is no q35 machine"),
    ],
)
async def test_a_model_that_qemu_lacks_is_named(fields, cause):
    settings = Settings(sandbox_class="microvm", accel="tcg", **fields)
    with pytest.raises(SetupError, match=cause):
        await runtimes.probe(Path(require_program("qemu-system-x86_64")), settings)


async def test_a_runtime_has_only_the_features_that_the_accelerator_gives():
    settings = Settings(sandbox_class="microvm", accel="tcg", cpu_model="Skylake-Server")
    vmm = await runtimes.probe(Path(require_program("qemu-system-x86_64")), settings)
    assert "avx2" in vmm.cpu_features
    assert "avx512f" not in vmm.cpu_features


@pytest.mark.usefixtures("root")
def test_doctor_names_tcg_where_there_is_no_kvm(kernel, monkeypatch, tmp_path):
    monkeypatch.setattr(microvms, "_KVM", tmp_path / "kvm")
    findings = list(host.check_microvms(None, kernel, "kvm"))
    assert [finding.result for finding in findings] == ["failed", "ok", "ok"]
    assert "--accel tcg" in findings[0].remedy

    findings = list(host.check_microvms(Path("true"), Path(__file__), "tcg"))
    assert [finding.result for finding in findings] == ["ok", "failed", "failed"]


def test_modules_may_be_compressed_and_a_missing_one_is_named(kernel, tmp_path):
    stock = microvms.load_kernel(kernel)
    source = kernel.resolve().parents[1] / "lib/modules" / stock.release
    (modules := tmp_path / "lib/modules" / stock.release / "kernel").mkdir(parents=True)
    (tmp_path / "boot").mkdir()
    copy = Path(shutil.copy(kernel, tmp_path / "boot"))
    with pytest.raises(SetupError, match=r"modules\.builtin: No such file"):
        microvms.load_kernel(copy)

    shutil.copy(source / "modules.builtin", modules.parent)
    for path in source.rglob("*.ko"):
        if path.stat().st_size in map(len, stock.modules):
            (modules / f"{path.name}.xz").write_bytes(lzma.compress(path.read_bytes(), preset=0))
    assert microvms.load_kernel(copy) == stock

    (modules / "virtio_ring.ko.xz").unlink()
    with pytest.raises(SetupError, match="needs the module virtio_ring"):
        microvms.load_kernel(copy)
