"""The SDK's sandboxes, forks, examples and arguments, against a real server and real workers."""

import asyncio
import doctest
import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import rewarm
from rewarm import errors
from rewarm import v1 as pb
from rewarm.sdk import blocking, files, processes, sandbox
from tests.support.pages import ROOT, Page
from tests.support.sdk import both_ways, interrupt, text_of

EXAMPLES = [
    test
    for module in (blocking, files, processes, sandbox)
    for test in doctest.DocTestFinder().find(module)
    if test.examples and (module is not blocking or test.name.endswith((".Sandbox", ".Template")))
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda test: test.name.split(".", 3)[-1])
def test_a_docstring_example_prints_what_it_shows(example, connected, rootfs, python_rootfs):
    example.globs = {"rewarm": rewarm}
    if "python:3.13" not in example.docstring:
        example.globs["box"] = rewarm.Sandbox.create(rootfs=rootfs)
    for step in example.examples:
        step.source = step.source.replace('image="python:3.13"', f'rootfs="{python_rootfs}"')
    assert doctest.DocTestRunner().run(example).failed == 0


def test_the_recipe_gives_each_twin_its_own_random_numbers(connected, python_rootfs):
    (recipe,) = (b.text for b in Page(ROOT / "docs/sdk.md").blocks if "SIGUSR1" in b.text)
    (hook,) = (b.text for b in Page(ROOT / "docs/sdk.md").blocks if "kill -USR1" in b.text)
    program = (
        recipe + "\nprint(flush=True)\nwhile input(): print(random.random(), numpy.random.rand())"
    )

    def draw(**options):
        with rewarm.Sandbox.create(rootfs=python_rootfs, **options) as box:
            process = box.start("python", "-uc", program)
            assert next(process.output()).stdout == "\n"
            twins = [twin.attach(process.id, offset=process.offset) for twin in box.fork(2)]
            for twin in twins:
                twin.write("draw\n\n")
            return [
                set(pair)
                for pair in zip(*(text_of(t.output()).split() for t in twins), strict=True)
            ]

    assert list(map(len, draw())) == [1, 1]
    assert list(map(len, draw(on_restore=["sh", "-c", hook]))) == [2, 2]


def test_a_sandbox_is_found_by_id_and_metadata_and_stopped_by_its_block(connected, rootfs):
    rewarm.Sandbox.create(rootfs=rootfs, sandbox_id="other", metadata={"user": "bob"})
    options = {"metadata": {"user": "ada"}, "cpu": 0.25, "memory": "256Mi"}
    with rewarm.Sandbox.create(
        "sh", "-c", "echo hi; exec sleep 999", rootfs=rootfs, **options
    ) as box:
        assert [found.id for found in rewarm.Sandbox.list(metadata={"user": "ada"})] == [box.id]
        found = rewarm.Sandbox.from_id(box.id, client=connected.client)
        assert found.status().resources == pb.Resources(cpu_millis=250, memory_bytes=2**28)
        assert next(found.logs(follow=True)).stdout == "hi\n"
    assert connected.sandbox_ids() == ["other"]


def test_a_block_spares_a_later_sandbox_under_its_id(connected, box):
    with box:
        rewarm.Sandbox.from_snapshot(box.checkpoint(), sandbox_id=box.id)
    assert connected.sandbox_ids() == [box.id]


def test_a_refused_create_spares_the_sandbox_that_has_the_id(connected, box, rootfs):
    with pytest.raises(errors.AlreadyExists):
        rewarm.Sandbox.create("true", rootfs=rootfs, sandbox_id=box.id)
    assert connected.sandbox_ids() == [box.id]


def test_twins_end_with_the_block_unless_detached_and_leave_no_snapshot(connected, rootfs):
    with rewarm.Sandbox.create(rootfs=rootfs, metadata={"user": "ada"}) as box:
        box.files.write("/note", "warm")
        (twin,) = box.fork()
        twin.fork()
        (kept,) = twin.fork(detach=True, metadata={"kept": "yes"})
        assert connected.snapshot_ids() == []
    assert connected.sandbox_ids() == [kept.id]
    assert kept.metadata == {"user": "ada", "kept": "yes"}
    assert kept.files.read("/note") == "warm"


def test_twins_stay_in_their_parents_pool_however_it_was_found(connected, rootfs):
    box = rewarm.Sandbox.create(rootfs=rootfs, pool="default")
    (twin,) = rewarm.Sandbox.from_id(box.id).fork()
    assert twin.status().constraints.pool == "default"


def test_a_fork_with_one_failing_twin_leaves_nothing(connected, rootfs):
    box = rewarm.Sandbox.create(rootfs=rootfs, on_restore=["sh", "-c", "exit $CODE"])
    with pytest.raises(errors.FailedPrecondition, match="on_restore"):
        box.fork(2, env=[{"CODE": "0"}, {"CODE": "1"}])
    assert connected.sandbox_ids() == [box.id]
    assert connected.snapshot_ids() == []


@both_ways("fork(2)")
def test_ctrl_c_during_the_restores_of_a_fork_leaves_nothing(script, connected, rootfs, tmp_path):
    rewarm.Sandbox.create(rootfs=rootfs, sandbox_id="box", on_restore=["sleep", "999"])
    interrupt(script, lambda: len(connected.sandbox_ids()) == 3, connected, tmp_path)
    assert connected.sandbox_ids() == ["box"]
    assert connected.snapshot_ids() == []


@pytest.mark.parametrize("sandbox_id", ["", "chosen"])
async def test_a_create_that_is_cancelled_at_once_leaves_nothing(sandbox_id, connected, rootfs):
    options = {"sandbox_id": sandbox_id, "metadata": {"test": f"cancel-{sandbox_id}"}}
    task = asyncio.create_task(rewarm.AsyncSandbox.create(rootfs=rootfs, **options))
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    (box,) = await rewarm.AsyncSandbox.list(metadata=options["metadata"], include_ended=True)
    assert (await box.status()).HasField("end_time")


async def test_the_blocking_classes_work_in_a_running_loop_and_from_threads(box):
    assert text_of(box.stream("cat", stdin=io.StringIO("loop"))) == "loop"
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda word: box.run("echo", word).stdout, "abcd")
        assert "".join(results) == "a\nb\nc\nd\n"


async def test_the_asyncio_classes_stream_and_copy(connected, rootfs, tmp_path):
    async def chunks():
        yield b"one "
        yield b"two"

    async with (
        connected.server.async_client() as client,
        await rewarm.AsyncSandbox.create(rootfs=rootfs, client=client) as box,
    ):
        assert (await box.run("cat", stdin=chunks())).stdout == "one two"
        await box.files.write("/a/b", chunks())
        await box.files.download("/a", tmp_path / "a")
        await box.files.upload(tmp_path / "a", "/c")
        (twin,) = await box.fork()
        process = await twin.start("cat", "/c/b")
        assert text_of([chunk async for chunk in process.output()]) == "one two"
    assert connected.sandbox_ids() == []


def test_an_argument_of_the_wrong_type_is_named_without_its_value(box):
    calls = {
        "env": (partial(box.run, "id"), box.fork, rewarm.Sandbox.create),
        "metadata": (box.fork, rewarm.Sandbox.create, rewarm.Sandbox.list),
        "labels": (box.checkpoint, rewarm.Sandbox.create),
    }
    for name, functions in calls.items():
        for function in functions:
            with pytest.raises(TypeError, match=rf"^{name} must be of type dict\[str, str\]$"):
                function(**{name: {"A": 1}})
    for name, value in {"user": 1.5, "timeout": "5m", "working_dir": 1, "env": ["A=b"]}.items():
        with pytest.raises(TypeError, match=f"^{name} must be"):
            box.start("id", **{name: value})
    for name, value in {"image": 1, "ports": 80, "pool": 1, "sandbox_id": 1}.items():
        with pytest.raises(TypeError, match=f"^{name} must be"):
            rewarm.Sandbox.create(**{name: value})
    with pytest.raises(TypeError, match=r"command\[1\] must be a string or a path, not int"):
        box.run("sleep", 1)


def test_wrong_arguments_are_named(connected, box):
    with pytest.raises(TypeError, match="'cwd'; the options are env, working_dir"):
        box.run("ls", cwd="/")
    with pytest.raises(TypeError, match="as strings"):
        box.run(["ls", "-l"])
    with pytest.raises(TypeError, match="on_restore takes a list"):
        rewarm.Sandbox.create(rootfs="/x", on_restore="true")
    with pytest.raises(TypeError, match=r"takes a rewarm\.AsyncClient"):
        asyncio.run(rewarm.AsyncSandbox.from_id(box.id, client=connected.client))
    with pytest.raises(ValueError, match="from 1 to 100"):
        box.fork(101)
    with pytest.raises(ValueError, match="one mapping for each"):
        box.fork(2, env=[{}])


def test_an_update_changes_only_what_it_names(connected, rootfs):
    box = rewarm.Sandbox.create(
        rootfs=rootfs, timeout=3600, on_timeout="suspend", metadata={"user": "ada"}
    )
    timeout_time = box.status().timeout_time

    updated = box.update(idle_timeout=600, egress=pb.Egress(deny=["10.0.0.0/8"]))

    assert updated.timeout_time == timeout_time
    assert updated.lifecycle.on_timeout == pb.TIMEOUT_ACTION_SUSPEND
    assert updated.egress.deny == ["10.0.0.0/8"]
    assert box.metadata == {"user": "ada"}

    cleared = box.update(timeout=None, metadata=None, egress=None)

    assert cleared.lifecycle == pb.Lifecycle(idle_timeout={"seconds": 600})
    assert not cleared.egress.deny
    assert box.metadata == {}


def test_twins_get_their_own_lifecycle(box):
    box.update(idle_timeout=600)
    (twin,) = box.fork(timeout=900, allow_reboot=True)
    assert twin.status().lifecycle == pb.Lifecycle(timeout={"seconds": 900}, allow_reboot=True)


def test_a_mistaken_lifecycle_is_refused_by_name(box):
    with pytest.raises(ValueError, match="on_timeout must be"):
        box.update(on_timeout="pause")
    with pytest.raises(TypeError, match="'idle'"):
        box.fork(idle=5)
