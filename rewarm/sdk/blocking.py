"""The blocking classes. Each method has the signature, docstring and logic of its asyncio twin."""

import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from rewarm.sdk.backends import iterate_inline, run_inline
from rewarm.sdk.connections import connect_blocking
from rewarm.sdk.files import AsyncFiles
from rewarm.sdk.processes import AsyncProcess
from rewarm.sdk.sandbox import AsyncSandbox
from rewarm.sdk.templates import AsyncTemplate

P = ParamSpec("P")
Inner = TypeVar("Inner")
R = TypeVar("R")
T = TypeVar("T")


class _Wrapper(Generic[Inner]):
    def __init__(self, inner: Inner) -> None:
        self._inner = inner

    def __repr__(self) -> str:
        return repr(self._inner)


def _wrap(
    method: Callable[Concatenate[Inner, P], R], convert: Callable[[R], T]
) -> Callable[Concatenate[_Wrapper[Inner], P], T]:
    """Derive a blocking method: call the asyncio one, and pass its result through `convert`."""

    @functools.wraps(method)
    def call(self: _Wrapper[Inner], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return convert(method(self._inner, *args, **kwargs))

    return call


def _call(
    method: Callable[Concatenate[Inner, P], Awaitable[R]],
) -> Callable[Concatenate[_Wrapper[Inner], P], R]:
    return _wrap(method, run_inline)


def _stream(
    method: Callable[Concatenate[Inner, P], AsyncGenerator[R, None]],
) -> Callable[Concatenate[_Wrapper[Inner], P], Generator[R, None, None]]:
    return _wrap(method, iterate_inline)


def _constructor(method: Callable[P, R], convert: Callable[[R], T]) -> "staticmethod[P, T]":
    """Derive a static method from an asyncio class method, and give it the blocking backend."""

    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        kwargs["client"] = connect_blocking(kwargs.get("client"))
        return convert(method(*args, **kwargs))

    return staticmethod(call)


def _to_sandbox(call: Awaitable[AsyncSandbox]) -> "Sandbox":
    return Sandbox(run_inline(call))


def _to_sandboxes(call: Awaitable[list[AsyncSandbox]]) -> list["Sandbox"]:
    return [Sandbox(inner) for inner in run_inline(call)]


def _to_template(call: Awaitable[AsyncTemplate]) -> "Template":
    return Template(run_inline(call))


def _to_templates(call: Awaitable[list[AsyncTemplate]]) -> list["Template"]:
    return [Template(inner) for inner in run_inline(call)]


def _to_process(call: Awaitable[AsyncProcess]) -> "Process":
    return Process(run_inline(call))


class Files(_Wrapper[AsyncFiles]):
    __doc__ = AsyncFiles.__doc__

    write = _call(AsyncFiles.write)
    read = _call(AsyncFiles.read)
    read_bytes = _call(AsyncFiles.read_bytes)
    read_into = _call(AsyncFiles.read_into)
    stream = _stream(AsyncFiles.stream)
    list = _stream(AsyncFiles.list)
    stat = _call(AsyncFiles.stat)
    exists = _call(AsyncFiles.exists)
    mkdir = _call(AsyncFiles.mkdir)
    move = _call(AsyncFiles.move)
    remove = _call(AsyncFiles.remove)
    upload = _call(AsyncFiles.upload)
    download = _call(AsyncFiles.download)


class Process(_Wrapper[AsyncProcess]):
    __doc__ = AsyncProcess.__doc__

    write = _call(AsyncProcess.write)
    close_stdin = _call(AsyncProcess.close_stdin)
    output = _stream(AsyncProcess.output)
    wait = _call(AsyncProcess.wait)
    signal = _call(AsyncProcess.signal)
    kill = _call(AsyncProcess.kill)
    resize = _call(AsyncProcess.resize)

    @property
    def id(self) -> str:
        """The process's id, which is the same in every restore of its sandbox."""
        return self._inner.id

    @property
    def offset(self) -> int:
        """The number of bytes of output that `output` has passed."""
        return self._inner.offset


class Sandbox(_Wrapper[AsyncSandbox]):
    """A sandbox, safe to share between threads. A `with` block stops it, and its twins.

    >>> import rewarm
    >>> with rewarm.Sandbox.create(image="python:3.13") as box:
    ...     _ = box.files.write("/app/a.py", "print(6 * 7)")
    ...     print(box.run("python", "/app/a.py").stdout, end="")
    ...     twins = box.fork(3)
    42
    """

    create = _constructor(AsyncSandbox.create, _to_sandbox)
    from_snapshot = _constructor(AsyncSandbox.from_snapshot, _to_sandbox)
    from_template = _constructor(AsyncSandbox.from_template, _to_sandbox)
    from_id = _constructor(AsyncSandbox.from_id, _to_sandbox)
    list = _constructor(AsyncSandbox.list, _to_sandboxes)

    status = _call(AsyncSandbox.status)
    run = _call(AsyncSandbox.run)
    stream = _stream(AsyncSandbox.stream)
    start = _wrap(AsyncSandbox.start, _to_process)
    attach = _wrap(AsyncSandbox.attach, Process)
    processes = _call(AsyncSandbox.processes)
    logs = _stream(AsyncSandbox.logs)
    checkpoint = _call(AsyncSandbox.checkpoint)
    fork = _wrap(AsyncSandbox.fork, _to_sandboxes)
    suspend = _call(AsyncSandbox.suspend)
    resume = _call(AsyncSandbox.resume)
    move = _call(AsyncSandbox.move)
    url = _call(AsyncSandbox.url)
    update = _call(AsyncSandbox.update)
    stop = _call(AsyncSandbox.stop)

    @property
    def id(self) -> str:
        """The sandbox's id, which `from_id` takes."""
        return self._inner.id

    @property
    def metadata(self) -> Mapping[str, str]:
        """The metadata, as of this object's creation or its last `update`."""
        return self._inner.metadata

    @property
    def files(self) -> Files:
        """The sandbox's files."""
        return Files(self._inner.files)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        run_inline(self._inner.__aexit__())


class Template(_Wrapper[AsyncTemplate]):
    """A spec and its set-up, which Rewarm keeps ready to start warm on every worker of its pool.

    >>> import rewarm
    >>> py = rewarm.Template.apply("py", image="python:3.13", setup=["echo 42 > /answer"])
    >>> with rewarm.Sandbox.from_template(py) as box:
    ...     box.files.read("/answer")
    '42\\n'
    >>> py.delete()
    """

    apply = _constructor(AsyncTemplate.apply, _to_template)
    from_id = _constructor(AsyncTemplate.from_id, _to_template)
    list = _constructor(AsyncTemplate.list, _to_templates)

    status = _call(AsyncTemplate.status)
    wait_ready = _call(AsyncTemplate.wait_ready)
    delete = _call(AsyncTemplate.delete)

    @property
    def id(self) -> str:
        """The template's id, which `from_id` and `Sandbox.from_template` take."""
        return self._inner.id
