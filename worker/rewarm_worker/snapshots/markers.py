"""Markers in a snapshot store, which keep what was deleted from coming back after Redis is lost.

NAMESPACE/.deleted/SNAPSHOT_ID/DIGEST    the snapshot has been deleted
NAMESPACE/.abandoned/UPLOAD              the upload is abandoned; its Upload, once that is certain
"""

import time
from collections.abc import AsyncIterator

from rewarm._host.locations import Location
from rewarm_worker.snapshots.object_store import ObjectStore

RETENTION_SECONDS = 7 * 86_400


def deleted_key(location: Location) -> str:
    return f"{location.namespace}/.deleted/{location.snapshot_id}/{location.digest}"


def abandoned_key(namespace: str, upload_id: str) -> str:
    return f"{namespace}/.abandoned/{upload_id}"


async def list_deleted(store: ObjectStore, url: str, namespace: str) -> AsyncIterator[Location]:
    """Yield the location of each deleted snapshot, with `url` as its store URL."""
    async for name, _ in store.list(f"{namespace}/.deleted"):
        snapshot_id, _, digest = name.rpartition("/")
        yield Location(url, namespace, snapshot_id, digest)


async def list_expired(store: ObjectStore, prefix: str) -> list[str]:
    oldest = time.time() - RETENTION_SECONDS
    return [name async for name, written in store.list(prefix) if written < oldest]


async def expire(store: ObjectStore, namespace: str) -> None:
    """Delete the old markers of deleted snapshots."""
    for name in await list_expired(store, prefix := f"{namespace}/.deleted"):
        # A snapshot's marker stays for as long as any of its files does.
        if await anext(store.list(f"{namespace}/{name}"), None) is None:
            await store.delete(f"{prefix}/{name}")
