"""Runs the real init, and gives tests short ways to call it."""

import asyncio
import contextlib
import subprocess
from dataclasses import dataclass
from pathlib import Path

from rewarm import v1 as pb
from rewarm_worker.guest import GuestClient
from tests.support.sandboxes import make_rootfs

SOURCES = sorted((Path(__file__).parents[3] / "worker/init").glob("*.c"))
PASSWD = "root:x:0:0::/root:/bin/sh\nalice:x:1000:1000::/home/alice:/bin/sh\n"
GROUP = "root:x:0:\nalice:x:1000:\nstaff:x:50:bob,alice\n"
ENV = {"PATH": "/bin", "FROM_SANDBOX": "yes"}
# Each of these leaves its parent in another way.
ESCAPING_CHILDREN = "sleep 901 & setsid sleep 902 & (setsid env -i sleep 903 >&- 2>&- &); "


def make_root(folder, busybox):
    make_rootfs(folder, busybox)
    for name in ("etc", "proc", "dev", "tmp", "work"):
        (folder / name).mkdir()
    (folder / "tmp").chmod(0o1777)
    (folder / "etc/passwd").write_text(PASSWD)
    (folder / "etc/group").write_text(GROUP)
    return folder


async def wait_until(condition):
    async with asyncio.timeout(30):
        while not await condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def stream(*requests):
    for request in requests:
        yield request


@dataclass
class Result:
    stdout: bytes
    stderr: bytes
    exit_code: int
    timed_out: bool

    @classmethod
    async def collect(cls, responses):
        received = [response async for response in responses]
        stdout = b"".join(response.stdout for response in received)
        stderr = b"".join(response.stderr for response in received)
        return cls(stdout, stderr, received[-1].exit_code, received[-1].timed_out)


class Box:
    """A sandbox, reached through the bridge that a command starts."""

    def __init__(self, bridge_command, env=None):
        self.bridge_command, self.env = bridge_command, env
        self.bridges, self.clients = [], []

    async def connect(self):
        bridge = await asyncio.create_subprocess_exec(
            *self.bridge_command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            limit=1 << 20,
            env=self.env,
        )
        self.bridges.append(bridge)
        self.client = await GuestClient.connect(bridge.stdout, bridge.stdin, 60)
        self.clients.append(self.client)

    async def disconnect(self):
        for client in self.clients:
            client.close()
            await client.wait_closed()
        await asyncio.sleep(0)
        while self.bridges:
            bridge = self.bridges.pop()
            await bridge.stdout.read()
            await bridge.wait()

    def exec(self, script, **options):
        command = ["sh", "-c", script] if isinstance(script, str) else script
        return self.client.exec(pb.ExecSandboxRequest(command=command, **options))

    async def run(self, script, **options):
        return await Result.collect(self.exec(script, **options))

    async def output(self, script, **options):
        result = await self.run(script, **options)
        assert result.exit_code == 0, result
        return result.stdout.decode().strip()

    async def start(self, script, **options):
        request = pb.StartProcessRequest(command=["sh", "-c", script], **options)
        return (await self.client.start_process(request)).process.process_id

    def attach(self, process_id, offset=0):
        request = pb.AttachProcessRequest(process_id=process_id, offset=offset)
        return self.client.attach_process(request)

    async def type(self, process_id, data, **options):
        request = pb.WriteProcessRequest(process_id=process_id, stdin=data, **options)
        await self.client.write_process(request)

    async def expect(self, process_id, text, offset=0):
        """Wait until a process has printed some text, and return the offset after that."""
        seen = b""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(20):
                async with contextlib.aclosing(self.attach(process_id, offset)) as responses:
                    async for response in responses:
                        if text in (seen := seen + response.stdout):
                            return response.next_offset
        raise AssertionError(f"{text} is not in {seen}")

    async def processes(self):
        response = await self.client.list_processes(pb.ListProcessesRequest())
        return {process.process_id: process for process in response.processes}

    async def wait_for_exit(self, process_id):
        async def has_exited():
            return (await self.processes())[process_id].HasField("exit_code")

        await wait_until(has_exited)

    async def count_sleepers(self):
        lines = (await self.output(["ps", "-o", "args"])).splitlines()
        return sum(line.startswith("sleep 9") for line in lines)

    async def wait_for_sleepers(self, count):
        async def has_count():
            return await self.count_sleepers() == count

        await wait_until(has_count)

    async def write(self, path, data=b"", **options):
        request = pb.WriteFileRequest(path=path, data=data, **options)
        return (await self.client.write_file(stream(request))).file

    async def read(self, path, **options):
        responses = self.client.read_file(pb.ReadFileRequest(path=path, **options))
        return b"".join([response.data async for response in responses])

    async def names(self, path, page_size=1000):
        request, names = pb.ListFilesRequest(path=path, page_size=page_size), []
        while True:
            page = await self.client.list_files(request)
            names += [file.name for file in page.files]
            if not page.next_page_token:
                return names
            request.page_token = page.next_page_token

    async def remove(self, path, **options):
        return (await self.client.remove_file(pb.RemoveFileRequest(path=path, **options))).removed
