"""The status page and the Grafana dashboard, against a real `rewarm up --demo` that is in use."""

import json
import re
import subprocess
from collections import defaultdict
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import rewarm
from rewarm import v1 as pb
from rewarm._system.machine import host_id
from tests.conftest import require_program
from tests.project.runner import Demo
from tests.support.processes import eventually

DASHBOARD = json.loads((Path(__file__).parents[3] / "deploy/grafana/dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
SMALL = {"cpu_millis": 250, "memory_bytes": 2**27}


@pytest.fixture(scope="module")
def demo(tmp_path_factory, root, runsc):
    """Has a sandbox from a template, which a request has woken, and one with a virtual GPU."""
    with (
        Demo(tmp_path_factory.mktemp("demo")) as up,
        rewarm.Client(up.address, token=up.token) as api,
    ):
        spec = {"rootfs": str(up.rootfs), "command": ["httpd", "-f", "-h", "/bin"]}
        gpu = {"gpu_count": 1, "gpu_type": "l40s", "gpu_virtualized": True}
        api.create_sandbox(sandbox_id="train", spec=spec | {"resources": SMALL | gpu})
        api.apply_template(
            template={
                "template_id": "web",
                "spec": spec | {"resources": SMALL},
                "ready_command": ["wget", "-qO/dev/null", "localhost/sh"],
            }
        )
        up.wait_until(lambda: api.get_template(template_id="web").template.ready_worker_count)
        api.create_sandbox(sandbox_id="site", template_id="web")
        api.suspend_sandbox(sandbox_id="site")
        site = api.get_sandbox_url(sandbox_id="site", port=80)
        url = httpx.URL(site.url)
        headers = {"Host": url.netloc.decode(), "Rewarm-Access-Token": site.access_token}
        woken = f"http://127.0.0.1:{url.port}/sh"
        httpx.head(woken, headers=headers, trust_env=False, timeout=60).raise_for_status()
        api.find_restore_candidates(snapshot_id="sim-notebook")
        api.reserve(sandbox_id="outside", worker_id="sim-0")
        api.drain_worker(worker_id="sim-0", evacuate=True, reason="a new kernel")
        yield up


def rows(page, within="main"):
    return [" ".join(text.split()) for text in page.locator(f"{within} tbody tr").all_inner_texts()]


def follow(page, name):
    with page.expect_navigation() as navigation:
        page.get_by_role("link", name=name, exact=True).first.click()
    assert navigation.value.status == 200


def test_the_printed_link_opens_every_page_without_a_password(demo, browser):
    page, console = browser.new_page(java_script_enabled=False), []
    page.on("console", lambda message: console.append(message.text))
    page.goto(demo.page_link)
    assert "token" not in page.url
    assert page.locator(".grid .fits").count() > 0

    follow(page, "Workers")
    assert len(rows(page)) == 13
    follow(page, host_id())
    assert [row.split()[:2] for row in rows(page, "#sandboxes")] == [
        ["site", "running"],
        ["train", "running"],
    ]
    follow(page, "site")
    resumed, first = rows(page, "#launches")
    assert f"{host_id()} warm it had been suspended" in resumed
    assert first == f"earlier {host_id()} not recorded"
    follow(page, "web")
    (variant,) = rows(page)
    assert variant.endswith(f"ready 1 1 {host_id()}")

    follow(page, "Sandboxes")
    assert [row.split()[0] for row in rows(page)] == ["site", "train"]
    follow(page, "GPU zones")
    (zone,) = rows(page)
    assert zone.endswith("l40s 1 3 4")
    follow(page, "Events")
    kinds = set(page.locator("main .badge").all_inner_texts())
    assert kinds >= {"template-built", "sandbox-suspended", "sandbox-resumed"}

    follow(page, "Evacuations 1")
    assert "a new kernel 0 of 1 1" in rows(page)[0]
    follow(page, "Where they go, and which are stuck")
    assert "Not safe: 1 sandbox would be stuck." in page.inner_text("main")
    page.get_by_label("Worker").fill("sim-1")
    with page.expect_navigation():
        page.get_by_role("button", name="Ask").click()
    assert "Not safe: 1 snapshot would be stranded." in page.inner_text("main")
    assert console == []


def test_the_browser_sends_the_links_token_to_no_other_port(demo, browser):
    page = browser.new_page()
    page.goto(demo.page_link)
    simulator = demo.log.partition("simulator is at ")[2].partition(",")[0]
    assert simulator.startswith("http://127.0.0.1:")
    assert "cookie" in page.reload().request.all_headers()
    assert page.evaluate("document.cookie") == ""
    assert "cookie" not in page.goto(f"{simulator}/sim/state").request.all_headers()


def test_the_link_has_a_viewers_token_that_is_in_no_file_and_no_argument(demo):
    token = demo.page_link.partition("=")[2]
    httpx.get(demo.page_link, trust_env=False, follow_redirects=True).raise_for_status()
    with rewarm.Client(demo.address, token=token) as viewer:
        assert viewer.get_caller().token.role == pb.ROLE_VIEWER
    assert demo.token not in demo.log
    written = [path for path in (demo.folder / "state/rewarm").iterdir() if path.is_file()]
    assert [path for path in written if token.encode() in path.read_bytes()] == []
    assert token not in str([it.cmdline() for it in psutil.Process(demo.popen.pid).children()])


def test_each_query_of_the_dashboard_parses(tmp_path):
    queries = (target["expr"].replace("$__rate_interval", "5m") for target in TARGETS)
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    (path := tmp_path / "rules.yaml").write_text(
        json.dumps({"groups": [{"name": "dashboard", "rules": rules}]})
    )
    command = [require_program("promtool"), "check", "rules", path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert f"SUCCESS: {len(TARGETS)} rules" in result.stdout, result.stderr


def test_the_dashboard_names_only_metrics_and_labels_that_are_served(demo):
    def scrape():
        url, served = f"http://{demo.http_address}/metrics", defaultdict(set)
        text = httpx.get(url, auth=("", demo.token), trust_env=False).raise_for_status().text
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                # Prometheus adds these two labels.
                served[sample.name] |= {*sample.labels.items(), ("job", "rewarm"), ("instance", "")}
        return served

    eventually(lambda: "rewarm_gpu_seconds_total" in scrape())
    served = scrape()
    for target in TARGETS:
        query = target["expr"].replace("$namespace", "default")
        (metric,) = re.findall(r"\b(?:rewarm|process)_\w+", query)
        assert metric in served
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        assert grouped <= {label for label, _ in served[metric]}, query
        assert set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) <= grouped, query
        for label, values in re.findall(r'(\w+)[=!~]+"(.*?)"', query):
            assert {(label, value) for value in values.split("|")} <= served[metric], query
    _, namespaces = DASHBOARD["templating"]["list"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", namespaces["query"]).groups()
    assert (label, "default") in served[metric]
