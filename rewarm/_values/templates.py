"""What the server, the worker, the CLI and the SDK must agree on about a template."""

from rewarm import v1 as pb
from rewarm._values.times import seconds
from rewarm.errors import Aborted, FailedPrecondition

SETUP_SECONDS, DEFAULT_READY_SECONDS = 3600, 60


def ready_seconds(template: pb.Template) -> float:
    return seconds(template.ready_timeout) or DEFAULT_READY_SECONDS


def find_failed(template: pb.Template) -> pb.Variant | None:
    """Return a variant of the template's newest version whose build has failed, if any."""
    variants = (variant for variant in template.variants if variant.version == template.version)
    return next((it for it in variants if it.state == pb.VARIANT_STATE_FAILED), None)


def build_error(template: pb.Template, failed: pb.Variant) -> FailedPrecondition:
    message = f'version {failed.version} of template "{template.template_id}" did not build'
    states = {it.state for it in template.variants if it.version == template.version}
    if states != {pb.VARIANT_STATE_FAILED}:
        # Its other builds can still make this version take over.
        message += f" for runtime {failed.runtime_id}"
    elif template.serving_version != template.version:
        message += f", so version {template.serving_version} still serves"
    return FailedPrecondition("BUILD_FAILED", f"{message}: {failed.error}")


def is_settled(template: pb.Template, first: pb.Template) -> bool:
    """Return whether a wait is over: every worker is ready, or a build has failed.

    `first` is the template when the wait began. Raise if it has been applied again since. If all of
    its workers have gone since, as after a drain or a loss of Redis, the wait continues.
    """
    if template.version != first.version:
        message = f'template "{template.template_id}" has been applied again meanwhile'
        raise Aborted("TEMPLATE_CHANGED", f"{message}, as version {template.version}")
    if first.worker_count and not template.worker_count:
        return False
    return template.ready_worker_count == template.worker_count or bool(find_failed(template))
