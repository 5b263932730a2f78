"""The status page in a real browser."""

from urllib.parse import urlencode

import pytest

from rewarm import compat
from rewarm import v1 as pb
from rewarm_server.web.pages.overview import (
    GROUPS_PER_PAGE,
    POOLS_PER_PAGE,
    RUNTIMES_PER_PAGE,
    TEMPLATES_PER_PAGE,
)
from tests.support.builders import host_access_fields, runtime, snapshot_location, worker

HOSTILE = "</td><script>x=1</script><img src=/x>\"'{{7*7}}"


@pytest.fixture
def visit(browser, server, client):
    """Open the page, as a scheduler by default. Fail on other requests, and on console errors."""
    requests, console = [], []

    def open_page(token=None, **options):
        token = token or client.issue_token(role=pb.ROLE_SCHEDULER).secret
        page = browser.new_page(http_credentials={"username": "", "password": token}, **options)
        page.on("request", lambda request: requests.append((request.resource_type, request.url)))
        page.on("console", lambda message: console.append(message.text))
        page.goto(server.url)
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert {(kind, url.startswith(f"{server.url}/")) for kind, url in requests} == {
        ("document", True)
    }
    assert [message for message in console if "401" not in message] == []


def cells(page):
    """Return the text of the grid's cells, by the name of each row's runtime."""
    return {
        row.locator("th b").inner_text(): [
            " ".join(text.split()) for text in row.locator("td").all_inner_texts()
        ]
        for row in page.locator(".grid tbody tr").all()
    }


def test_a_wrong_token_shows_instructions(visit):
    assert "needs a viewer's token" in visit("wrong").inner_text("main")


def test_an_empty_fleet_is_described_as_empty(visit):
    text = visit().inner_text("main")
    assert "No worker is registered" in text
    assert "no snapshots yet" in text


def test_each_cell_has_its_reason(client, visit):
    new, old = runtime(build="1" * 64, name="new"), runtime(build="2" * 64, name="old")
    lacking, alike = runtime("sse", "1" * 64, name="lacking"), "1" * 63 + "0"
    client.register_worker(worker("new1", new))
    client.register_worker(worker("new2", new))
    client.register_worker(worker("old", old, cold_only_reason="rootless"))
    client.register_worker(worker("both", runtime(build=alike, name="both"), [new]))
    client.register_worker(worker("lacking", lacking))
    client.drain_worker(worker_id="new2", reason="upgrade")
    client.create_snapshot(snapshot_id="a", runtime=new)
    client.create_snapshot(snapshot_id="b", runtime=old)
    page = visit()
    differs = '✕ gvisor_asset_hash the snapshot has "{}…", the worker has "{}…"'
    from_old, from_new = differs.format("2" * 8, "1" * 8), differs.format("1" * 8, "2" * 8)
    assert cells(page) == {
        "new": [from_old, "◐ fits 1 worker 1 draining: drained: upgrade"],
        "old": ["! none now, though it matches 1 cold-only: rootless", from_new],
        "both": [from_old, "✓ fits 1 worker"],
        "lacking": [from_old, "✕ cpu_features the worker lacks CPU features: avx"],
    }
    assert page.locator(".figure").all_inner_texts() == ["5", "0", "4", "2", "1"]
    assert page.locator(".flag").all_inner_texts() == ["1 stranded"]

    client.create_snapshot(snapshot_id="c", runtime=runtime(build=alike))
    page.goto(f"{page.url}?runtime={compat.runtime_id(runtime(build=alike))}")
    assert alike in cells(page)["new"][0], "two digests that begin alike are shown whole"


def test_a_worker_fits_only_the_snapshots_whose_files_it_can_read(client, namespace, visit):
    def add_snapshot(snapshot_id, store):
        files = snapshot_location(store, snapshot_id, namespace)
        client.create_snapshot(snapshot_id=snapshot_id, runtime=runtime(), location=files)

    client.register_worker(worker("w0", runtime(name="all"), **host_access_fields("s3://ours")))
    client.register_worker(worker("w1", runtime(name="all"), **host_access_fields()))
    add_snapshot("a", "s3://ours")
    lacking = '1 not-holder: its --snapshot-store is not "s3://ours"'
    assert cells(visit()) == {"all": [f"◐ fits 1 worker {lacking}"]}
    client.delete_worker(worker_id="w1")
    add_snapshot("b", "s3://other")
    page = visit()
    partial = "1 for only some snapshots: cannot read the files of the rest"
    assert cells(page) == {"all": [f"◐ fits 1 worker {partial}"]}
    assert page.locator(".flag").all_inner_texts() == ["1 stranded", "1 with one worker"]


def test_templates_are_listed_in_pages(client, visit):
    for number in range(TEMPLATES_PER_PAGE + 1):
        client.apply_template(template={"template_id": f"t{number:02}", "spec": {"image": "a"}})
    page = visit()
    rows = page.locator("#templates tbody tr")
    assert rows.count() == TEMPLATES_PER_PAGE
    page.get_by_label("Pages of templates").get_by_role("link", name="Next").click()
    page.wait_for_url("**templates_page=2*")
    assert " ".join(rows.inner_text().split()) == "t10 0 of 0 No worker can run it"


def test_text_from_users_is_escaped(client, visit):
    offered = runtime(name=HOSTILE, **{HOSTILE: "\u202eevil"})
    client.register_worker(worker("a", offered, unhealthy_reason=f"{HOSTILE}\u202e"))
    client.create_snapshot(snapshot_id="same", runtime=offered)
    client.create_snapshot(snapshot_id="other", runtime=runtime(**{HOSTILE: HOSTILE}))
    page = visit()
    row = " ".join(cells(page)[HOSTILE])
    assert f"✕ {HOSTILE} the snapshot has" in row
    assert f"1 unhealthy: {HOSTILE}\\u202e" in row
    assert page.locator("script, img").count() == 0
    page.get_by_role("link", name=compat.runtime_id(offered)).first.click()
    assert HOSTILE in page.locator(".attributes").inner_text()
    assert page.locator("script, img").count() == 0
    assert "\u202e" not in page.content()


def test_text_from_users_is_escaped_on_the_other_pages(server, client, visit):
    text = f"{HOSTILE}\u202e"
    details = {"sandbox_id": "box", "state": pb.SANDBOX_STATE_RUNNING, "state_reason": text}
    details |= {"source": text, "command_line": text, "cold_reason": text, "metadata": {"k": text}}
    report = {"report_sequence": 1, "sandboxes": [{"sandbox_id": "box"}]}
    client.register_worker(worker("w", runtime(name=text), sandbox_details=[details], **report))
    client.create_snapshot(snapshot_id="s", runtime=runtime())
    client.report_restore(
        sandbox_id="x", worker_id="w", outcome=pb.RESTORE_OUTCOME_FAILED, detail=text
    )
    client.drain_worker(worker_id="w", reason=text, evacuate=True)
    page = visit(viewport={"width": 360, "height": 700})
    paths = "workers", "worker?id=w", "sandboxes", "sandbox?id=box", "evacuations", "events"
    for path in (*paths, "plan?worker=w"):
        page.goto(f"{server.url}/{path}")
        assert f"{HOSTILE}\\u202e" in page.inner_text("main"), path
        assert page.locator("script, img").count() == 0, path
        assert "\u202e" not in page.content(), path
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
    page.goto(f"{server.url}/sandboxes?{urlencode({'metadata': f'k={HOSTILE}'})}")
    assert page.get_by_label("Metadata").input_value() == f"k={HOSTILE}"


def test_links_and_forms_keep_the_namespace(server, namespace, client, visit):
    client.register_worker(worker("ours"))
    page = visit(server.admin_token)
    page.goto(f"{server.url}/?namespace={namespace}")
    page.get_by_label("Sections").get_by_role("link", name="Workers").click()
    page.get_by_role("button", name="Filter").click()
    page.wait_for_url("**state=*")
    page.get_by_role("link", name="ours").click()
    page.get_by_role("heading", name="Worker ours").wait_for()


def test_long_lists_are_paged_and_can_be_filtered(client, visit):
    for number in range(GROUPS_PER_PAGE + 2):
        offered = runtime(build=str(number), name=f"build {number}")
        client.register_worker(worker(f"w{number}", offered, pool=f"pool-{number}"))
        if number <= RUNTIMES_PER_PAGE:
            client.create_snapshot(snapshot_id=f"s{number}", runtime=offered)
    page = visit()

    def shape():
        page.wait_for_load_state()
        selectors = ".pools tbody tr", ".grid tbody tr", ".grid th[scope=col]"
        return [page.locator(selector).count() for selector in selectors]

    assert shape() == [POOLS_PER_PAGE, GROUPS_PER_PAGE, RUNTIMES_PER_PAGE]
    for noun in ("groups", "runtimes"):
        page.get_by_label(f"Pages of {noun}").get_by_role("link", name="Next").click()
        page.wait_for_url(f"**{noun}_page=2*")
    assert shape() == [POOLS_PER_PAGE, 2, 1]
    assert f"of {GROUPS_PER_PAGE + 2}" in page.get_by_label("Pages of groups").inner_text()
    page.get_by_label("Pool", exact=True).fill("pool-3")
    page.get_by_role("button", name="Filter").click()
    page.wait_for_url("**pool=pool-3*")
    assert shape() == [POOLS_PER_PAGE, 1, RUNTIMES_PER_PAGE]
    assert list(cells(page)) == ["build 3"]


@pytest.mark.parametrize(("scheme", "is_dark"), [("light", False), ("dark", True)])
def test_the_page_is_styled_and_fits_a_narrow_window(client, visit, scheme, is_dark):
    client.register_worker(worker(default=runtime(name="n" * 253), pool="p" * 253))
    client.create_snapshot(snapshot_id="s", runtime=runtime(build="x" * 8000))
    page = visit(color_scheme=scheme, viewport={"width": 360, "height": 700})
    red, _, _, *alpha = page.evaluate(
        "getComputedStyle(document.body).backgroundColor.match(/\\d+/g).map(Number)"
    )
    assert (red < 128) == is_dark
    assert alpha == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
