"""The client that the SDK uses: the caller's, or a shared one that is set up like the CLI's."""

import asyncio
import dataclasses
import functools
import os
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

from rewarm._app.settings import variable_name
from rewarm._system import files
from rewarm.client.clients import AsyncClient, Client
from rewarm.client.local import LocalConnection
from rewarm.errors import SetupError
from rewarm.sdk.backends import Backend, BlockingBackend

_BOOLEANS = dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True)
_BOOLEANS |= dict.fromkeys(("0", "false", "f", "no", "n", "off"), False)

_Key = tuple[asyncio.AbstractEventLoop, LocalConnection]
_async_clients: dict[_Key, tuple[AsyncClient, AsyncGenerator[None, None]]] = {}


def connect_blocking(client: object) -> BlockingBackend:
    if client is None:
        client = _shared_client(read_connection().pinned(), os.getpid())
    if not isinstance(client, Client):
        raise TypeError("rewarm.Sandbox takes a rewarm.Client; use AsyncSandbox with AsyncClient")
    return BlockingBackend(client)


async def connect(client: object) -> Backend:
    """Return the backend for a `client` argument. The blocking classes pass their backend."""
    if isinstance(client, Backend):
        return client
    if client is None:
        client = await _shared_async_client(read_connection().pinned())
    if not isinstance(client, AsyncClient):
        raise TypeError("rewarm.AsyncSandbox takes a rewarm.AsyncClient; use Sandbox with Client")
    return Backend(client)


def read_connection() -> LocalConnection:
    """Read the CLI's connection settings from REWARM_* variables, and then from REWARM_CONFIG."""
    config = {}
    if path := os.environ.get("REWARM_CONFIG", "").strip():
        table = files.read_toml(Path(path), "the config file")
        config = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
    values: dict[str, Any] = {}
    for field in dataclasses.fields(LocalConnection):
        variable = variable_name(field.name)
        text = os.environ.get(variable, "").strip() or str(config.get(field.name, "")).strip()
        if not text:
            continue
        if field.default is False:
            if text.lower() not in _BOOLEANS:
                raise SetupError(
                    f"{variable}, or {field.name} in the config, must be true or false"
                )
            values[field.name] = _BOOLEANS[text.lower()]
        else:
            values[field.name] = text if field.name in ("server", "namespace") else Path(text)
    return LocalConnection(**values)


@functools.lru_cache(maxsize=16)
def _shared_client(connection: LocalConnection, _pid: int) -> Client:
    """Return this process's client. A forked child must not use its parent's channels."""
    return Client(connection.server, **connection.options())


async def _shared_async_client(connection: LocalConnection) -> AsyncClient:
    async def close_with_loop(client: AsyncClient) -> AsyncGenerator[None, None]:
        # An event loop closes its unfinished generators as it shuts down.
        try:
            yield
        finally:
            del _async_clients[key]
            await client.close()

    key = asyncio.get_running_loop(), connection
    if key not in _async_clients:
        client = AsyncClient(connection.server, **connection.options())
        _async_clients[key] = client, close_with_loop(client)
        await anext(_async_clients[key][1])
    return _async_clients[key][0]
