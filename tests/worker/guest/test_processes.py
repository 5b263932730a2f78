"""Execs and lasting processes."""

import asyncio
import contextlib
import random
import resource

import pytest

from rewarm import v1 as pb
from rewarm.errors import FailedPrecondition, InvalidArgument, NotFound, ResourceExhausted
from tests.worker.guest.harness import ESCAPING_CHILDREN, Result, wait_until

DATA = random.Random(0).randbytes(4 << 20)


async def test_an_exec_gives_both_streams_and_its_exit_code(box):
    assert await box.run("echo a; echo b >&2; exit 3") == Result(b"a\n", b"b\n", 3, False)
    assert (await box.run("kill -TERM $$")).exit_code == 143


async def test_an_exec_takes_its_options(box):
    options = {"env": {"A": "x y"}, "working_dir": "../tmp", "user": "alice:staff"}
    output = await box.output("echo $A $PWD $(id -u) $(id -g) $FROM_SANDBOX", **options)
    assert output == "x y /tmp 1000 50 yes"


async def test_an_execs_env_finds_its_program_and_reaches_no_later_exec(box):
    await box.write("/tmp/show", b"echo $1 $FROM_SANDBOX $HOME $A", mode=0o755)
    env = {"PATH": "/tmp:/bin", "FROM_SANDBOX": "no", "HOME": "/h", "A": "a"}
    assert await box.output(["show", "1"], env=env, tty={}) == "1 no /h a"
    assert await box.output("echo $PATH $FROM_SANDBOX $HOME $A$TERM") == "/bin yes /root"


async def test_input_is_delivered_whole_and_may_be_ignored(box):
    assert (await box.run(["cat"], stdin=DATA)).stdout == DATA
    assert (await box.run(["true"], stdin=DATA)).exit_code == 0
    assert (await box.run(["cat"])).stdout == b""


async def test_later_input_follows_the_first(box):
    responses = box.exec(["cat"], stdin=DATA, keep_stdin_open=True)
    process_id = (await anext(responses)).process_id
    writing = box.type(process_id, b"end", close_stdin=True)
    result, _ = await asyncio.gather(Result.collect(responses), writing)
    assert result.stdout == DATA + b"end"


async def test_a_child_starts_clean(box):
    assert await box.output(["ls", "/proc/self/fd"]) == "0\n1\n2\n3"
    masks = await box.output(["grep", "-E", "SigBlk|SigIgn", "/proc/self/status"])
    assert masks.split()[1::2] == ["0" * 16] * 2
    assert await box.output("umask") == "0022"


@pytest.mark.parametrize(
    ("command", "options", "reason"),
    [
        (["missing"], {}, "COMMAND_NOT_FOUND"),
        (["/etc/passwd"], {}, "COMMAND_NOT_EXECUTABLE"),
        (["true"], {"working_dir": "/missing"}, "INVALID_WORKING_DIR"),
        (["true"], {"user": "bob"}, "USER_NOT_FOUND"),
    ],
)
async def test_a_command_that_cannot_start_is_a_typed_error(box, command, options, reason):
    with pytest.raises(FailedPrecondition) as raised:
        await box.run(command, **options)
    assert raised.value.reason == reason
    assert not await box.processes()


async def test_a_background_child_keeps_writing_after_its_exec_has_returned(box):
    await box.output("mkfifo go; (read a <go; head -c 5000000 /dev/zero && sleep 900) &")
    await box.output("echo >go")
    await box.wait_for_sleepers(1)


@pytest.mark.parametrize("tty", [None, {}])
async def test_output_through_a_helper_that_outlives_the_process_is_kept(box, tty):
    script = "trap '' HUP; (while kill -0 $$ 2>&-; do :; done; sleep .1; echo late) &"
    assert await box.output(script, tty=tty) == "late"
    process_id = await box.start(script, tty=tty)
    assert (await Result.collect(box.attach(process_id))).stdout.strip() == b"late"


async def test_a_helpers_output_waits_for_a_slow_reader(box):
    stalled = box.exec("head -c 9000000 /dev/zero &")
    first = await anext(stalled)
    await box.output("sleep 900 &")  # This takes the whole wait for a helper.
    await box.output("sleep 900 &")
    assert len(first.stdout + (await Result.collect(stalled)).stdout) == 9_000_000


async def test_an_exec_returns_although_its_background_job_never_stops_writing(box):
    assert (await box.run("cat /dev/zero &")).exit_code == 0


async def test_a_user_number_that_is_too_large_is_told_the_limit(box):
    with pytest.raises(FailedPrecondition, match="up to 4294967294"):
        await box.run("true", user="99999999999")


async def test_a_terminal_erases_whole_characters(box):
    output = await box.output("wc -c", tty={}, stdin="é\x7f\n".encode())
    assert output.split()[-1] == "1"


async def test_a_cancelled_exec_dies_with_all_its_descendants_and_no_others(box):
    await box.output("sleep 900 &", user="alice")
    running = asyncio.create_task(box.run(ESCAPING_CHILDREN + "wait", user="alice"))
    await box.wait_for_sleepers(4)
    running.cancel()
    await box.wait_for_sleepers(1)


async def test_a_timeout_kills_all_descendants(box):
    result = await box.run(ESCAPING_CHILDREN + "wait", timeout={"nanos": 300_000_000})
    assert result.timed_out
    assert result.exit_code == 137
    assert await box.count_sleepers() == 0


async def test_init_serves_while_a_user_is_at_its_process_limit(box):
    resource.prlimit(box.pid, resource.RLIMIT_NPROC, (20, 20))
    await box.run("while :; do sleep 900 & done", user="4321")
    await box.run(["true"], user="4321")
    assert await box.count_sleepers() > 10


async def test_running_out_of_descriptors_fails_only_new_calls(start_box):
    box = await start_box(setup="ulimit -n 128")

    async def start_many():
        for _ in range(128):
            await box.start("exec sleep 900")

    with pytest.raises(ResourceExhausted):
        await start_many()
    await box.connect()
    assert await box.processes()


async def test_a_stalled_reader_loses_nothing_and_blocks_no_other_call(box):
    stalled = box.exec("head -c 20000000 /dev/zero; touch done")
    first = await anext(stalled)
    results = await asyncio.gather(*(box.output(f"echo {i}") for i in range(30)))
    assert results == [str(i) for i in range(30)]
    assert await box.names(".") == []
    assert len(first.stdout + (await Result.collect(stalled)).stdout) == 20_000_000


async def test_an_unattached_process_keeps_its_newest_output(box):
    process_id = await box.start("seq 500000; echo end >&2")
    await box.wait_for_exit(process_id)
    responses = [response async for response in box.attach(process_id)]
    expected = "".join(f"{i + 1}\n" for i in range(500000)).encode()
    assert responses[0].lost_bytes == len(expected) + 4 - (1 << 20)
    assert b"".join(response.stderr for response in responses) == b"end\n"
    assert responses[-1].next_offset == len(expected) + 4
    kept = b"".join(response.stdout for response in responses)
    assert kept == expected[responses[0].lost_bytes :]


async def test_each_attacher_gets_all_the_output(box):
    process_id = await box.start("echo; cat")
    attachers = [box.attach(process_id) for _ in range(3)]
    for attacher in attachers:
        await anext(attacher)
    writing = box.type(process_id, DATA, close_stdin=True)
    *results, _ = await asyncio.gather(*map(Result.collect, attachers), writing)
    assert all(result.stdout == DATA for result in results)


async def test_a_start_is_idempotent(box):
    ids = await asyncio.gather(*(box.start("sleep 900", request_id="once") for _ in range(3)))
    assert set(ids) == set(await box.processes())
    assert len(set(ids)) == 1


async def test_a_terminal_has_a_size_and_job_control(box):
    shell = await box.start("exec sh", tty={}, user="alice")
    request = pb.ResizeProcessRequest(process_id=shell, tty={"rows": 50, "columns": 120})
    await box.client.resize_process(request)
    await box.type(shell, b"stty size; sleep 900\n")
    await box.expect(shell, b"50 120")
    await box.wait_for_sleepers(1)
    await box.type(shell, b"\x1a")
    await box.expect(shell, b"Stopped")


async def test_closing_a_terminals_input_ends_a_partial_line(box):
    process_id = await box.start("exec wc -c", tty={})
    await box.type(process_id, b"abc", close_stdin=True)
    assert (await Result.collect(box.attach(process_id))).stdout == b"abc3\r\n"


async def test_signals_reach_the_group_and_sigkill_reaches_every_descendant(box):
    process_id = await box.start(ESCAPING_CHILDREN + "wait")
    await box.wait_for_sleepers(3)
    await box.client.signal_process(pb.SignalProcessRequest(process_id=process_id))
    await box.wait_for_sleepers(2)
    await box.client.signal_process(pb.SignalProcessRequest(process_id=process_id, signal=9))
    assert await box.count_sleepers() == 0


async def test_calls_that_do_not_fit_a_process_are_refused(box):
    process_id = await box.start("sleep 900")
    await box.type(process_id, b"", close_stdin=True)
    with pytest.raises(FailedPrecondition, match="input is closed"):
        await box.type(process_id, b"more")
    with pytest.raises(FailedPrecondition, match="no terminal"):
        await box.client.resize_process(pb.ResizeProcessRequest(process_id=process_id, tty={}))
    with pytest.raises(InvalidArgument):
        await anext(box.attach(process_id, offset=1))
    with pytest.raises(NotFound):
        await anext(box.attach("unknown"))


async def test_ended_execs_are_bounded_and_do_not_displace_lasting_processes(box):
    process_id = await box.start("true")
    await asyncio.gather(*(box.run(["true"]) for _ in range(80)))

    async def is_pruned():
        return len(await box.processes()) == 65

    await wait_until(is_pruned)
    assert process_id in await box.processes()


async def test_leaving_an_attachment_leaves_the_process_running(box):
    process_id = await box.start("yes | head -c 9000000")
    async with contextlib.aclosing(box.attach(process_id)) as responses:
        await anext(responses)
    await box.wait_for_exit(process_id)
    assert (await box.processes())[process_id].exit_code == 0


async def test_the_process_that_ended_last_is_kept_however_early_it_started(box):
    first = await box.start("cat")
    for _ in range(70):
        await Result.collect(box.attach(await box.start("true")))
    await box.type(first, b"kept", close_stdin=True)
    await box.wait_for_exit(first)
    assert (await Result.collect(box.attach(first))).stdout == b"kept"


async def test_a_burst_of_processes_keeps_their_output_for_their_first_reader(box):
    request = pb.StartProcessRequest(command=["sh", "-c", "cat; echo done"], close_stdin=True)
    started = await asyncio.gather(*(box.client.start_process(request) for _ in range(70)))
    attached = (Result.collect(box.attach(each.process.process_id)) for each in started)
    assert {result.stdout for result in await asyncio.gather(*attached)} == {b"done\n"}


async def test_a_timeout_ends_a_fork_bomb(box):
    resource.prlimit(box.pid, resource.RLIMIT_NPROC, (40, 40))
    bomb = "f() { while :; do setsid sh -c 'sleep 1 & sleep 1' & f & done; }; f & exec sleep 100"
    result = await box.run(bomb, user=str(100_000 + box.pid), timeout={"nanos": 500_000_000})
    assert result.timed_out
    assert set((await box.output(["ps", "-o", "user"])).split()) == {"USER", "root"}
