"""The blocks of the README and the docs run, and what they name exists. See CONTRIBUTING.md."""

import functools
import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.project.references import check_prose, check_script
from tests.project.runner import RUNNABLE, Demo, check_page, needs_root, run_page, runnable_blocks
from tests.support.pages import Page, all_pages

NOT_RUNNABLE = {"sh", "output", "text", "toml", "json", "yaml", "proto", "promql", "mermaid"}
PAGES = all_pages()


def for_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@functools.cache
def anchors(path):
    return Page(path).anchors


@pytest.fixture(scope="module")
def demo(tmp_path_factory, runsc, grpcurl):
    with Demo(tmp_path_factory.mktemp("docs")) as started:
        yield started


@for_each([page for page in PAGES if runnable_blocks(page)])
def test_the_blocks_run_and_print_what_is_shown(page, demo, tmp_path, request):
    if needs_root(page):
        request.getfixturevalue("root")
    result = run_page(page, demo, tmp_path)
    check_page(page, result)
    if page.name == "README.md":
        # A counter that had started again would repeat a number.
        counts = list(map(int, re.findall(r"^count (\d+)$", result.stdout, re.M)))
        assert counts == list(range(1, len(counts) + 1))


def test_every_block_is_run_or_marked():
    for page in PAGES:
        for previous, block in zip([None, *page.blocks], page.blocks, strict=False):
            where = f"{page.name}:{block.line}"
            if block.language:
                assert block.language in RUNNABLE | NOT_RUNNABLE, f"{where}: see CONTRIBUTING.md"
            else:
                command = re.search(
                    r"^\s*(\$|rewarm\S*|make|grpcurl|import|from) ", block.text, re.M
                )
                assert not command, f"{where}: commands need a language; see CONTRIBUTING.md"
            if block.language == "output":
                language = getattr(previous, "language", "")
                assert language in RUNNABLE, f"{where}: output must follow a block that is run"


@for_each([page for page in PAGES if any(block.language == "sh" for block in page.blocks)])
def test_the_commands_that_are_not_run_parse(page):
    for block in page.blocks:
        if block.language == "sh":
            check_script(block.text)


@for_each(PAGES)
def test_what_the_prose_names_exists(page):
    check_prose(page)


@for_each(PAGES)
def test_every_local_link_has_a_target(page):
    for link in map(urlsplit, page.links):
        if not link.scheme:
            target = (page.path.parent / unquote(link.path)).resolve() if link.path else page.path
            assert target.exists(), link.geturl()
            assert not link.fragment or link.fragment in anchors(target), link.geturl()
