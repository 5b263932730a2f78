"""`rewarm.Template`, and the CLI's view of one, on two real workers."""

import json

import pytest

import rewarm
from rewarm import v1 as pb
from tests.support.builders import refused


def test_a_template_is_ready_on_every_worker_when_apply_returns(connected, rootfs, run):
    template = rewarm.Template.apply("py", rootfs=rootfs, setup=["echo $A > /a"], env={"A": "b"})
    assert template.status().ready_worker_count == 2
    assert [each.id for each in rewarm.Template.list()] == ["py"]
    with rewarm.Sandbox.from_template(template, worker_id="w2", memory="200Mi") as box:
        assert box.status().start == pb.START_KIND_WARM
        assert box.status().resources.memory_bytes == 200 * 2**20
        assert box.files.read("/a") == "b\n"

    explained = run("rewarm", "explain", "--template", "py", "w1", "--json", env=connected.settings)
    assert json.loads(explained.stdout)["fits"]
    rewarm.Sandbox.from_template(template)
    assert "template py" in run("rewarm", "sandbox", "list", env=connected.settings).stdout


async def test_a_failed_build_raises_with_its_output(connected, rootfs):
    template = await rewarm.AsyncTemplate.apply(
        "py", rootfs=rootfs, setup=["echo oops; false"], wait=False
    )
    with refused("FAILED_PRECONDITION", "BUILD_FAILED") as caught:
        await template.wait_ready()
    assert caught.value.__notes__ == ["oops\n"]


def test_a_wait_ends_at_its_deadline_and_the_status_shows_why(connected, rootfs, run):
    template = rewarm.Template.apply(
        "py", rootfs=rootfs, setup=["sleep 999"], standby_count=2, wait=False
    )
    assert template.status().standby_count == 2
    with refused("DEADLINE_EXCEEDED"):
        template.wait_ready(0)
    status = run("rewarm", "status", env=connected.settings).stdout
    assert "1 template not yet warm on any worker" in status
    status = json.loads(run("rewarm", "status", "--json", env=connected.settings).stdout)
    assert [each["template_id"] for each in status["templates"]] == ["py"]


def test_a_template_takes_a_sandbox_class(connected):
    template = rewarm.Template.apply("py", image="python", sandbox_class="microvm", wait=False)
    assert template.status().spec.sandbox_class == "microvm"


@pytest.mark.parametrize("mistake", [{"setup": "one line"}, {"timeout": 5}])
def test_a_wrong_argument_is_named(connected, mistake):
    with pytest.raises(TypeError, match=next(iter(mistake))):
        rewarm.Template.apply("py", image="python", **mistake)
