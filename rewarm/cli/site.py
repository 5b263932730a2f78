"""What `rewarm up` does: run the daemons, and say how to use them."""

import asyncio
import contextlib
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rewarm._app import logs
from rewarm._system import files, tasks
from rewarm._system.machine import host_id
from rewarm._values import tokens
from rewarm._values.addresses import DEFAULT_ADDRESS, Address
from rewarm.cli.children import Child, daemon
from rewarm.cli.common import data_dir_link
from rewarm.cli.output import say
from rewarm.cli.up import Settings
from rewarm.client.clients import AsyncClient
from rewarm.errors import RewarmError, SetupError
from rewarm.simulate import fleet as simulated

_DEMO_WORKERS = 12


@dataclass(frozen=True)
class _Site:
    settings: Settings
    address: Address
    http: Address | None
    data_dir: Path

    @property
    def admin_token(self) -> Path | None:
        return None if self.settings.no_auth else self.data_dir / tokens.ADMIN_TOKEN_FILE


def run(settings: Settings) -> None:
    logs.configure("error")
    address = _local(settings.listen, "--listen")
    http = _local(settings.http_listen, "--http-listen") if settings.http_listen else None
    data_dir = settings.data_dir or files.state_dir()
    site = _Site(settings, address, http, files.make_data_dir(data_dir))

    async def main(stop: asyncio.Event) -> None:
        # The children are in sessions of their own, and would outlive a closed terminal.
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, stop.set)
        await tasks.until_set(stop, _serve(site))

    tasks.run_until_stopped(main)


def _local(given: str, flag: str) -> Address:
    if not (address := Address.parse(given)).is_loopback:
        message = f"{address} is not on loopback; to serve other machines, run rewarm-server"
        raise SetupError(message)
    return address.check_free(flag)


async def _serve(site: _Site) -> None:
    worker_secret, grant = _grant_worker(site.data_dir)
    for_server = {
        "listen": site.address,
        "http_listen": site.http,
        "data_dir": site.data_dir,
        "redis_url": site.settings.redis_url,
        "redis_disposable": site.settings.redis_disposable,
        "allow_plaintext": site.settings.allow_plaintext,
        "lease_ttl": site.settings.lease_ttl,
        "deployment": site.settings.deployment,
        "no_auth": site.settings.no_auth,
    }
    for_worker = {
        "server": site.address,
        "sandbox_class": "gvisor",
        "data_dir": site.data_dir / "worker",
        "runsc": site.settings.runsc,
        "snapshot_store": site.settings.snapshot_store,
        "host_dir": os.environ.get("REWARM_HOST_DIR"),
        "token": worker_secret,
    }
    allowed = [f"--allow-path={path}" for path in site.settings.allow_path]
    async with daemon("server", for_server, site.data_dir, f"--static-tokens={grant}") as server:
        if await server.logs("serving"):
            async with daemon("worker", for_worker, site.data_dir, *allowed) as worker:
                with _token_linked(site):
                    await tasks.first_of(server.process.wait(), _attend(site, worker))
        raise SetupError(f"the server has stopped: {await server.last_words()}")


async def _attend(site: _Site, worker: Child) -> None:
    if has_worker := await worker.logs("registered"):
        say(f"Worker {host_id()} has registered this host's runtime.")
        for entry in worker.entries("taking cold starts only"):
            say(f"It takes cold starts only: {entry['reason']}.")
    else:
        say(f"This host has no worker: {await worker.last_words()}")

    async def watch_worker() -> None:
        if has_worker:
            say(f"The worker has stopped: {await worker.last_words()}")
        await asyncio.Event().wait()

    guide = partial(_print_guide, site, has_worker)
    if site.settings.demo:
        await tasks.first_of(watch_worker(), _demo(site, guide))
    else:
        guide()
        await watch_worker()


async def _demo(site: _Site, when_ready: Callable[[], None]) -> None:
    secret = files.read_secret(site.admin_token, "the admin token") if site.admin_token else None
    async with AsyncClient(str(site.address), token=secret, timeout=3) as client:

        async def add_snapshots() -> None:
            for request in simulated.snapshots():
                await client.create_snapshot(request)
            say(f"Demo: {_DEMO_WORKERS} simulated workers and a few snapshots, all named sim-*.")
            when_ready()

        try:
            workers = map(simulated.worker, range(_DEMO_WORKERS))
            await simulated.keep_alive(client, workers, add_snapshots)
        finally:
            with contextlib.suppress(RewarmError):
                for request in simulated.snapshots():
                    await client.delete_snapshot(snapshot_id=request.snapshot_id)


def _grant_worker(data_dir: Path) -> tuple[str, Path]:
    """A token for this host's worker alone, and the file that tells the server its hash."""
    secret, path = tokens.new_secret(), data_dir / "up-tokens.toml"
    grant = f'role = "worker"\npool = "default"\nsubject_id = "{host_id()}"'
    digest = tokens.digest(secret).hex()
    files.write_text(path, f'[[tokens]]\n{grant}\nsecret_sha256 = "{digest}"\n', files.PLAIN)
    return secret, path


@contextlib.contextmanager
def _token_linked(site: _Site) -> Iterator[None]:
    """Let the CLI find the token, wherever the data folder is. A read-only home does without."""
    link = data_dir_link(site.address)
    with contextlib.suppress(OSError):
        link.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(site.data_dir)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            link.unlink()


def _print_guide(site: _Site, has_worker: bool) -> None:
    # Whole paths, since `make run` has a PATH that the user's other terminal lacks.
    grpcurl = f"{shlex.quote(shutil.which('grpcurl') or 'grpcurl')} -plaintext"
    if site.admin_token:
        # grpcurl fills in the header itself, which keeps the token out of `ps`.
        token = f"REWARM_TOKEN=$(cat {shlex.quote(str(site.admin_token))})"
        grpcurl = f"{token} {grpcurl} -expand-headers -H 'authorization: Bearer ${{REWARM_TOKEN}}'"
    address = shlex.quote(str(site.address))
    commands = ["status", "worker list"]
    commands += [f"candidates --like-worker {host_id()}"] if has_worker else []
    commands += ["candidates sim-notebook --explain", "coverage"] if site.settings.demo else []
    rewarm = shlex.quote(str(Path(sys.argv[0]).absolute()))
    server = "" if address == DEFAULT_ADDRESS else f" --server {address}"
    lines = [
        f"Rewarm is serving on {site.address}, with its data and logs in {site.data_dir}",
        "",
        f"  {grpcurl} {address} rewarm.v1.WorkerService/ListWorkers",
        *(f"  {rewarm} {command}{server}" for command in commands),
        "",
        *_about_page(site),
        "Ctrl-C stops it. Sandboxes run on until they are stopped.",
    ]
    print("\n".join(lines), flush=True)


def _about_page(site: _Site) -> list[str]:
    password = f", with the token in {site.admin_token} as password" if site.admin_token else ""
    return [f"Its status page is at http://{site.http}{password}"] if site.http else []
