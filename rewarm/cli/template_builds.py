"""Shows a template's builds while `template apply` waits for them."""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Iterator

from rewarm import v1 as pb
from rewarm._values import templates
from rewarm._values.sandboxes import output_length
from rewarm.cli import output
from rewarm.client.clients import Client
from rewarm.errors import RewarmError

_POLL_SECONDS, _LAST_OUTPUT_SECONDS = 0.2, 5


def wait(client: Client, first: pb.Template) -> pb.Template:
    """Return the template once every worker is ready. Raise if a build fails."""
    try:
        # Retry, since the builds continue when a replica stops.
        return _show_builds(client.with_options(retry=True), first)
    except KeyboardInterrupt:
        output.warn(f"The builds continue; `rewarm template get {first.template_id}` shows them.")
        raise


def _show_builds(client: Client, first: pb.Template) -> pb.Template:
    template, shown, follower = first, set[str](), None
    while not templates.is_settled(template, first):
        if follower and _is_abandoned(template, follower.sandbox_id):
            follower.finish()
            follower = None
        for line in _describe(template):
            if line not in shown:
                shown.add(line)
                output.warn(f"{template.template_id}: {line}")
        if follower is None and (building := _find_building(template)):
            follower = LogFollower(client, building.snapshot_id)
        time.sleep(_POLL_SECONDS)
        template = client.get_template(template_id=template.template_id).template
    if follower:
        follower.finish()
    if failed := templates.find_failed(template):
        if not (follower and follower.is_complete and follower.sandbox_id == failed.snapshot_id):
            for line in failed.output.splitlines():
                output.warn(line.expandtabs())
        raise templates.build_error(template, failed)
    return template


def _is_abandoned(template: pb.Template, snapshot_id: str) -> bool:
    """Return whether the server has abandoned this build, and will start another in its place."""
    states = (it.state for it in template.variants if it.snapshot_id == snapshot_id)
    return next(states, pb.VARIANT_STATE_PENDING) == pb.VARIANT_STATE_PENDING


def _find_building(template: pb.Template) -> pb.Variant | None:
    variants = (variant for variant in template.variants if variant.version == template.version)
    return next((it for it in variants if it.state == pb.VARIANT_STATE_BUILDING), None)


def _describe(template: pb.Template) -> Iterator[str]:
    for variant in (it for it in template.variants if it.version == template.version):
        if variant.state == pb.VARIANT_STATE_BUILDING:
            yield f"building version {variant.version} on {variant.worker_id}"
        elif variant.state == pb.VARIANT_STATE_PENDING:
            yield f"the build for runtime {variant.runtime_id} waits: {variant.error}"
    if not template.worker_count:
        yield from (f"waits: {warning}" for warning in template.warnings)
    if template.ready_worker_count:
        # Whole tenths keep this to a few lines, however large the pool is.
        tenths = template.ready_worker_count * 10 // template.worker_count
        yield f"ready on {10 * tenths}% of its workers"


class LogFollower:
    """Prints a build's output on standard error, so that a pipe carries only the result.

    If the stream breaks, as when a replica or the worker restarts, it resumes where it was.
    """

    def __init__(self, client: Client, sandbox_id: str) -> None:
        self.sandbox_id, self.is_complete = sandbox_id, False
        self._client = client.with_options(timeout=math.inf)
        self._printed_bytes, self._is_mid_line = 0, False
        self._is_finished = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        self._is_finished.set()
        self._thread.join(_LAST_OUTPUT_SECONDS)

    def _follow(self) -> None:
        is_last_attempt = False
        while not (self.is_complete or is_last_attempt):
            is_last_attempt = self._is_finished.wait(_POLL_SECONDS)
            # The build's sandbox may not exist yet, or be out of reach for a while.
            with contextlib.suppress(RewarmError):
                self._print_log()
                self.is_complete = True
        self._end_line()

    def _print_log(self) -> None:
        offset = 0
        for piece in self._client.stream_logs(sandbox_id=self.sandbox_id, follow=True):
            content = piece.stdout + piece.stderr
            offset += output_length(piece)
            if (new_bytes := offset - self._printed_bytes) <= 0:
                continue
            self._printed_bytes = offset
            if content:
                sys.stderr.buffer.write(content[-new_bytes:])
                sys.stderr.flush()
                self._is_mid_line = not content.endswith(b"\n")
            else:
                self._end_line()
                output.warn_of_lost_output(new_bytes)

    def _end_line(self) -> None:
        if self._is_mid_line:
            self._is_mid_line = False
            output.warn("")
