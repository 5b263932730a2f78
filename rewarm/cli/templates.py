"""rewarm template"""

from __future__ import annotations

from typing import Annotated

from cyclopts import Parameter

from rewarm._app.flags import Count, Seconds
from rewarm._setup_errors import UsageError
from rewarm._values import units
from rewarm._values.text import format_enum
from rewarm.cli import inputs, output
from rewarm.cli.common import Common, noun
from rewarm.cli.lazy import errors, pb
from rewarm.cli.listing import PAGE_SIZE, ListFlags, Listing
from rewarm.cli.output import Cell, Styled
from rewarm.cli.sandbox_flags import EgressFlags, EnvFlags, ResourceFlags, SpecFlags

app = noun("template")
_STYLES: dict[str, output.Style] = {"ready": "good", "failed": "bad", "pending": "warning"}


@app.command(usage="rewarm template apply [OPTIONS] [TEMPLATE_ID] [-- COMMAND...]")
def apply(
    template_id: str = "",
    /,
    *command: str,
    file: Annotated[inputs.InputFile | None, Parameter(alias="-f")] = None,
    spec: SpecFlags = SpecFlags(),
    setup: tuple[str, ...] = (),
    ready: str = "",
    ready_timeout: Seconds | None = None,
    pool: str = "",
    standby_count: Count | None = None,
    variables: EnvFlags = EnvFlags(),
    resources: ResourceFlags = ResourceFlags(),
    egress: EgressFlags = EgressFlags(),
    rebuild: bool = False,
    no_wait: bool = False,
    common: Common = Common(),
) -> None:
    """Create or replace a template, and wait until it starts warm on every worker of its pool.

    $ rewarm template apply py --image python --network --setup 'pip install pandas' --no-command
    $ rewarm template apply web --image nginx --ready 'curl -sf localhost' --pool edge
    $ rewarm template apply --file py.toml --rebuild

    Args:
        template_id: The template's id. Default: the file's.
        command: The command to run instead of the image's entrypoint. Put it after --.
        file: Read the template from this TOML (*.toml) or JSON file, instead of from flags.
        setup: A shell command to run once, before the main command starts. Repeatable.
        ready: A shell command that succeeds once the main command is ready to be snapshotted.
        ready_timeout: How long --ready may keep failing. Default: 1m.
        pool: Build for this pool, and start only there. Default: all pools.
        standby_count: The number of sandboxes to keep restored and frozen, for faster starts.
            Default: the file's, or 0.
        variables.env: Set NAME=VALUE, or give only NAME to pass on your own variable. The value is
            stored with the template, so it must not be a secret. Repeatable.
        rebuild: Build a new version even if nothing has changed.
        no_wait: Return at once, while the builds continue.
    """
    from rewarm.cli import template_builds, template_files

    if template_id and inputs.follows_double_dash(template_id, *command):
        raise UsageError("give the template's id before --")
    request = pb.CreateSandboxRequest(spec=spec.spec(command))
    for flags in (variables, resources, egress):
        flags.apply_to(request)
    template = pb.Template(
        spec=request.spec,
        setup=setup,
        ready_command=["sh", "-c", ready] if ready else [],
        ready_timeout=inputs.duration(ready_timeout),
    )
    if file:
        if template != pb.Template(spec=SpecFlags().spec(())):
            raise UsageError(
                "with --file, give only the id, --pool, --standby-count, --rebuild and --no-wait"
            )
        template = template_files.read(file)
    template.template_id, template.pool = template_id or template.template_id, pool or template.pool
    template.standby_count = template.standby_count if standby_count is None else standby_count
    if not template.template_id:
        raise UsageError("give the template's id, as in `rewarm template apply py --image python`")
    client = common.connect()
    try:
        template = client.apply_template(template=template, rebuild=rebuild).template
    except errors.InvalidArgument as error:
        if file:
            # This keeps the fields' names, which would otherwise be reworded as flags.
            raise UsageError(error.message) from None
        raise
    if not no_wait:
        template = template_builds.wait(client, template)
    for warning in template.warnings:
        output.warn(f"Warning: {warning}.")
    version = _describe_version(template)
    line = f"Template {template.template_id}: version {version}, {_readiness(template)}."
    output.result(pb.ApplyTemplateResponse(template=template), line, json=common.json)


@app.command
def get(template_id: str, /, *, common: Common = Common()) -> None:
    """Show a template, its variants, and the output of any build that has failed.

    $ rewarm template get py

    Args:
        template_id: The template's id.
    """
    response = common.connect().get_template(template_id=template_id)
    template = response.template
    output.details(response, _list_fields(template), json=common.json)
    if common.json or not template.variants:
        return
    output.echo()
    headers = "VERSION", "RUNTIME", "STATE", "WORKERS", "BUILT ON", "SNAPSHOT", "NOTE"
    output.table(headers, map(_variant_row, template.variants))
    # Builds mostly fail alike, so each distinct output is shown once.
    for text, variant in {it.output: it for it in template.variants if it.output}.items():
        output.echo()
        output.echo(Styled(f"The output of the last build for {variant.runtime_id}:", "bold"))
        for line in text.splitlines():
            output.echo(line.expandtabs())


@app.command(name="list")
def list_templates(*, flags: ListFlags = ListFlags()) -> None:
    """List templates, and how many workers are ready for each.

    $ rewarm template list --watch
    """
    _TEMPLATES.show(flags, lambda client: client.iter_templates(page_size=PAGE_SIZE))


@app.command
def delete(template_id: str, /, *, common: Common = Common()) -> None:
    """Delete a template and its variants. Its sandboxes keep running.

    $ rewarm template delete py

    Args:
        template_id: The template's id.
    """
    response = common.connect().delete_template(template_id=template_id)
    line = f"Deleted template {template_id}." if response.deleted else f"No template {template_id}."
    output.result(response, line, json=common.json)


def _readiness(template: pb.Template) -> str:
    noun = "worker" if template.worker_count == 1 else "workers"
    return f"ready on {template.ready_worker_count:,} of {template.worker_count:,} {noun}"


def _describe_version(template: pb.Template) -> str:
    if template.serving_version == template.version:
        return str(template.version)
    return f"{template.version} ({template.serving_version} still serves)"


def _list_fields(template: pb.Template) -> list[tuple[str, Cell]]:
    import shlex

    spec, resources = template.spec, template.spec.resources
    standbys = f"{template.ready_standby_count:,} of {template.standby_count:,} ready"
    return [
        ("template", template.template_id),
        ("version", _describe_version(template)),
        ("workers", _readiness(template)),
        ("standbys", standbys if template.standby_count else ""),
        ("pool", template.pool),
        ("source", spec.image or spec.rootfs),
        ("digest", template.image_digest),
        *(("setup", line) for line in template.setup),
        ("command", shlex.join(spec.command)),
        ("ready", shlex.join(template.ready_command)),
        ("on restore", shlex.join(spec.on_restore)),
        ("workdir", spec.working_dir),
        ("env", output.format_labels(spec.env)),
        ("cpus", units.format_cpus(resources.cpu_millis) if resources.cpu_millis else ""),
        ("memory", units.format_bytes(resources.memory_bytes) if resources.memory_bytes else ""),
        ("virtual gpus", output.format_gpus(resources)),
        ("network", "yes" if spec.network else ""),
        ("ports", ", ".join(map(str, spec.ports))),
        ("allow egress", ", ".join(spec.egress.allow)),
        ("deny egress", ", ".join(spec.egress.deny)),
        *(("mount", f"{mount.source} at {mount.target}") for mount in spec.mounts),
        ("applied", output.format_time(template.update_time)),
        *(("warning", Styled(warning, "warning")) for warning in template.warnings),
    ]


def _variant_row(variant: pb.Variant) -> tuple[Cell, ...]:
    state, retry = _format_state(variant), output.format_time(variant.retry_time)
    note = f"{variant.error}; it is tried again at {retry}" if retry else variant.error
    where = variant.worker_count, variant.worker_id, variant.snapshot_id
    return variant.version, variant.runtime_id, Styled(state, _STYLES.get(state, "")), *where, note


def _format_state(variant: pb.Variant) -> str:
    return format_enum(pb.VariantState, variant.state)


def _row(template: pb.Template) -> tuple[Cell, ...]:
    states = [_format_state(variant) for variant in template.variants]
    tally = ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states))
    return (
        template.template_id,
        _describe_version(template),
        template.pool,
        f"{template.ready_worker_count:,} of {template.worker_count:,}",
        Styled(tally, "bad" if "failed" in states else ""),
        template.spec.image or template.spec.rootfs,
    )


_TEMPLATES = Listing(
    "templates",
    ("TEMPLATE", "VERSION", "POOL", "READY WORKERS", "VARIANTS", "SOURCE"),
    _row,
    lambda template: template.template_id,
)
