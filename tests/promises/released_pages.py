"""The release's pages for users, and the part of their output that is promised."""

from scripts import release
from tests.project.runner import check_counter_resumed, check_page, needs_root, run_page
from tests.support.pages import Page, all_pages

# These describe the source, the tests or the release's own promises, and not how to use it.
_FOR_DEVELOPERS = {"CONTRIBUTING", "architecture", "benchmarks", "chaos", "compatibility"}
USER_PAGES = [page for page in all_pages(release.source()) if page.path.stem not in _FOR_DEVELOPERS]

# An `output` block is promised whole, unless it has wording for people. Those blocks are listed
# here by page and line, reduced to their exit statuses, JSON fields, reasons, ids and states.
_WITHOUT_WORDING = {
    "README.md": {38: "…sandbox-class…sim-11…\n…attribute…sim-4…\n…cpu-features…sim-0…"},
    "docs/cli.md": {32: "…cpu-features…\nexit status 3"},
    "docs/grpcurl.md": {
        78: '"reason": "REJECTION_REASON_CPU_FEATURES",\n"detail": "…avx512f…",\n"worker_count": 1,'
    },
    "docs/matching.md": {50: "True\n…avx2…"},
    "docs/operations.md": {102: "exit 3"},
    "docs/security.md": {34: "refused"},
    "docs/thunder.md": {160: "…confirmed…"},
}


def check_released_page(name, request, **options):
    """Run the page of that name, after the upgrade steps, and check its promised output."""
    root, demo, folder = map(request.getfixturevalue, ("released_docs", "demo", "tmp_path"))
    page = Page(root / name, root)
    if needs_root(page):
        request.getfixturevalue("root")
    result = run_page(page, demo, folder, **options)
    check_page(page, result, _WITHOUT_WORDING.get(name))
    if name == "README.md":
        check_counter_resumed(result.stdout)
