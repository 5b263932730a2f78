"""A sandbox as an object. `blocking` derives `rewarm.Sandbox` from this class."""

import builtins
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from typing import Any, Self, Unpack, cast

from rewarm import v1 as pb
from rewarm._values import urls
from rewarm._values.ids import new_id
from rewarm._values.messages import build
from rewarm._values.sandboxes import check_uid
from rewarm.client.clients import AsyncClient, Client
from rewarm.sdk import launches, output
from rewarm.sdk.arguments import AnyPath, to_command, to_duration, to_path, to_user
from rewarm.sdk.backends import Backend
from rewarm.sdk.connections import connect
from rewarm.sdk.data import Data
from rewarm.sdk.files import MAX_BYTES, AsyncFiles
from rewarm.sdk.options import (
    LaunchOptions,
    LifecycleOptions,
    ProcessOptions,
    SandboxClass,
    UpdateOptions,
    check_keywords,
    fill_spec,
    to_launch_request,
    to_update_request,
)
from rewarm.sdk.output import Output, Result
from rewarm.sdk.processes import AsyncProcess, execute
from rewarm.sdk.references import HasId, refer_to

MAX_TWINS = 100


class AsyncSandbox:
    """A sandbox, for asyncio. It has the methods of `Sandbox`, whose examples omit the `await`.

    >>> import asyncio, rewarm
    >>> async def main():
    ...     async with await rewarm.AsyncSandbox.create(image="python:3.13") as box:
    ...         await box.files.write("/app/a.py", "print(6 * 7)")
    ...         return (await box.run("python", "/app/a.py")).stdout
    >>> asyncio.run(main())
    '42\\n'
    """

    def __init__(self, backend: Backend, sandbox: pb.Sandbox) -> None:
        self._backend, self._client = backend, backend.client
        self._ref = refer_to(sandbox)
        self._constraints = sandbox.constraints
        self._twins: builtins.list[AsyncSandbox] = []
        self.id = sandbox.sandbox_id
        """The sandbox's id, which `from_id` takes."""
        self.metadata: Mapping[str, str] = dict(sandbox.metadata)
        """The metadata, as of this object's creation or its last `update`."""
        self.files = AsyncFiles(backend, self._ref)
        """The sandbox's files."""

    def __repr__(self) -> str:
        return f"<sandbox {self.id}>"

    @classmethod
    async def create(
        cls,
        *command: AnyPath,
        image: str = "",
        rootfs: AnyPath = "",
        working_dir: AnyPath = "",
        network: bool = False,
        ports: Iterable[int] = (),
        on_restore: Sequence[AnyPath] = (),
        sandbox_class: SandboxClass | None = None,
        **options: Unpack[LaunchOptions],
    ) -> Self:
        """Start a sandbox from an OCI image, or from a folder on the worker.

        With a command, the sandbox ends when that exits. Without one it runs nothing, not even the
        image's own command, and stays up until it is stopped. An interrupted call stops it.
        `timeout` limits the sandbox's life, not this call.

        >>> with rewarm.Sandbox.create(image="python:3.13", memory="1Gi", timeout=600) as box:
        ...     box.run("python", "-c", "print(6 * 7)").stdout
        '42\\n'

        Args:
            sandbox_class: How the sandbox is isolated. Default: gvisor.
            network: Give the sandbox access to the public internet.
            ports: TCP ports to publish. `status` has their addresses.
            on_restore: A program and its arguments, to run after each restore and in each twin.
            options: `env`, `cpu`, `memory`, `gpus`, `metadata`, `timeout`, `pool`, `client` and
                others. `rewarm.sdk.options.LaunchOptions` describes them all.
        """
        request = to_launch_request(options)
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
        return await cls._launch(request, options)

    @classmethod
    async def from_snapshot(
        cls,
        snapshot: str | pb.Snapshot,
        *,
        allow_cold_start: bool = False,
        **options: Unpack[LaunchOptions],
    ) -> Self:
        """Restore a snapshot, with its memory, processes and files as they were.

        >>> _ = box.files.write("/tmp/note", "still here")
        >>> with rewarm.Sandbox.from_snapshot(box.checkpoint(ttl=3600)) as restored:
        ...     restored.files.read("/tmp/note")
        'still here'
        """
        snapshot_id = snapshot.snapshot_id if isinstance(snapshot, pb.Snapshot) else snapshot
        request = to_launch_request(
            options, snapshot_id=snapshot_id, allow_cold_start=allow_cold_start
        )
        return await cls._launch(request, options)

    @classmethod
    async def from_template(
        cls,
        template: str | HasId,
        *,
        allow_cold_start: bool = False,
        **options: Unpack[LaunchOptions],
    ) -> Self:
        """Start warm from a `Template`, or from the one with this id.

        If no worker has the template ready, `allow_cold_start` starts cold and runs its set-up.
        `Template` has an example.
        """
        template_id = template.id if isinstance(template, HasId) else template
        request = to_launch_request(
            options, template_id=template_id, allow_cold_start=allow_cold_start
        )
        return await cls._launch(request, options)

    @classmethod
    async def from_id(cls, sandbox_id: str, *, client: Client | AsyncClient | None = None) -> Self:
        """Return an existing sandbox. Raise `NotFound` if the id is unknown.

        >>> rewarm.Sandbox.from_id(box.id).run("echo", "found").stdout
        'found\\n'
        """
        backend = await connect(client)
        return cls(backend, (await backend.client.get_sandbox(sandbox_id=sandbox_id)).sandbox)

    @classmethod
    async def list(
        cls,
        *,
        metadata: Mapping[str, str] | None = None,
        include_ended: bool = False,
        client: Client | AsyncClient | None = None,
    ) -> builtins.list[Self]:
        """Return the sandboxes that have all of this metadata, sorted by id.

        >>> _ = box.update(metadata={"user": "ada"})
        >>> [found.id for found in rewarm.Sandbox.list(metadata={"user": "ada"})] == [box.id]
        True
        """
        backend = await connect(client)
        sandboxes = backend.client.iter_sandboxes(
            metadata=metadata, include_ended=include_ended, page_size=1000
        )
        return [cls(backend, sandbox) async for sandbox in sandboxes]

    async def status(self) -> pb.Sandbox:
        """Fetch the sandbox's state, worker, endpoints and exit code."""
        response = await self._client.get_sandbox(sandbox_id=self.id)
        check_uid(response.sandbox, self._ref["sandbox_uid"])
        return response.sandbox

    async def run(
        self,
        *command: AnyPath,
        stdin: Data | None = None,
        check: bool = False,
        max_output_bytes: int = MAX_BYTES,
        **options: Unpack[ProcessOptions],
    ) -> Result:
        """Run a program, with no shell, and return its output. An interrupted call kills it.

        Raises `CommandTimedOut` at the timeout, `ResourceExhausted` beyond `max_output_bytes`,
        and with `check`, `CommandFailed` unless the exit code is 0.

        >>> box.run("sh", "-c", "tr a-z A-Z; exit $CODE", stdin="warm", env={"CODE": "3"})
        Result(exit_code=3, stdout_bytes=b'WARM', stderr_bytes=b'')
        """
        request = build(pb.ExecSandboxRequest, **self._process_fields(command, options))
        responses = execute(self._backend, request, stdin)
        return await output.collect(responses, request.command[0], max_output_bytes, check)

    def stream(
        self, *command: AnyPath, stdin: Data | None = None, **options: Unpack[ProcessOptions]
    ) -> AsyncGenerator[Output, None]:
        """Run a program, and yield its output as it comes. Closing the generator kills it.

        >>> *chunks, last = box.stream("seq", "3")
        >>> "".join(chunk.stdout for chunk in chunks), last.exit_code
        ('1\\n2\\n3\\n', 0)
        """
        request = build(pb.ExecSandboxRequest, **self._process_fields(command, options))
        return output.decode(execute(self._backend, request, stdin))

    async def start(
        self,
        *command: AnyPath,
        tty: bool | tuple[int, int] = False,
        **options: Unpack[ProcessOptions],
    ) -> AsyncProcess:
        """Start a process that outlives this program, a suspend, a move and a restore.

        `tty` gives it a terminal: True for 24 rows and 80 columns, or (rows, columns). `Process`
        has an example.
        """
        request = build(pb.StartProcessRequest, **self._process_fields(command, options))
        if tty:
            request.tty.rows, request.tty.columns = (24, 80) if tty is True else tty
        return self.attach((await self._client.start_process(request)).process.process_id)

    def attach(self, process_id: str, *, offset: int = 0) -> AsyncProcess:
        """Return a process of this sandbox, or of the one that it was restored from.

        Pass an earlier handle's `offset` to skip the output that it has read.

        >>> process_id = box.start("sh", "-c", "exit 3").id
        >>> box.attach(process_id).wait()
        3
        """
        return AsyncProcess(self._backend, self.id, process_id, offset)

    async def processes(self) -> builtins.list[pb.Process]:
        """List the running commands, and those that ended most recently, oldest first."""
        return [*(await self._client.list_processes(**self._ref)).processes]

    def logs(self, *, follow: bool = False, previous: int = 0) -> AsyncGenerator[Output, None]:
        """Yield the main command's output. `previous=1` reads the id's previous sandbox."""
        request = build(pb.StreamLogsRequest, **self._ref, follow=follow, previous=previous)
        return output.decode(self._client.stream_logs(request))

    async def checkpoint(
        self,
        snapshot_id: str = "",
        *,
        leave_running: bool = False,
        ttl: float | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> pb.Snapshot:
        """Take a snapshot, which is kept for `ttl` seconds or for ever.

        The sandbox ends once the snapshot is stored, unless `leave_running` is set. `from_snapshot`
        has an example.
        """
        response = await self._client.checkpoint_sandbox(
            **self._ref,
            snapshot_id=snapshot_id or new_id(self.id),
            leave_running=leave_running,
            ttl=to_duration("ttl", ttl),
            labels=labels,
        )
        return response.snapshot

    async def fork(
        self,
        count: int = 1,
        *,
        env: Mapping[str, str] | Sequence[Mapping[str, str]] | None = None,
        metadata: Mapping[str, str] | None = None,
        detach: bool = False,
        **lifecycle: Unpack[LifecycleOptions],
    ) -> builtins.list["AsyncSandbox"]:
        """Start up to 100 twins of this sandbox, which keeps running. All start, or none does.

        >>> twins = box.fork(2, env=[{"SHARD": "0"}, {"SHARD": "1"}])
        >>> [twin.run("sh", "-c", "echo $SHARD").stdout for twin in twins]
        ['0\\n', '1\\n']

        Args:
            env: Variables for new processes: one mapping for all twins, or one for each.
            metadata: Metadata to add to this sandbox's, which the twins inherit.
            detach: Keep the twins running after this sandbox's `with` block, which stops them
                otherwise.
            lifecycle: The twins' timeouts. They inherit none.
        """
        check_keywords(lifecycle, LifecycleOptions)
        if not 1 <= count <= MAX_TWINS:
            raise ValueError(f"count must be from 1 to {MAX_TWINS}, not {count}")
        envs = env if isinstance(env, Sequence) else [env or {}] * count
        if len(envs) != count:
            raise ValueError(
                f"env must have one mapping for each of {count} twins, not {len(envs)}"
            )
        shared = LaunchOptions(
            metadata={**self.metadata, **(metadata or {})},
            pool=self._constraints.pool,
            labels=dict(self._constraints.labels),
        )
        shared.update(cast(LaunchOptions, lifecycle))
        requests = [to_launch_request(shared | {"env": own_env}) for own_env in envs]
        started = await launches.fork(self._backend, self._ref, requests)
        twins = [AsyncSandbox(self._backend, twin) for twin in started]
        if not detach:
            self._twins += twins
        return twins

    async def suspend(self) -> pb.Sandbox:
        """Save the sandbox and free its capacity. The next process or file call resumes it.

        >>> _ = box.files.write("/tmp/note", "still here")
        >>> box.suspend().state == rewarm.v1.SANDBOX_STATE_SUSPENDED
        True
        >>> box.files.read("/tmp/note")
        'still here'
        """
        return (await self._client.suspend_sandbox(**self._ref)).sandbox

    async def resume(self, *, force: bool = False) -> pb.Sandbox:
        """Resume the sandbox if it is suspended. While no worker can take it, this waits.

        `force` overrides another launch's claim on it. Unless that launch's host is dead, the
        sandbox may then run twice.
        """
        return (await self._client.resume_sandbox(**self._ref, force=force)).sandbox

    async def move(self, worker_id: str = "") -> pb.Sandbox:
        """Move the sandbox to this worker, or any other. If that fails, it stays where it was."""
        return (await self._client.move_sandbox(**self._ref, worker_id=worker_id)).sandbox

    async def url(self, port: int, path: str = "/") -> str:
        """Return a URL that reaches this port through the gateway, and wakes the sandbox.

        Its query holds the access token, so treat it as a secret. It lasts until the sandbox ends.

        >>> box.url(8000, "/docs?page=2").partition("/docs")[2][:28]
        '?page=2&rewarm_access_token='
        """
        response = await self._client.get_sandbox_url(**self._ref, port=port)
        return urls.with_token(response.url, path, response.access_token)

    async def update(self, **options: Unpack[UpdateOptions]) -> pb.Sandbox:
        """Change the given settings, without resuming the sandbox. None removes a setting.

        >>> box.update(timeout=3600, idle_timeout=300).lifecycle.timeout.seconds
        3600
        >>> box.update(timeout=None).lifecycle.idle_timeout.seconds
        300
        """
        sandbox = (await self._client.update_sandbox(to_update_request(self._ref, options))).sandbox
        self.metadata = dict(sandbox.metadata)
        return sandbox

    async def stop(self, grace_period: float | None = None) -> None:
        """Stop the sandbox with SIGTERM, and SIGKILL after `grace_period`, by default 10 s."""
        grace = to_duration("grace_period", grace_period)
        await self._client.stop_sandbox(**self._ref, grace_period=grace)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        """Stop the sandbox, its twins and theirs."""
        family = [self]
        for member in family:
            family.extend(member._twins)
        for error in await launches.run_all(self._backend, (box.stop() for box in family)):
            raise error

    @classmethod
    async def _launch(cls, request: pb.CreateSandboxRequest, options: LaunchOptions) -> Self:
        backend = await connect(options.get("client"))
        (sandbox,) = await launches.launch(backend, [request])
        return cls(backend, sandbox)

    def _process_fields(
        self, command: Sequence[AnyPath], options: ProcessOptions
    ) -> dict[str, Any]:
        check_keywords(options, ProcessOptions)
        if not command:
            raise TypeError('pass the program and its arguments as strings, as in run("ls", "-l")')
        return {
            **self._ref,
            "command": to_command(command),
            "env": options.get("env"),
            "working_dir": to_path("working_dir", options.get("working_dir", "")),
            "user": to_user(options.get("user")),
            "timeout": to_duration("timeout", options.get("timeout")),
        }
