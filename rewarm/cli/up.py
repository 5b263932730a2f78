"""rewarm up"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from rewarm._app import program
from rewarm._app.flags import Seconds
from rewarm._app.settings import PROGRAM, SETTING
from rewarm._values.addresses import DEFAULT_ADDRESS


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Settings:
    listen: str = DEFAULT_ADDRESS
    """The server's loopback address."""
    http_listen: str | None = None
    """A loopback address for the status page. Default: port 7414, or with --listen a free one."""
    gateway_listen: str | None = None
    """A loopback address for sandboxes' URLs. Default: port 7415, or with --listen a free one."""
    data_dir: Path | None = None
    """The folder for the store, the tokens and the logs. Default: your state folder."""
    demo: bool = False
    """Add a small simulated fleet, some snapshots, and simulated virtual GPUs."""
    redis_url: str | None = None
    """Use this Redis instead of the embedded store."""
    redis_disposable: bool = False
    """Accept a Redis with neither an append-only file nor a replica, whose data may be lost."""
    allow_plaintext: bool = False
    """Allow plaintext although Redis is not on loopback."""
    lease_ttl: Seconds | None = None
    """The time without a heartbeat before a worker is LOST. Default: 30s."""
    runsc: Annotated[Path | None, PROGRAM] = None
    """The worker's runsc. Default: the one on PATH."""
    allow_path: tuple[Path, ...] = ()
    """A folder under which sandboxes may have their rootfs and mounts. Repeatable."""
    snapshot_store: str | None = None
    """file:///FOLDER, or s3://, gs:// or az://BUCKET/PREFIX. Default: none."""
    deployment: str | None = None
    """A name that is unique among the installations on a Thunder account. Required with Thunder."""
    no_auth: bool = False
    """Turn off authentication."""
    config: Path | None = None
    """A TOML file of settings."""


def up(*, settings: Annotated[Settings, SETTING] = Settings()) -> None:
    """Run a server and this host's worker, until Ctrl-C.

    $ rewarm up --demo
    $ rewarm up --allow-path /srv/rootfs
    """
    program.hide_password("--redis-url", settings.redis_url)
    from rewarm.cli import supervisor

    supervisor.run(settings)
