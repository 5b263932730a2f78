"""The only edits that the release's docs and examples may need in order to run today."""

import shutil
from dataclasses import dataclass

from scripts import release


@dataclass(frozen=True)
class UpgradeStep:
    changelog: str
    """The words in which the changelog tells users to make this edit."""
    file: str
    old: str
    new: str
    error: str
    """What today's programs must name when they refuse the file without the edit."""


STEPS = [
    UpgradeStep(
        changelog="`--deployment rewarm`",
        file="docs/thunder.md",
        old="rewarm-server --listen",
        new="rewarm-server --deployment rewarm --listen",
        error="--deployment",
    ),
    UpgradeStep(
        changelog="start the worker with `--allow-lossy-checkpoints`",
        file="examples/runsc_rollout.sh",
        old='restart_worker --runsc "$old"',
        new='restart_worker --runsc "$old" --allow-lossy-checkpoints',
        error="--allow-lossy-checkpoints",
    ),
]


def copy_upgraded(target, steps=STEPS):
    """Copy the release's README, docs and examples to `target`, and apply the steps."""
    for name in ("docs", "examples", "deploy"):
        shutil.copytree(release.source() / name, target / name)
    shutil.copy(release.source() / "README.md", target)
    for step in steps:
        text = (target / step.file).read_text()
        assert text.count(step.old) == 1, f"{step.file} must have {step.old!r} exactly once"
        (target / step.file).write_text(text.replace(step.old, step.new))
    return target
