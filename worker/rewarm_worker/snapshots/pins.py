"""Keeps objects that snapshots share for as long as one of them has a pin.

PREFIX/copies/COPY/...     the objects
       pins/COPY/UPLOAD    one for each upload that needs the copy
       deleted/COPY        the copy takes no new pins, and is deleted with its last one

A writer stores its pin and then looks for the marker. A deleter stores the marker and then lists
the pins. So at least one sees the other. A writer that sees the marker stores its own copy.
Nothing here asks Redis, whose loss would make every copy look unused.
"""

from collections.abc import Awaitable, Callable

from rewarm_worker.snapshots.object_store import ObjectStore


class SharedCopy:
    """One set of objects. Its id is that of the upload that wrote it, so it is never reused."""

    def __init__(self, store: ObjectStore, prefix: str, copy_id: str) -> None:
        self.folder = f"{prefix}/copies/{copy_id}"
        self._store = store
        self._id = copy_id
        self._pins = f"{prefix}/pins/{copy_id}"
        self._marker = f"{prefix}/deleted/{copy_id}"

    async def pin_new(self) -> None:
        """Pin the copy for the upload that writes it."""
        await self._store.put(f"{self._pins}/{self._id}")

    async def try_pin(self, upload_id: str, is_complete: Callable[[], Awaitable[bool]]) -> bool:
        """Pin the copy and return True, unless it is incomplete or is being deleted."""
        await self._store.put(f"{self._pins}/{upload_id}")
        # Check the marker first, since a deleter removes it after the objects.
        if not await self.is_retired() and await is_complete():
            return True
        await self.unpin(upload_id)
        return False

    async def unpin(self, upload_id: str) -> None:
        """Remove any pin of this upload, and delete the copy if it has no other. Safe to repeat."""
        await self._store.delete(f"{self._pins}/{upload_id}")
        if not await self._is_pinned():
            await self.retire()

    async def retire(self) -> None:
        """Refuse new pins, and delete the copy unless it still has one."""
        await self._store.put(self._marker)
        await self.finish_deletion()

    async def is_retired(self) -> bool:
        return await self._store.has(self._marker)

    async def finish_deletion(self) -> None:
        """Delete a copy that has been marked, unless it still has a pin."""
        if not await self._is_pinned():
            await self._store.delete_all(self.folder)
            await self._store.delete(self._marker)

    async def _is_pinned(self) -> bool:
        return await anext(self._store.list(self._pins), None) is not None
