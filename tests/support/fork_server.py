"""Imports one of Rewarm's programs, and forks it on request. See forks.py.

Usage: python fork_server.py SOCKET_FD ENTRY_MODULE OTHER_MODULE...
"""

import gc
import importlib
import json
import os
import signal
import socket
import sys


def serve(channel):
    """Answer requests until the channel closes. Only a forked child returns, with its request."""
    while True:
        message, streams, _, _ = socket.recv_fds(channel, 2**20, 3)
        if not message:
            os._exit(0)
        request = json.loads(message)
        if "poll" in request:
            pid, status = os.waitpid(request["poll"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        elif (answer := os.fork()) == 0:
            return request, streams
        for stream in streams:
            os.close(stream)
        channel.send(json.dumps(answer).encode())


def become(request, streams):
    """Give this process what an exec of the program would have had."""
    for number, (name, mode) in enumerate([("stdin", "r"), ("stdout", "w"), ("stderr", "w")]):
        os.dup2(streams[number], number)
        os.close(streams[number])
        # Python buffers stderr by lines, and the others by blocks.
        errors, buffering = getattr(sys, name).errors, 1 if name == "stderr" else -1
        setattr(sys, name, os.fdopen(number, mode, buffering, errors=errors, closefd=False))
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv = request["argv"]
    signal.signal(signal.SIGINT, signal.default_int_handler)


if __name__ == "__main__":
    # After Ctrl-C, the tests still need this process to collect their programs.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    entry, *_ = [importlib.import_module(name) for name in sys.argv[2:]]
    gc.freeze()
    with socket.socket(fileno=int(sys.argv[1])) as channel:
        forked = serve(channel)
    become(*forked)
    entry.main()
