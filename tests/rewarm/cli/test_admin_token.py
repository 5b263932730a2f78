"""The CLI sends a data folder's admin token only to a server of that folder."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.conftest import skip_or_fail
from tests.support.processes import BIN, Process, free_port
from tests.support.sandboxes import LinuxNamespaces


class OtherServer(grpc.GenericRpcHandler):
    """An unrelated gRPC server, which records the headers of each call."""

    def __init__(self, address):
        self.calls, self.server = [], grpc.server(ThreadPoolExecutor(1), [self])
        self.server.add_insecure_port(address)
        self.server.start()

    def service(self, details):
        self.calls.append(dict(details.invocation_metadata))

    @property
    def tokens(self):
        return {headers.get("authorization") for headers in self.calls}


@pytest.fixture
def start_other():
    with contextlib.ExitStack() as stack:

        def start(address):
            stack.callback((started := OtherServer(address)).server.stop, None)
            return started

        yield start


@pytest.fixture
def serve(start_process, tmp_path):
    """Start a server on the default data folder."""

    def start(address):
        command = [BIN / "rewarm-server", "--listen", address]
        (server := start_process(Process(command, tmp_path, "server"))).wait_for_log('"serving"')
        return server

    return start


@pytest.fixture
def status(run):
    return lambda server: run("rewarm", "status", "--server", server).returncode


@pytest.mark.parametrize("listen", ["127.0.0.1", "localhost"])
def test_the_folders_server_gets_the_token_by_either_name(serve, status, listen):
    serve(f"{listen}:{(port := free_port())}")
    assert status(f"127.0.0.1:{port}") == 0
    assert status(f"localhost:{port}") == 0


def test_a_program_on_another_port_gets_no_token(serve, start_other, status):
    serve(own := f"127.0.0.1:{free_port()}")
    other = start_other(address := f"127.0.0.1:{free_port()}")
    status(address)
    assert other.tokens == {None}
    assert status(f"{address},{own}") == 0
    assert other.tokens == {None}


def test_a_program_on_another_address_with_the_same_port_gets_no_token(serve, start_other, status):
    serve(f"127.0.0.2:{(port := free_port())}")
    other = start_other(f"127.0.0.1:{port}")
    status(f"localhost:{port}")
    assert other.tokens == {None}


def test_localhost_resolves_to_the_address_that_the_server_listens_on(serve, start_other, status):
    serve(f"127.0.0.1:{(port := free_port())}")
    try:
        other = start_other(f"[::1]:{port}")
    except RuntimeError:
        skip_or_fail("this host has no IPv6 loopback")
    assert status(f"localhost:{port}") == 0
    assert other.calls == []


def test_a_program_that_takes_a_killed_servers_port_gets_no_token(serve, start_other, status):
    serve(address := f"127.0.0.1:{free_port()}").kill()
    other = start_other(address)
    status(address)
    assert other.tokens == {None}


@pytest.mark.usefixtures("root")
def test_the_same_port_in_another_network_namespace_gets_no_token(
    start_process, start_other, status, tmp_path
):
    private, port = start_process(LinuxNamespaces(tmp_path)), free_port()
    command = [BIN / "rewarm-server", f"--listen=0.0.0.0:{port}", "--allow-plaintext"]
    start_process(Process([*private.prefix, *command], tmp_path, "server")).wait_for_log(
        '"serving"'
    )
    command = [BIN / "rewarm", "status", f"--server=localhost:{port}"]
    assert start_process(Process([*private.prefix, *command], tmp_path, "cli")).popen.wait() == 0
    other = start_other(f"127.0.0.1:{port}")
    status(f"127.0.0.1:{port}")
    assert other.tokens == {None}
