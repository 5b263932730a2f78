"""The implementation of `rewarm up`: run the daemons, and print how to use them."""

import asyncio
import contextlib
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from rewarm._app import logs
from rewarm._app.variables import read_variable
from rewarm._system import files, tasks
from rewarm._system.machine import host_id
from rewarm._values import tokens, urls
from rewarm._values.addresses import DEFAULT_ADDRESS, Address
from rewarm.cli import demo_gpus
from rewarm.cli.children import Child, run_daemon
from rewarm.cli.demo_gpus import DemoGpus
from rewarm.cli.output import echo
from rewarm.cli.up import Settings
from rewarm.client.clients import AsyncClient
from rewarm.client.local import data_dir_link
from rewarm.errors import RewarmError, SetupError
from rewarm.simulate import fleet as simulated

_HTTP_PORT, _GATEWAY_PORT = 7414, 7415
_DEMO_WORKERS = 12
_DEMO_REAP_SECONDS = 2


@dataclass(frozen=True)
class _Setup:
    settings: Settings
    address: Address
    http: Address
    gateway: Address
    data_dir: Path
    page_token: str = field(default_factory=tokens.new_secret, repr=False)
    """A viewer's token for the status page's link. It works until `up` stops."""

    @property
    def admin_token(self) -> Path | None:
        return None if self.settings.no_auth else self.data_dir / tokens.ADMIN_TOKEN_FILE


def run(settings: Settings) -> None:
    logs.configure("error")
    address = _parse_loopback(settings.listen, "--listen")
    # A second `rewarm up` needs only --listen to run beside the first.
    is_default = str(address) == DEFAULT_ADDRESS
    http_port, gateway_port = (_HTTP_PORT, _GATEWAY_PORT) if is_default else (0, 0)
    http = _parse_loopback(settings.http_listen or f"127.0.0.1:{http_port}", "--http-listen")
    gateway_listen = settings.gateway_listen or f"127.0.0.1:{gateway_port}"
    gateway = _parse_loopback(gateway_listen, "--gateway-listen")
    data_dir = settings.data_dir or files.state_dir()
    setup = _Setup(settings, address, http, gateway, files.make_data_dir(data_dir))

    async def main(stop: asyncio.Event) -> None:
        # The children have their own sessions, so they would outlive a closed terminal.
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, stop.set)
        await tasks.run_until(stop, _serve(setup))

    tasks.run_until_stopped(main)


def _parse_loopback(text: str, flag: str) -> Address:
    if not (address := Address.parse(text)).is_loopback:
        message = f"{address} is not on loopback; to serve other machines, run rewarm-server"
        raise SetupError(message)
    return address.check_free(flag)


async def _serve(setup: _Setup) -> None:
    if not setup.settings.demo:
        await _run_daemons(setup, None)
    elif obstacle := demo_gpus.find_obstacle(setup.settings):
        echo(f"Demo: no simulated GPUs, since {obstacle}.")
        await _run_daemons(setup, None)
    else:
        async with demo_gpus.serving(setup.data_dir) as gpus:
            echo(f"Demo: Thunder's simulator is at {gpus.url}, with /sim/state and /sim/control.")
            await _run_daemons(setup, gpus)


async def _run_daemons(setup: _Setup, gpus: DemoGpus | None) -> None:
    subjects = {"worker": host_id()} | ({"agent": demo_gpus.MACHINE_ID} if gpus else {})
    secrets, grants = _grant_tokens(setup, subjects)
    server_settings = {
        "listen": setup.address,
        "http_listen": setup.http,
        "gateway_listen": setup.gateway,
        "e2b": True,
        "data_dir": setup.data_dir,
        "redis_url": setup.settings.redis_url,
        "redis_disposable": setup.settings.redis_disposable,
        "allow_plaintext": setup.settings.allow_plaintext,
        "lease_ttl": setup.settings.lease_ttl,
        "deployment": setup.settings.deployment,
        "no_auth": setup.settings.no_auth,
    }
    if gpus:
        server_settings |= {"deployment": "demo", "thunder_reap_interval": _DEMO_REAP_SECONDS}
    flag, env = f"--static-tokens={grants}", gpus.server_env if gpus else None
    async with run_daemon("server", server_settings, setup.data_dir, flag, env=env) as server:
        if await server.wait_for_event("serving"):
            async with contextlib.AsyncExitStack() as stack:
                admin = await stack.enter_async_context(_connect(setup))
                agent = None
                if gpus:
                    starting = gpus.run_agent(setup.address, secrets["agent"], admin)
                    agent = await stack.enter_async_context(starting)
                worker = await stack.enter_async_context(
                    _run_worker(setup, secrets["worker"], gpus)
                )
                stack.enter_context(_link_data_dir(setup))
                await tasks.race(server.process.wait(), _supervise(setup, admin, worker, agent))
        raise SetupError(f"the server has stopped: {await server.wait_for_exit()}")


def _connect(setup: _Setup) -> AsyncClient:
    secret = files.read_secret(setup.admin_token, "the admin token") if setup.admin_token else None
    return AsyncClient(str(setup.address), token=secret, timeout=3)


def _run_worker(
    setup: _Setup, secret: str, gpus: DemoGpus | None
) -> contextlib.AbstractAsyncContextManager[Child]:
    settings = {
        "server": setup.address,
        "sandbox_class": "gvisor",
        "data_dir": setup.data_dir / "worker",
        "runsc": setup.settings.runsc,
        "snapshot_store": setup.settings.snapshot_store,
        "host_dir": read_variable("REWARM_HOST_DIR"),
        "token": secret,
    } | (gpus.prepare_worker() if gpus else {})
    allowed = (f"--allow-path={path}" for path in setup.settings.allow_path)
    return run_daemon("worker", settings, setup.data_dir, *allowed)


async def _supervise(setup: _Setup, admin: AsyncClient, worker: Child, agent: Child | None) -> None:
    if has_worker := await worker.wait_for_event("registered"):
        echo(f"Worker {host_id()} has registered this host's runtime.")
        for entry in worker.find_events("taking cold starts only"):
            echo(f"It takes cold starts only: {entry['reason']}.")
    else:
        echo(f"This host has no worker: {await worker.wait_for_exit()}")

    async def watch_worker() -> None:
        if has_worker:
            echo(f"The worker has stopped: {await worker.wait_for_exit()}")
        await asyncio.Event().wait()

    has_gpus = agent is not None and await _announce_gpus(admin, agent, has_worker)
    guide = partial(_print_guide, setup, has_worker, has_gpus)
    if setup.settings.demo:
        await tasks.race(watch_worker(), _run_demo(admin, guide))
    else:
        guide()
        await watch_worker()


async def _announce_gpus(admin: AsyncClient, agent: Child, has_worker: bool) -> bool:
    """Wait for the simulated node, and return whether a sandbox can use its GPUs."""
    try:
        await demo_gpus.wait_for_node(agent, admin)
    except (SetupError, RewarmError) as error:
        echo(f"Demo: no simulated GPUs, since {error}")
        return False
    echo(f"Demo: a simulated Thunder, whose node {demo_gpus.MACHINE_ID} has four simulated L40S.")
    if not (can_attach := has_worker and os.geteuid() == 0):
        echo("A sandbox can use them only through a worker that runs as root.")
    return can_attach


async def _run_demo(client: AsyncClient, on_ready: Callable[[], None]) -> None:
    snapshot_ids: list[str] = []

    async def add_snapshots() -> None:
        for request in simulated.build_snapshots():
            await client.create_snapshot(request)
            snapshot_ids.append(request.snapshot_id)
        echo(f"Demo: {_DEMO_WORKERS} simulated workers and a few snapshots, all named sim-*.")
        on_ready()

    try:
        workers = map(simulated.build_worker, range(_DEMO_WORKERS))
        await simulated.keep_alive(client, workers, add_snapshots)
    finally:
        with contextlib.suppress(RewarmError):
            for snapshot_id in snapshot_ids:
                await client.delete_snapshot(snapshot_id=snapshot_id)


def _grant_tokens(setup: _Setup, subjects: Mapping[str, str]) -> tuple[dict[str, str], Path]:
    """Create a token for each role's subject. Return them, and the server's file of hashes."""
    secrets = {role: tokens.new_secret() for role in subjects} | {"viewer": setup.page_token}
    scopes = {role: f'pool = "default"\nsubject_id = "{name}"' for role, name in subjects.items()}
    scopes["viewer"] = 'namespace = "*"'
    grants = (
        f'[[tokens]]\nrole = "{role}"\n{scopes[role]}\n'
        f'secret_sha256 = "{tokens.digest(secret).hex()}"\n'
        for role, secret in secrets.items()
    )
    files.write_text(path := setup.data_dir / "up-tokens.toml", "".join(grants), files.PUBLIC_MODE)
    return secrets, path


@contextlib.contextmanager
def _link_data_dir(setup: _Setup) -> Iterator[None]:
    """Link the data folder where the CLI looks for its token. A read-only home is ignored."""
    link = data_dir_link(setup.address)
    with contextlib.suppress(OSError):
        link.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(setup.data_dir)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            link.unlink()


def _print_guide(setup: _Setup, has_worker: bool, has_gpus: bool) -> None:
    # Print full paths, since `make run` has a PATH that the user's other terminal lacks.
    grpcurl = f"{shlex.quote(shutil.which('grpcurl') or 'grpcurl')} -plaintext"
    if setup.admin_token:
        # grpcurl fills in the header itself, which keeps the token out of `ps`.
        token = f"REWARM_TOKEN=$(cat {shlex.quote(str(setup.admin_token))})"
        grpcurl = f"{token} {grpcurl} -expand-headers -H 'authorization: Bearer ${{REWARM_TOKEN}}'"
    address = shlex.quote(str(setup.address))
    commands = ["status", "worker list"]
    commands += [f"candidates --like-worker {host_id()}"] if has_worker else []
    commands += ["candidates sim-notebook --explain", "coverage"] if setup.settings.demo else []
    rewarm = shlex.quote(str(Path(sys.argv[0]).absolute()))
    server = "" if address == DEFAULT_ADDRESS else f" --server {address}"
    gpu_commands = demo_gpus.list_commands(setup.settings.allow_path)
    gpu_lines = [f"  {rewarm} {command}{server}{rest}" for command, rest in gpu_commands]
    lines = [
        f"Rewarm is serving on {setup.address}, with its data and logs in {setup.data_dir}",
        "",
        f"  {grpcurl} {address} rewarm.v1.WorkerService/ListWorkers",
        *(f"  {rewarm} {command}{server}" for command in commands),
        "",
        *(["Use a virtual GPU, give it back, and see the usage:", "", *gpu_lines, ""] * has_gpus),
        f"Its gateway is on {setup.gateway}: `rewarm sandbox url ID PORT` prints a sandbox's URL.",
        *_describe_e2b(setup),
        f"Its status page is at {_link_to_page(setup)}",
        "Ctrl-C stops it. Sandboxes keep running until they are stopped.",
    ]
    print("\n".join(lines), flush=True)


def _describe_e2b(setup: _Setup) -> list[str]:
    url = shlex.quote(f"http://{setup.gateway}")
    key = f"$(cat {shlex.quote(str(setup.admin_token))})" if setup.admin_token else "none"
    return [
        "For E2B's SDKs, make a template named base with `rewarm template apply`, and set:",
        "",
        f"  export E2B_API_URL={url} E2B_SANDBOX_URL={url} E2B_DOMAIN=localhost",
        f"  export E2B_API_KEY={key} E2B_VALIDATE_API_KEY=false",
        "",
    ]


def _link_to_page(setup: _Setup) -> str:
    url = f"http://{setup.http}"
    return urls.with_token(url, "/", setup.page_token) if setup.admin_token else f"{url}/"
