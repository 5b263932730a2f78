"""Faults under which the store keeps its writes. Each lasts until it has had its effect."""

import asyncio
import contextlib
import signal

from tests.chaos import stages
from tests.chaos.waiting import until


async def kill_leader(run):
    await _kill(run, await _leader(run))


async def kill_follower(run):
    await _kill(run, await _follower(run))


async def pause_leader(run):
    await _pause(run, await _leader(run))


async def pause_follower(run):
    await _pause(run, await _follower(run))


async def partition(run):
    number = await run.chance.choice([_leader, _follower])(run)
    run.stage.links[number].cut()
    await _go_on_without(run, number)
    run.stage.links[number].mend()


async def fail_over(run):
    store = run.stage.store
    (old,) = store.masters()
    (new,) = set(store.nodes) - {old}
    old.kill()
    stages.set_patience(store, 1000)
    switched = f"+switch-master main 127.0.0.1 {old.port} 127.0.0.1 {new.port}"
    times = store.sentinels[0].log.count(switched)
    await until("a failover", lambda: all(it.log.count(switched) > times for it in store.sentinels))
    stages.set_patience(store, stages.CALM_MILLIS)
    # Writes need a second copy. The Sentinels would take ten seconds to demote the old master.
    if "--replicaof" not in old.command:
        old.command += ["--replicaof", "127.0.0.1", str(new.port)]
    await asyncio.to_thread(old.start)
    await asyncio.to_thread(store.wait_for_replicas)


async def fill_disk(run):
    async with _full_disk(run):
        pass


async def kill_on_full_disk(run):
    (server,) = run.stage.servers
    async with _full_disk(run):
        server.kill()
    await asyncio.to_thread(server.start)


REPLICATED = [kill_leader, kill_follower, pause_leader, pause_follower, partition, fail_over]
EMBEDDED = [fill_disk, kill_on_full_disk]


async def _kill(run, number):
    run.stage.servers[number].kill()
    await _go_on_without(run, number)
    await asyncio.to_thread(run.stage.servers[number].start)


async def _pause(run, number):
    run.stage.servers[number].send(signal.SIGSTOP)
    await _go_on_without(run, number)
    run.stage.servers[number].send(signal.SIGCONT)


async def _go_on_without(run, number):
    """Until a call to it has failed, another leads, and the others have taken writes."""
    mark = len(run.history)
    await until("a call fails", lambda: _failures(run, mark, number))
    await until("another replica leads", lambda: _leading(run) not in (None, number))
    await run.progress(since=mark)
    # Long runs also outlast the store's timeout and the age at which a replica stops answering.
    await asyncio.sleep(run.chance.uniform(0, run.linger))


def _failures(run, mark, replica):
    return [each for each in run.history[mark:] if each.is_unknown and each.replica == replica]


def _leading(run):
    """The replica that the store names, found by the name that it logged when it was elected."""
    (master,) = run.stage.store.masters()
    record = master.client.hget("rewarm:{default/fleet}:records", "leader")
    logs = (each.log for each in run.stage.servers)
    return next((n for n, log in enumerate(logs) if record and record[16:].decode() in log), None)


async def _leader(run):
    found = []
    await until("there is a leader", lambda: found.append(_leading(run)) or found[-1] is not None)
    return found[-1]


async def _follower(run):
    return (await _leader(run) + run.chance.choice([1, 2])) % 3


@contextlib.asynccontextmanager
async def _full_disk(run):
    folder = run.stage.servers[0].data_dir
    assert folder.is_mount(), "only the run's own tmpfs may be filled"
    ballast, mark = folder / "ballast", len(run.history)
    with ballast.open("wb", buffering=0) as file, contextlib.suppress(OSError):
        while file.write(bytes(2**16)):
            pass

    def refused():
        return [each for each in _failures(run, mark, 0) if each.outcome == "UNAVAILABLE"]

    await until("writes fail", lambda: len(refused()) >= 20)
    await asyncio.sleep(run.chance.uniform(0, run.linger))
    yield
    ballast.unlink()
