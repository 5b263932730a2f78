"""Programs that use E2B's SDK. test_e2b.py runs each in that SDK's venv, pointed at loopback."""

import asyncio
import os
import sys

assert os.environ["E2B_API_URL"] == os.environ["E2B_SANDBOX_URL"]
assert os.environ["E2B_API_URL"].startswith("http://127.0.0.1:")

import e2b  # noqa: E402
from e2b import AsyncSandbox, Sandbox  # noqa: E402


def failure_of(function, *args, **options):
    try:
        function(*args, **options)
    except e2b.SandboxException as error:
        return error
    raise AssertionError(f"{function.__name__} succeeded")


def commands():
    with Sandbox.create(envs={"A": "a"}) as box:
        ran = box.commands.run("echo $A $B $(whoami) $PWD; echo warning >&2", envs={"B": "b"})
        assert (ran.stdout, ran.stderr) == ("a b user /home/user\n", "warning\n")
        assert failure_of(box.commands.run, "exit 3", user="root").exit_code == 3
        # This is more than init keeps, and it is written before the gateway has attached.
        assert len(box.commands.run("head -c 5000000 /dev/zero").stdout) == 5_000_000

        cat = box.commands.run("cat", background=True, stdin=True)
        assert [(each.pid, each.args[-1]) for each in box.commands.list()] == [(cat.pid, "cat")]
        cat.send_stdin("before ")
        Sandbox.delete_snapshot(box.create_snapshot().snapshot_id)
        cat.send_stdin("after")
        cat.close_stdin()
        assert cat.wait().stdout == "before after"

        shown, terminal = [], box.pty.create(e2b.PtySize(rows=10, cols=20))
        box.pty.resize(terminal.pid, e2b.PtySize(rows=30, cols=90))
        box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
        terminal.wait(on_pty=shown.append)
        assert b"30 90" in b"".join(shown)

        sleeper = box.commands.run("sleep 600", background=True)
        assert box.kill()
        assert isinstance(failure_of(sleeper.wait), e2b.SandboxNotRunningException)


def files():
    with Sandbox.create() as box:
        data = os.urandom(300_000) + bytes(3_000_000)
        box.files.write("d/big", data, gzip=True)
        assert box.files.read("/home/user/d/big", format="bytes") == data
        written = box.files.write_files([{"path": p, "data": p} for p in ("/www/é 1", "~/d/e/2")])
        assert [each.path for each in written] == ["/www/é 1", "/home/user/d/e/2"]
        box.files.rename("/www/é 1", "d/new/1")
        listed = [(each.name, each.owner) for each in box.files.list("d", depth=2)]
        assert listed == [(name, "user") for name in ("big", "e", "2", "new", "1")]
        assert not box.files.make_dir("/etc")
        assert box.files.get_info("/etc").owner == "root"
        box.files.remove("d")
        assert isinstance(failure_of(box.files.read, "d/big"), e2b.FileNotFoundException)
        assert "metadata" in str(failure_of(box.files.write, "f", "", metadata={"a": "b"}))


def watches():
    def changes():
        return [f"{event.type.value} {event.name}" for event in watch.get_new_events()]

    async def stream():
        events, same = asyncio.Queue(), await AsyncSandbox.connect(box.sandbox_id)
        handle = await same.files.watch_dir(".", events.put_nowait, include_entry=True)
        await same.files.make_dir("streamed")
        assert (await events.get()).entry.path == "/home/user/streamed"
        await handle.stop()

    with Sandbox.create() as box:
        watch = box.files.watch_dir(".", recursive=True)
        box.commands.run("mkdir -p a/b && echo x > a/b/f")
        assert {"create a", "create a/b", "create a/b/f", "write a/b/f"} == set(changes())
        box.commands.run("mv a c")
        assert changes() == ["rename a", "create c"]
        box.pause()
        box.connect()
        box.commands.run("rm c/b/f")
        box.files.write("g", "x")
        assert changes() == ["remove c/b/f", "create g", "chmod g", "write g"]
        assert changes() == []
        assert box.commands.list() == []
        watch.stop()
        asyncio.run(stream())


def lifecycle():
    with Sandbox.create(metadata={"owner": "a&b %41"}) as box:
        pid = box.commands.run("sleep 600", background=True, timeout=0).pid
        box.files.write("kept", "1")
        assert box.pause()
        assert not box.pause()
        assert isinstance(failure_of(box.files.read, "kept"), e2b.SandboxNotRunningException)
        (listed,) = Sandbox.list(e2b.SandboxQuery(metadata={"owner": "a&b %41"})).next_items()
        assert (listed.sandbox_id, listed.state) == (box.sandbox_id, "paused")
        assert [each.pid for each in box.connect().commands.list()] == [pid]

        (twin,) = box.fork()
        assert twin.files.read("kept") == "1"
        for order, expected in (("desc", [twin, box]), ("asc", [box, twin])):
            pages = Sandbox.list(e2b.SandboxQuery(metadata=listed.metadata), limit=1, order=order)
            assert [pages.next_items()[0].sandbox_id for _ in expected] == [
                each.sandbox_id for each in expected
            ]
            assert not pages.has_next
        twin.kill()

        box.create_snapshot(name="saved")
        assert [each.names for each in box.list_snapshots().next_items()] == [["saved"]]
        with Sandbox.create("saved") as restored:
            assert restored.files.read("kept") == "1"
        assert Sandbox.delete_snapshot("saved")
    assert not box.is_running()


globals()[sys.argv[1]]()
