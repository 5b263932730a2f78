"""Keeps templates warm, on the leader: builds variants, has them fetched, and cleans up."""

import secrets
import time
from functools import partial
from itertools import islice
from random import random

from pyroaring import BitMap

from rewarm import v1 as pb
from rewarm_server.controllers.attempts import Attempts, Rotation
from rewarm_server.fleet import keys
from rewarm_server.fleet.state import Fleet
from rewarm_server.operations import builds, templates
from rewarm_server.operations.context import Namespace
from rewarm_server.store.edit import Edit
from rewarm_server.templates import copies, prefetches, rollout, versions
from rewarm_server.time_slicing import TimeSlicer

INTERVAL = 0.25
MAX_BUILDS, BUILDS_PER_WORKER, MAX_PREFETCHES = 64, 2, 32
_MAX_CALLS, _RETRY_SECONDS = 32, 2.0
# A pass visits the templates that have changed, and this many other ones and deleted ones.
_VISITS_PER_PASS, _DELETED_PER_PASS = 50, 10
# A pass considers more workers than it can call, since some are busy or wait for a retry.
_PREFETCH_CHOICES = 8 * MAX_PREFETCHES
# Each worker is asked again at this interval, since its caches may have evicted a variant.
_REFRESH_SECONDS = 300


class TemplateController:
    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._mirror = namespace.mirror
        self._builds = Attempts(MAX_BUILDS, _RETRY_SECONDS, per_worker=BUILDS_PER_WORKER)
        self._prefetches = Attempts(MAX_PREFETCHES, _RETRY_SECONDS)
        self._saves = Attempts(_MAX_CALLS, _RETRY_SECONDS)
        self._clean_ups = Attempts(_MAX_CALLS, _RETRY_SECONDS)
        self._existing = Rotation(lambda: self._mirror.view.templates.by_id)
        self._deleted = Rotation(lambda: self._mirror.view.templates.deleted)
        self._stale, self._refresh_time = BitMap(), 0.0

    async def reconcile(self) -> None:
        table, slicer = (await self._mirror.recent()).templates, TimeSlicer()
        due, table.changed_ids = table.changed_ids, set()
        due.update(islice(self._existing.take(), _VISITS_PER_PASS))
        due.update(islice(self._deleted.take(), _DELETED_PER_PASS))
        for template_id in due:
            await self._visit(template_id)
            await slicer.pause()
        self._start_clean_ups(self._mirror.view)
        self._start_prefetches(self._mirror.view)
        await self._refresh_prefetches(self._mirror.view)

    async def close(self) -> None:
        for attempts in (self._builds, self._prefetches, self._saves, self._clean_ups):
            await attempts.close()

    async def _visit(self, template_id: str) -> None:
        fleet, namespace = self._mirror.view, self._namespace
        if (template := fleet.templates.get(template_id)) is None:
            return
        if copies.list_due(fleet, template):
            self._saves.start(template_id, partial(templates.save, namespace, template_id))
        for variant in (entry.variant for entry in template.record.variants):
            if variant.state == pb.VARIANT_STATE_BUILDING:
                build = partial(builds.build, namespace, variant.snapshot_id)
                self._builds.start(variant.snapshot_id, build, variant.worker_id)
        if not template.is_deleted:
            now, new_token = self._mirror.now(), partial(secrets.token_hex, 4)
            if edit := rollout.reconcile(fleet, template, now, random(), new_token):
                await self._mirror.submit(edit.read(keys.LEADER).essential())

    def _start_clean_ups(self, fleet: Fleet) -> None:
        for snapshot_id in versions.find_due_clean_ups(fleet, self._mirror.now()):
            if self._clean_ups.is_full:
                break
            clean_up = partial(builds.clean_up, self._namespace, snapshot_id)
            self._clean_ups.start(snapshot_id, clean_up)

    def _start_prefetches(self, fleet: Fleet) -> None:
        wanted, namespace = prefetches.list_wanted(fleet), self._namespace
        for worker in prefetches.choose_due(
            fleet, wanted, self._stale, _PREFETCH_CHOICES, random()
        ):
            if self._prefetches.is_full:
                break
            if self._prefetches.is_ready(worker.id):
                request = prefetches.build_request(fleet, wanted, worker, namespace.name)
                prefetch = partial(templates.prefetch, namespace, worker, request)
                self._prefetches.start(worker.id, prefetch)
                self._stale.discard(fleet.workers.slots[worker.id])

    async def _refresh_prefetches(self, fleet: Fleet) -> None:
        """Periodically mark every worker for another call, and delete departed workers' records."""
        if time.monotonic() < self._refresh_time:
            return
        self._refresh_time = time.monotonic() + _REFRESH_SECONDS
        self._stale = fleet.workers.slots_of(fleet.prefetches.records)
        edit = Edit()
        for worker_id in islice(fleet.prefetches.records.keys() - fleet.workers.slots.keys(), 1000):
            edit.delete(keys.PREFETCHES + worker_id)
        if edit.writes:
            await self._mirror.submit(edit.essential())
