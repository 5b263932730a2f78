"""Helpers that use a sandbox's processes and files through the API."""

import contextlib
from typing import NamedTuple

from rewarm import v1 as pb
from tests.support.processes import eventually


class Result(NamedTuple):
    output: str
    exit_code: int
    timed_out: bool


class Guest:
    def __init__(self, client, sandbox_id="box"):
        self.client, self.id = client, sandbox_id

    def exec(self, script, **options):
        command = ["sh", "-c", script] if isinstance(script, str) else script
        return self.client.exec_sandbox(sandbox_id=self.id, command=command, **options)

    def run(self, script, **options):
        chunks = list(self.exec(script, **options))
        output = b"".join(chunk.stdout + chunk.stderr for chunk in chunks).decode()
        return Result(output, chunks[-1].exit_code, chunks[-1].timed_out)

    def output(self, script, **options):
        result = self.run(script, **options)
        assert result.exit_code == 0, result
        return result.output.strip()

    @contextlib.contextmanager
    def running(self, script, **options):
        """Yield an exec's stream once the script has printed something, and then cancel it."""
        with contextlib.closing(self.exec(script, **options)) as chunks:
            next(chunks)
            yield chunks

    def start(self, script, **options):
        command = ["sh", "-c", script]
        response = self.client.start_process(sandbox_id=self.id, command=command, **options)
        return response.process.process_id

    def type(self, process_id, data, **options):
        self.client.write_process(sandbox_id=self.id, process_id=process_id, stdin=data, **options)

    def attach(self, process_id, offset=0):
        stream = self.client.attach_process(
            sandbox_id=self.id, process_id=process_id, offset=offset
        )
        return contextlib.closing(stream)

    def expect(self, process_id, text, offset=0):
        """Wait until the process has printed the text, and return the offset after it."""
        output = b""
        with self.attach(process_id, offset) as chunks:
            for chunk in chunks:
                output += chunk.stdout + chunk.stderr
                if text in output:
                    return chunk.next_offset
        raise AssertionError(f"the process has ended without printing {text}: {output}")

    def write(self, path, *chunks, **fields):
        requests = [pb.WriteFileRequest(sandbox_id=self.id, path=path, **fields)]
        requests += [pb.WriteFileRequest(data=chunk) for chunk in chunks]
        return self.client.write_file(requests).file

    def read(self, path):
        chunks = self.client.read_file(sandbox_id=self.id, path=path)
        return b"".join(chunk.data for chunk in chunks)

    def names(self, path):
        files = self.client.list_files(sandbox_id=self.id, path=path).files
        return [file.name for file in files]

    def count(self, command_line):
        """Return the number of processes with exactly this command line."""
        return [line.strip() for line in self.output("ps -o args").splitlines()].count(command_line)

    def wait_for_count(self, command_line, count):
        eventually(lambda: self.count(command_line) == count)
