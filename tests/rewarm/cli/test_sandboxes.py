"""The commands that work in a sandbox, against real workers, pipes and terminals."""

import contextlib
import os
import select
import signal
import subprocess
import termios
from functools import partial

import pytest

import rewarm
from scripts import release
from tests.conftest import require_program
from tests.support.processes import BIN, environment, eventually
from tests.support.sandboxes import NEW_RUNSC, Worker


@pytest.fixture
def settings(cluster):
    yield cluster.settings
    cluster.clear()


@pytest.fixture
def box(cluster, settings, rootfs):
    return rewarm.Sandbox.create(rootfs=rootfs, sandbox_id="box", client=cluster.client)


@pytest.fixture
def env(settings, tmp_path):
    return environment(tmp_path, **settings, PATH=f"{BIN}:{os.environ['PATH']}", TERM="xterm")


@pytest.fixture
def shell(env, tmp_path):
    def run(script, stdin=subprocess.DEVNULL):
        options = {"env": env, "cwd": tmp_path, "stdin": stdin, "text": True, "timeout": 90}
        return subprocess.check_output(["bash", "-c", script], stderr=subprocess.STDOUT, **options)

    return run


@pytest.fixture
def idle_pipe():
    reader, writer = os.pipe()
    yield reader
    os.close(reader)
    os.close(writer)


class Terminal:
    """The CLI on a pseudo-terminal, which is its controlling terminal."""

    def __init__(self, words, env, folder):
        self.keyboard, self.device = os.openpty()
        termios.tcsetwinsize(self.device, (31, 91))
        self.first_modes, self.screen = self.modes, b""
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.device)
        command = ["setsid", "--ctty", BIN / "rewarm", "sandbox", *words]
        self.popen = subprocess.Popen(command, env=env, cwd=folder, **streams)

    @property
    def modes(self):
        return termios.tcgetattr(self.device)

    def type(self, text):
        os.write(self.keyboard, text.encode())

    def expect(self, text):
        while text.encode() not in self.screen:
            assert select.select([self.keyboard], [], [], 30)[0], self.screen
            self.screen += os.read(self.keyboard, 4096)

    def close(self):
        self.popen.kill()
        self.popen.wait()
        os.close(self.keyboard)
        os.close(self.device)


@pytest.fixture
def on_terminal(env, tmp_path, box):
    with contextlib.ExitStack() as stack:
        yield lambda *words: stack.enter_context(contextlib.closing(Terminal(words, env, tmp_path)))


def test_exec_streams_piped_input_of_any_size(box, shell):
    assert shell("head -c 20000000 /dev/zero | rewarm sandbox exec box -- wc -c") == "20000000\n"
    assert shell("yes | rewarm sandbox exec box -- head -1") == "y\n"


def test_exec_does_not_wait_for_an_idle_pipe_or_read_a_closed_one(box, shell, idle_pipe):
    assert shell("rewarm sandbox exec box -- echo done", stdin=idle_pipe) == "done\n"
    assert shell("rewarm sandbox exec box -- wc -c <&-") == "0\n"


def test_no_stdin_leaves_the_input_to_the_script(box, shell):
    assert shell("echo mine | { rewarm sandbox exec -n box -- wc -c; cat; }") == "0\nmine\n"


@pytest.mark.parametrize("program", ["bash", "sh"])
def test_a_script_that_is_piped_to_a_shell_is_not_taken_for_input(program, box, shell, tmp_path):
    cat = "rewarm sandbox exec box -- cat"
    lines = (
        f'echo "[$({cat})]"',
        f"echo piped | {{ {cat}; :; }}",
        f"{{ {cat}; }} < file",
        "echo end",
    )
    (tmp_path / "file").write_text("redirected\n")
    # Some shells read ahead, so the script must be longer than their buffer.
    (tmp_path / "script").write_text("\n".join(lines) + "\n" * 20_000)
    assert shell(f"cat script | {program} -e") == "[]\npiped\nredirected\nend\n"


def test_exec_passes_on_its_options(box, shell):
    line = "A=secret rewarm sandbox exec box -e A -w /bin -u 12:34 -- sh -c 'echo $A $PWD; id'"
    assert shell(line) == "secret /bin\nuid=12 gid=34 groups=34\n"


def test_exec_exits_like_timeout_and_a_shell_and_ps_lists_it(box, cli):
    assert "--timeout" in cli("sandbox exec box --timeout 100ms -- sleep 999", status=124)
    assert "not found" in cli("sandbox exec box -- missing", status=127)
    box.start("sh", "-c", "sleep 999 # \x1b[2J")
    _, timed_out, started = cli("sandbox ps box").splitlines()
    assert "timed-out" in timed_out
    assert "running" in started


def test_a_terminal_gets_its_size_resizes_and_ctrl_c(on_terminal):
    script = "trap 'stty size' WINCH; trap 'exit 7' INT; stty size; read a; echo got-$a; "
    terminal = on_terminal(
        "exec", "-it", "box", "--", "sh", "-c", script + "while :; do sleep 0.1; done"
    )
    terminal.expect("31 91")
    terminal.type("key\r")
    terminal.expect("got-key")
    termios.tcsetwinsize(terminal.device, (40, 100))
    terminal.expect("40 100")
    terminal.type("\x03")
    assert terminal.popen.wait(30) == 7
    assert terminal.modes == terminal.first_modes


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGHUP", "stop"])
def test_the_terminal_is_restored_after_an_abrupt_end(ending, on_terminal, box):
    terminal = on_terminal("exec", "-it", "box", "--", "cat")
    eventually(lambda: terminal.modes != terminal.first_modes)
    if ending == "stop":
        box.stop(0)
    else:
        terminal.popen.send_signal(signal.Signals[ending])
    assert terminal.popen.wait(30) != 0
    assert terminal.modes == terminal.first_modes


def test_cp_shows_a_bar_on_a_terminal(on_terminal, tmp_path):
    (tmp_path / "file").write_bytes(bytes(3 * 2**20))
    terminal = on_terminal("cp", "file", "box:/")
    terminal.expect("3.0/3.0 MiB")
    assert terminal.popen.wait(30) == 0


def test_cp_places_a_copy_as_docker_does(box, cli, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/a:b").write_text("content")
    for line in ("src box:/new", "src box:/new", "./src/a:b box:/new/c", "box:/new/. ."):
        assert cli(f"sandbox cp {line}") == ""
    cli("sandbox cp box:/new/c src")
    found = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert found == {"a:b", "c", "src/a:b", "src/c"}


def test_cp_refuses_what_it_cannot_place(box, cli, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "link").symlink_to("folder")
    assert "exactly one" in cli("sandbox cp a b", status=2)
    assert "over the file" in cli("sandbox cp folder box:/bin/sh", status=1)
    assert "does not exist" in cli("sandbox cp box:/bin/sh missing/", status=1)
    assert "is a link to a folder" in cli("sandbox cp box:/bin/sh link", status=1)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "dangling").symlink_to("folder/new")
    for target in ("pipe", "dangling"):
        assert "must not be a link, a device" in cli("sandbox cp -L box:/bin/sh", target, status=1)
    assert "cannot copy" in cli("sandbox cp pipe box:/", status=1)
    cli("sandbox cp box:/missing .", status=4)
    assert list((tmp_path / "folder").iterdir()) == []
    cli("sandbox cp -L box:/bin/sh link/")
    assert (tmp_path / "folder/sh").read_bytes().startswith(b"\x7fELF")


def test_cp_names_a_local_path_that_it_cannot_read(box, cli, tmp_path):
    assert cli("sandbox cp nope box:/x", status=1) == 'rewarm: "nope": No such file or directory\n'
    (tmp_path / "loop").symlink_to("loop")
    assert cli("sandbox cp -L loop box:/x", status=1).endswith("levels of symbolic links\n")


def test_cp_lists_the_names_that_are_not_utf8_and_fails(box, cli, tmp_path):
    script = r"mkdir /o; cd /o; touch a z $(printf 'm\377'); mkfifo pipe"
    box.run("sh", "-c", script, check=True)
    pipe, name, summary = cli("sandbox cp box:/o o", status=1).splitlines()
    assert pipe.startswith('Skipped "/o/pipe"')
    assert name == 'Skipped "/o/m\ufffd": its name or link target is not UTF-8.'
    assert "lacks 1 path" in summary
    assert sorted(path.name for path in (tmp_path / "o").iterdir()) == ["a", "z"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_partial_download(number, box, start_cli, tmp_path):
    box.run("truncate", "-s", "2G", "/sparse", check=True)
    (folder := tmp_path / "out").mkdir()
    copy = start_cli("sandbox cp box:sparse out")
    copy.wait_until(lambda: any(path.stat().st_size for path in folder.iterdir()))
    status = copy.stop(number)
    assert list(folder.iterdir()) == []
    assert status == 128 + number


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("exec box", "give a command after --"),
        ("run a", "give either --image or --rootfs\n"),
        ("run --image a --memory 512K", "--memory: must be at least 16Mi\n"),
        ("restore a --cpu 1m", "--cpu: must be at least 0.01\n"),
        ("run --rootfs /a", "COMMAND: is required with --rootfs; put it after --"),
        ("run --image a --no-command -- ls", "COMMAND: cannot be given with --no-command"),
        ("run --image a --gpu-type a", "--gpus: is required with --gpu-type or --virtual-gpus"),
        ("run --image a --gpus 1 --virtual-gpus", "--gpu-type: is required with --virtual-gpus"),
        ("run --image a --mount /a:/proc", "--mount target: is taken"),
        ("list --metadata a!=b", '--metadata "a!": the key must be'),
        ("get a!", "SANDBOX_ID: must be"),
    ],
)
def test_a_refusal_speaks_of_the_flags(line, message, cli):
    assert cli(f"sandbox {line}", status=2).startswith(f"rewarm: {message}")


def test_run_makes_up_an_id_only_if_none_comes_before_the_command(cli, rootfs):
    made_up = cli(f"sandbox run --json --rootfs {rootfs} -- echo -- a")["sandbox"]
    assert made_up["sandbox_id"].startswith("sandbox-")
    assert made_up["command_line"] == "echo -- a"
    named = cli(f"sandbox run --json --rootfs {rootfs} echo -- echo a")["sandbox"]
    assert (named["sandbox_id"], named["command_line"]) == ("echo", "echo a")


def test_a_restore_takes_env_metadata_and_a_hook_and_keeps_earlier_logs(cli, cluster, rootfs):
    cli(f"sandbox run box --rootfs {rootfs} -- sh -c", "echo first; sleep 999")
    box = rewarm.Sandbox.from_id("box", client=cluster.client)
    next(box.logs(follow=True))
    cli("sandbox checkpoint box saved --label team=a")
    cli("sandbox restore saved box -e A=1 --metadata user=ada --on-restore", "echo $A > /hook")
    assert cli("sandbox exec box -- cat /hook") == "1\n"
    assert cli("sandbox logs box --previous") == "first\n"
    assert "box" in cli("sandbox list --metadata user=ada").split()
    assert cli("sandbox list --json --metadata user=bob") == {"sandboxes": []}
    assert "saved" in cli("snapshot list --label team=a").split()
    assert cli("snapshot list --json --label team=b") == {"snapshots": []}


def test_a_watch_shows_only_sandboxes_with_the_metadata(box, start_cli, cluster, rootfs):
    watch = start_cli("sandbox list --watch --metadata user=ada")
    watch.wait_for_log("No sandboxes")
    options = {"sandbox_id": "mine", "metadata": {"user": "ada"}, "client": cluster.client}
    with rewarm.Sandbox.create(rootfs=rootfs, **options):
        watch.wait_for_log("mine")
    watch.wait_for_log("removed")
    assert "box" not in watch.log.split()


def test_exec_in_a_sandbox_of_the_last_release_drops_no_input(
    cluster, cli, shell, idle_pipe, start_process, rootfs, tmp_path
):
    source = release.source()
    env = cluster.settings | {"PYTHONPATH": f"{source}:{source}/worker"}
    flags = "--runsc", require_program(NEW_RUNSC), "--allow-path", rootfs, "--pool", "old"
    worker = start_process(Worker(tmp_path / "old", cluster.server, "old", *flags, env=env))
    worker.wait_for_log('"registered"')
    cli(f"sandbox run box --worker old --rootfs {rootfs} -- sleep 999")
    assert shell("rewarm sandbox exec box -- wc -c", stdin=idle_pipe) == "0\n"
    assert "takes no input" in cli("sandbox exec box -- cat", stdin=b"input", status=1)
    assert "needs init" in cli("sandbox exec box -u 1 -- true", status=1)
    cli("sandbox stop box --grace-period 0s")


def test_a_suspended_sandbox_is_shown_and_counted_until_an_exec_resumes_it(cli, box):
    assert cli("sandbox suspend box").splitlines()[0] == "Sandbox box: suspended."
    updated = cli("sandbox update box --timeout 1h --on-timeout suspend")
    assert updated == "Updated box. It suspends 1h after a resume.\n"
    assert cli("sandbox list").splitlines()[1].split()[:3] == ["box", "suspended", "-"]
    assert "it was suspended on request" in cli("sandbox get box")
    assert "0 on workers, 1 suspended" in cli("status")
    assert cli("sandbox exec box -- echo awake") == "awake\n"
    assert "suspends at 2" in cli("sandbox list")


def test_attach_follows_a_sandbox_through_a_suspend_and_a_move(cli, start_cli, cluster, rootfs):
    script = "echo start; until [ -e /tmp/go ]; do sleep 0.1; done; echo end; exit 4"
    words = ["sandbox", "run", "job", "--rootfs", rootfs, "--worker", "w1", "--attach", "--"]
    attached = start_cli(" ".join(map(str, words)), "sh", "-c", script)
    attached.wait_for_log("start\n")
    assert cli("sandbox move job").splitlines()[0] == "Sandbox job: running on w2."
    cli("sandbox suspend job")
    assert cli("sandbox resume job --json")["sandbox"]["state"] == "SANDBOX_STATE_RUNNING"
    cluster.client.make_directory(sandbox_id="job", path="/tmp/go")
    assert attached.popen.wait(60) == 4
    assert attached.log.endswith("start\nend\n")


def test_a_waiting_evacuation_exits_once_the_stuck_sandbox_has_moved(
    cli, start_cli, box, cluster, request
):
    source, client = box.status().worker_id, cluster.client
    (target,) = {"w1", "w2"} - {source}
    for worker_id in (source, target):
        request.addfinalizer(partial(client.resume_worker, worker_id=worker_id))
    plan = cli(f"plan --remove-worker {source}", status=3)
    assert ["box", source, "WARM", target, "-"] in [line.split() for line in plan.splitlines()]
    assert f"Evacuate first, with `rewarm worker drain {source} --evacuate`" in plan

    client.drain_worker(worker_id=target)
    waiting = start_cli(f"worker drain {source} --evacuate --wait")
    waiting.wait_for_log("box is stuck")
    client.resume_worker(worker_id=target)

    assert waiting.popen.wait(60) == 0
    assert "1 of 1 sandbox done, 0 stuck" in waiting.log
    assert box.status().worker_id == target


def test_a_refused_lifecycle_names_its_flag(cli, box):
    assert "--timeout: is required with" in cli("sandbox update box --on-timeout suspend", status=2)
    assert "--idle-timeout: " in cli("sandbox update box --idle-timeout 10ms", status=2)
