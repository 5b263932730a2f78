"""Init under each real build of runsc."""

import asyncio
import json
import secrets
import shutil
import subprocess

import pytest

from rewarm import v1 as pb
from rewarm.errors import FailedPrecondition
from rewarm_worker.guest import BRIDGE_COMMAND, INIT_PATH, find_init_binary, init_command
from tests.conftest import require_program
from tests.support.sandboxes import OLD_RUNSC, unmount_null_netns
from tests.worker.guest.harness import ENV, ESCAPING_CHILDREN, SOURCES, Box, wait_until

CAPABILITIES = [
    f"CAP_{name}"
    for name in "CHOWN DAC_OVERRIDE FOWNER FSETID KILL SETGID SETPCAP SETUID SYS_ADMIN".split()  # noqa: SIM905
]


class Runsc:
    def __init__(self, build, folder, image):
        self.folder, self.containers = folder, []
        self.command = [build, f"--root={folder}/state", "--network=none", "--ignore-cgroups"]
        self.command += [] if build.endswith(OLD_RUNSC) else ["--overlay2=root:memory"]
        self.binary = shutil.copy(find_init_binary(), folder / "init")
        shutil.copytree(image, folder / "root", symlinks=True)
        spec = {
            "ociVersion": "1.0.2",
            "hostname": "sandbox",
            "root": {"path": "root"},
            "process": {
                "args": init_command(["sleep", "1000"], sandbox_id="first", user="", env=ENV),
                "env": [f"{name}={value}" for name, value in ENV.items()],
                "cwd": "/work",
                "user": {"uid": 0, "gid": 0},
                "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), CAPABILITIES),
                "noNewPrivileges": True,
            },
            "mounts": [
                {"destination": "/proc", "type": "proc", "source": "proc"},
                {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
                {"destination": "/tmp", "type": "tmpfs", "source": "tmpfs"},
                {"destination": "/run/rewarm", "type": "tmpfs", "source": "tmpfs"},
                {"destination": INIT_PATH, "type": "bind", "source": "init", "options": ["ro"]},
            ],
            "linux": {
                "namespaces": [{"type": kind} for kind in ("pid", "uts", "mount", "network")]
            },
        }
        (folder / "config.json").write_text(json.dumps(spec))

    def run(self, *words):
        with (self.folder / "log").open("ab") as log:
            command = [*self.command, *words]
            result = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        assert result.returncode == 0, (self.folder / "log").read_text()

    async def launch(self, *verb):
        # The older build needs ids that are unique on the host.
        name = self.name = secrets.token_hex(8)
        box = Box([*self.command, "exec", "--user=0:0", "--cwd=/", name, *BRIDGE_COMMAND])
        self.containers.append((name, box))
        self.run(*verb, "--detach", f"--bundle={self.folder}", name)
        await box.connect()
        return box


@pytest.fixture(scope="session")
def other_binary(tmp_path_factory):
    path = tmp_path_factory.mktemp("other") / "init"
    subprocess.run([require_program("cc"), "-static", "-o", path, *SOURCES], check=True)
    return path


@pytest.fixture
async def runtime(build, image, tmp_path):
    yield (runsc := Runsc(build, tmp_path, image))
    for name, box in runsc.containers:
        await box.disconnect()
        runsc.run("delete", "--force", name)
    unmount_null_netns(tmp_path / "state")


async def test_a_shell_on_a_terminal_survives_a_restore_with_another_init_file(
    runtime, other_binary, tmp_path
):
    box = await runtime.launch("run")
    shell = await box.start("exec sh", tty={})
    await box.type(shell, b"x=6; echo before-$x\n")
    offset = await box.expect(shell, b"before-6")
    await box.run("setsid sleep 900 &")
    await box.disconnect()
    (checkpoint := tmp_path / "checkpoint").mkdir()
    runtime.run("checkpoint", f"--image-path={checkpoint}", runtime.name)
    runtime.binary.unlink()
    shutil.copy(other_binary, runtime.binary)

    box = await runtime.launch("restore", f"--image-path={checkpoint}")
    await box.client.set_identity("second", {"CLONE": "2"})

    await box.type(shell, b"echo after-$((x * 7))\n")
    await box.expect(shell, b"after-42", offset)
    assert await box.count_sleepers() == 1
    assert await box.output("cat /run/rewarm/sandbox_id") == "second"
    assert await box.output("echo $CLONE $(hostname)") == "2 second"
    assert "second" in await box.output("cat /etc/hosts")


async def test_a_timeout_kills_every_descendant_of_another_user(runtime):
    box = await runtime.launch("run")
    script = ESCAPING_CHILDREN + "wait"
    running = asyncio.create_task(box.run(script, user="alice", timeout={"seconds": 3}))
    await box.wait_for_sleepers(3)
    assert (await running).timed_out
    assert await box.count_sleepers() == 0


async def test_only_root_can_start_a_bridge(runtime):
    box = await runtime.launch("run")
    result = await box.run([INIT_PATH, "bridge"], user="alice")
    assert b"cannot reach init: Permission denied" in result.stderr
    for path in ("/proc/1/fd/63", "/proc/1/mem"):
        assert b"Permission denied" in (await box.run(f"true <{path}", user="alice")).stderr
    assert (await box.run("hostname other")).exit_code != 0


async def test_a_terminal_resizes_and_interrupts(runtime, build):
    box = await runtime.launch("run")
    script = (
        "trap 'stty size' WINCH; trap 'echo got-int' INT; echo ready; while :; do sleep .1; done"
    )
    shell = await box.start(script, tty={})
    await box.expect(shell, b"ready")
    request = pb.ResizeProcessRequest(process_id=shell, tty={"rows": 50, "columns": 120})
    await box.client.resize_process(request)
    await box.expect(shell, b"50 120")
    if not build.endswith(OLD_RUNSC):  # Its terminals send no signals.
        await box.type(shell, b"\x03")
        await box.expect(shell, b"got-int")


async def test_files_and_input_make_the_round_trip(runtime):
    box = await runtime.launch("run")
    data = bytes(range(256)) * 8192
    file = await box.write("/tmp/a/b/c", data, mode=0o640, user="alice")
    assert (file.mode, file.uid) == (0o640, 1000)
    assert await box.read("/tmp/a/b/c") == data
    assert (await box.run(["cat"], stdin=data)).stdout == data
    assert await box.output("echo on-a-terminal", tty={}, user="alice") == "on-a-terminal"
    assert await box.names("/tmp/a") == ["b"]
    assert await box.remove("/tmp/a", recursive=True)


async def test_a_users_link_is_followed_only_where_the_user_could_go(runtime):
    box = await runtime.launch("run")
    await box.output("cd /tmp; ln -s mine good; ln -s /etc/new bad", user="alice")
    await box.write("/tmp/good", b"x")
    assert await box.read("/tmp/mine") == b"x"
    with pytest.raises(FailedPrecondition, match="permission denied"):
        await box.write("/tmp/bad", user="alice")


async def test_a_user_cannot_signal_roots_command_while_init_looks_for_descendants(runtime):
    box = await runtime.launch("run")
    script = "echo up; until kill -TERM 1 2>/dev/null; do :; done"
    sender = await box.start(script, user="alice")
    await box.expect(sender, b"up")
    request = pb.SignalProcessRequest(process_id=await box.start("true"), signal=9)

    async def has_signalled():
        await asyncio.gather(*(box.client.signal_process(request) for _ in range(5)))
        return (await box.processes())[sender].HasField("exit_code")

    await wait_until(has_signalled)
    assert "sleep 1000" in await box.output("ps -o args")


async def test_a_cancellation_finds_a_descendant_that_has_lowered_its_mark(runtime):
    box = await runtime.launch("run")
    await box.output("(ulimit -m 9999; exec setsid sleep 900) &")
    script = "(ulimit -m 9999; exec setsid sh -c 'setsid sleep 901 & wait') & wait"
    running = asyncio.create_task(box.run(script, user="alice"))
    await box.wait_for_sleepers(2)
    running.cancel()
    await box.wait_for_sleepers(1)
    assert "sleep 900" in await box.output("ps -o args")
