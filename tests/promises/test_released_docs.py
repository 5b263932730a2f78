"""The release's README, docs, examples and help examples work with today's programs."""

import re
import subprocess
import sys

import pytest

from scripts import release
from tests.project.references import check_prose, check_script
from tests.project.runner import check_counter_resumed, run_page, runnable_blocks
from tests.project.test_examples import check_scheduler_example, run_rollout
from tests.promises.released_pages import USER_PAGES, check_released_page
from tests.promises.upgrade_steps import STEPS, copy_upgraded
from tests.support.pages import ROOT, Page

for_each_step = pytest.mark.parametrize("step", STEPS, ids=lambda step: step.error)


@pytest.mark.parametrize("name", [page.name for page in USER_PAGES if runnable_blocks(page)])
def test_a_page_runs(name, request):
    check_released_page(name, request)


def test_the_commands_that_are_not_run_parse(released_docs):
    for page in USER_PAGES:
        for block in Page(released_docs / page.name, released_docs).blocks:
            if block.language == "sh":
                check_script(block.text)


def test_the_examples_in_the_help_parse():
    texts = (path.read_text() for path in release.source().rglob("*.py"))
    examples = re.findall(r"^ +\$ (rewarm.*)", "\n".join(texts), re.M)
    assert len(examples) > 70
    check_script("\n".join(examples))


def test_the_commands_in_the_systemd_units_and_kubernetes_manifests_parse(released_docs):
    text = "".join(path.read_text() for path in released_docs.glob("deploy/*/*"))
    units = re.findall(r"^ExecStart=(.*)", text.replace("\\\n", " "), re.M)
    pods = re.findall(r"^ +- (rewarm-\w+)\n((?: +(?:- --|#).*\n)+)", text, re.M)
    commands = units + [" ".join([name, *re.findall(r"- (--.*)", args)]) for name, args in pods]
    assert len(commands) == 6
    config = f"--config={released_docs}/deploy/systemd/"
    check_script(re.sub(r"--config=\S+/", config, "\n".join(commands)))


@pytest.mark.parametrize("name", [page.name for page in USER_PAGES])
def test_what_the_prose_names_exists(name, released_docs):
    check_prose(Page(released_docs / name, released_docs))


def test_the_scheduler_and_worker_examples_run(
    released_docs, server, client, start_process, tmp_path
):
    examples = released_docs / "examples"
    check_scheduler_example(sys.executable, examples, server, client, start_process, tmp_path)


def test_the_rollout_example_restores_warm(released_docs, rootfs, tmp_path):
    result = run_rollout(released_docs / "examples", rootfs, tmp_path)
    assert result.returncode == 0, result.stdout
    check_counter_resumed(result.stdout)


@for_each_step
def test_the_changelog_has_the_upgrade_step(step):
    since_release = (ROOT / "CHANGELOG.md").read_text().partition(f"\n## {release.VERSION}")[0]
    sections = re.findall(r"^### Upgrading.*?(?=^###? |\Z)", since_release, re.M | re.S)
    assert step.changelog in "".join(sections)


@for_each_step
def test_the_upgrade_step_is_needed(step, request, tmp_path):
    root = copy_upgraded(tmp_path / "released", [other for other in STEPS if other != step])
    if step.file == "examples/runsc_rollout.sh":
        result = run_rollout(root / "examples", request.getfixturevalue("rootfs"), tmp_path)
    else:
        result = run_page(Page(root / step.file, root), request.getfixturevalue("demo"), tmp_path)
    assert result.returncode != 0, f"{step.file} runs without this step: delete the step"
    assert step.error in result.stdout


def test_a_clone_without_the_release_is_an_error_that_says_what_to_do(tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    with pytest.raises(release.MissingRelease, match="git fetch --unshallow"):
        release.export(tmp_path, tmp_path / "source")
