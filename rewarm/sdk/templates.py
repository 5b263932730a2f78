"""A template as an object. `blocking` derives `rewarm.Template` from this class."""

import builtins
import math
import time
from collections.abc import Iterable, Sequence
from typing import Self, Unpack, cast

from rewarm import v1 as pb
from rewarm._values import templates
from rewarm._values.messages import build
from rewarm.client.clients import AsyncClient, Client
from rewarm.errors import DeadlineExceeded
from rewarm.sdk.arguments import AnyPath, to_duration, to_strings
from rewarm.sdk.backends import Backend
from rewarm.sdk.connections import connect
from rewarm.sdk.options import (
    LaunchOptions,
    SandboxClass,
    SpecOptions,
    check_keywords,
    fill_spec,
    to_launch_request,
)

_POLL_SECONDS = 0.2


class AsyncTemplate:
    """A template, for asyncio. It has the methods of `Template`."""

    def __init__(self, backend: Backend, template_id: str) -> None:
        self._backend, self._client = backend, backend.client
        self.id = template_id

    def __repr__(self) -> str:
        return f"<template {self.id}>"

    @classmethod
    async def apply(
        cls,
        template_id: str,
        /,
        *command: AnyPath,
        image: str = "",
        rootfs: AnyPath = "",
        setup: Iterable[str] = (),
        ready_command: Sequence[AnyPath] = (),
        ready_timeout: float | None = None,
        standby_count: int = 0,
        working_dir: AnyPath = "",
        network: bool = False,
        ports: Iterable[int] = (),
        on_restore: Sequence[AnyPath] = (),
        sandbox_class: SandboxClass | None = None,
        rebuild: bool = False,
        wait: bool = True,
        **options: Unpack[SpecOptions],
    ) -> Self:
        """Create or replace a template. Unless something has changed, nothing is built again.

        The arguments mean what they do in `Sandbox.create`, so without a command the template runs
        none, not even the image's own. But `env` is stored, so it must not hold a secret.

        Args:
            setup: Shell lines to run before the command starts.
            ready_command: A program and its arguments, which succeeds once the command is ready.
            ready_timeout: The seconds for which that may keep failing. Default: 60.
            standby_count: The number of sandboxes to keep restored and frozen, for faster starts.
            rebuild: Build a new version even if nothing has changed.
            wait: Call `wait_ready` before returning.
        """
        check_keywords(options, SpecOptions)
        request = to_launch_request(cast(LaunchOptions, options))
        fill_spec(
            request.spec,
            command,
            image=image,
            rootfs=rootfs,
            sandbox_class=sandbox_class,
            working_dir=working_dir,
            network=network,
            ports=ports,
            on_restore=on_restore,
        )
        template = build(
            pb.Template,
            template_id=template_id,
            spec=request.spec,
            setup=to_strings("setup", setup),
            ready_command=to_strings("ready_command", ready_command),
            ready_timeout=to_duration("ready_timeout", ready_timeout),
            pool=request.pool,
            standby_count=standby_count,
        )
        applied = cls(await connect(options.get("client")), template_id)
        response = await applied._client.apply_template(template=template, rebuild=rebuild)
        if wait:
            await applied._wait(response.template, math.inf)
        return applied

    @classmethod
    async def from_id(cls, template_id: str, *, client: Client | AsyncClient | None = None) -> Self:
        """Return an existing template. Raise `NotFound` if the id is unknown."""
        template = cls(await connect(client), template_id)
        await template.status()
        return template

    @classmethod
    async def list(cls, *, client: Client | AsyncClient | None = None) -> builtins.list[Self]:
        """Return all templates, sorted by id."""
        backend = await connect(client)
        listed = backend.client.iter_templates(page_size=1000)
        return [cls(backend, template.template_id) async for template in listed]

    async def status(self) -> pb.Template:
        """Fetch the template's version, variants and counts of workers."""
        return (await self._client.get_template(template_id=self.id)).template

    async def wait_ready(self, seconds: float | None = None) -> pb.Template:
        """Wait until every worker of the pool can start the template warm. An empty pool is ready.

        Raises `FailedPrecondition`, with the build's output, if a build fails, and
        `DeadlineExceeded` after `seconds`. The builds go on either way.
        """
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        return await self._wait(await self.status(), deadline)

    async def _wait(self, first: pb.Template, deadline: float) -> pb.Template:
        template = first
        while not templates.is_settled(template, first):
            if time.monotonic() >= deadline:
                ready = f"{template.ready_worker_count} of {template.worker_count} workers"
                raise DeadlineExceeded("DEADLINE_EXCEEDED", f"{self!r} is ready on only {ready}")
            await self._backend.sleep(_POLL_SECONDS)
            template = await self.status()
        if failed := templates.find_failed(template):
            error = templates.build_error(template, failed)
            error.add_note(failed.output)
            raise error
        return template

    async def delete(self) -> None:
        """Delete the template and its variants. Its sandboxes keep running."""
        await self._client.delete_template(template_id=self.id)
