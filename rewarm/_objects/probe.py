"""Checks that a snapshot store allows everything that a worker does there."""

import contextlib
import secrets

from rewarm._objects.backend import Backend, BackendError, watch_progress

_NAME = ".rewarm-probe"


class ReadOnlyError(BackendError):
    """The snapshot store serves restores, but a write or a deletion there has failed."""


def new_probe_key() -> str:
    """Return a key that no other probe uses. Reuse it, since a failed probe may leave it behind."""
    return f"{_NAME}-{secrets.token_hex(8)}"


async def check_access(backend: Backend, key: str) -> None:
    """Write, read, list and delete a small object. Raise BackendError, naming the failed step."""
    step, content = "write", secrets.token_bytes(16)
    try:
        async with watch_progress():
            await backend.put(key, content)
            step, found = "read", b""
            with contextlib.suppress(FileNotFoundError):
                found = b"".join([piece async for piece in backend.read(key)])
            if found != content:
                raise BackendError("it did not return what was just written", is_refusal=True)
            step = "list"
            async for _ in backend.list(key):
                pass
            step = "delete"
            await backend.delete(key)
            if await backend.size(key) is not None:
                raise BackendError("the object is still there", is_refusal=True)
    except BackendError as error:
        is_readable = step == "delete" or (step == "write" and await _is_readable(backend, key))
        # Even a write that has failed may have left the object.
        if error.is_refusal or is_readable:
            with contextlib.suppress(BackendError):
                async with watch_progress():
                    await backend.delete(key)
        kind = ReadOnlyError if is_readable else BackendError
        raise kind(f"cannot {step} there: {error}", is_refusal=error.is_refusal) from None


async def _is_readable(backend: Backend, key: str) -> bool:
    try:
        async with watch_progress():
            await backend.size(key)
            await anext(backend.list(key), None)
    except BackendError:
        return False
    return True
