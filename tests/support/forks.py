"""Starts Rewarm's programs by a fork of a process that has imported them already.

Imports are most of what a start costs, and the tests make thousands of starts. A forked program
is a real process that runs its real `main`. The docs' tests, the examples, `rewarm up`'s daemons,
`make chaos` and the benchmarks still start the installed commands.
"""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

BIN = Path(sys.executable).parent
# Each program's entry point, and then what it would import later.
_MODULES = {
    BIN / "rewarm": ["rewarm.cli.main", "rewarm.cli.sandboxes", "rewarm.client.clients"],
    BIN / "rewarm-server": ["rewarm_server.main", "rewarm_server.server"],
    BIN / "rewarm-worker": ["rewarm_worker.main", "rewarm_worker.daemon"],
    BIN / "rewarm-agent": ["rewarm_agent.main", "rewarm_agent.daemon"],
}
# Python and gRPC read these variables as they load, so a fork would miss a change to one.
_EARLY_VARIABLES = ("PYTHON", "LANG", "LC_", "TZ", "GRPC_")
# The env for a program whose command line a test reads, since a fork shows its parent's.
NEVER = {"NEVER_FORK": "1"}
_fork_servers = {}


class _ForkServer:
    def __init__(self, program):
        self._program, self._popen, self._lock = program, None, threading.Lock()

    def ask(self, request, streams=()):
        with self._lock:
            if not self._popen:
                self._start()
            socket.send_fds(self._channel, [json.dumps(request).encode()], streams)
            return json.loads(self._channel.recv(100))

    def close(self):
        if self._popen:
            self._channel.close()
            self._popen.wait()

    def _start(self):
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        script = Path(__file__).with_name("fork_server.py")
        command = [sys.executable, "-P", script, str(theirs.fileno()), *_MODULES[self._program]]
        # The programs set these themselves, before they import gRPC.
        env = {"GRPC_VERBOSITY": "NONE"} | dict(os.environ)
        if self._program.name == "rewarm-worker":
            env.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        with theirs:
            self._popen = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )


class _Forked:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, server, command, cwd, env, streams):
        self._server, self.args, self.returncode = server, command, None
        self._lock = threading.Lock()
        request = {"argv": command, "cwd": str(cwd), "env": env}
        self.pid = server.ask(request, [stream.fileno() for stream in streams])

    def poll(self):
        with self._lock:
            if self.returncode is None:
                self.returncode = self._server.ask({"poll": self.pid})
        return self.returncode

    def wait(self, timeout=None):
        if self.poll() is None:
            with os.fdopen(os.pidfd_open(self.pid), "rb", buffering=0) as exited:
                poller = select.poll()
                poller.register(exited, select.POLLIN)
                if not poller.poll(timeout and timeout * 1000):
                    raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, signum):
        if self.poll() is None:
            os.kill(self.pid, signum)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@contextlib.contextmanager
def enabled():
    """Make `start` fork where it can, until the block ends."""
    if sys.platform == "linux":
        _fork_servers.update({str(program): _ForkServer(program) for program in _MODULES})
    yield
    while _fork_servers:
        _fork_servers.popitem()[1].close()


def start(command, cwd, env, stdin, stdout, stderr):
    """Start a command with three open files as its streams, and return a `Popen` or its like."""
    server = _fork_servers.get(command[0])
    # A program that finds a password in --redis-url executes its own command line again.
    needs_exec = "NEVER_FORK" in env or any(word.startswith("--redis-url") for word in command)
    if server and not needs_exec and _early_variables(env) == _early_variables(os.environ):
        return _Forked(server, command, cwd, env, (stdin, stdout, stderr))
    return subprocess.Popen(command, cwd=cwd, env=env, stdin=stdin, stdout=stdout, stderr=stderr)


def run(command, cwd, env, stdin):
    """Run a command to its end with `stdin` in a pipe, and return its status and output as text."""

    def feed(writer):
        with contextlib.suppress(BrokenPipeError), os.fdopen(writer, "wb") as pipe:
            pipe.write(stdin)

    reader, writer = os.pipe()
    threading.Thread(target=feed, args=[writer]).start()
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        with os.fdopen(reader, "rb") as pipe:
            process = start(command, cwd, env, pipe, stdout, stderr)
        try:
            status = process.wait(90)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        outputs = stdout.read().decode(), stderr.read().decode()
    return subprocess.CompletedProcess(command, status, *outputs)


def _early_variables(env):
    return {name: value for name, value in env.items() if name.startswith(_EARLY_VARIABLES)}
