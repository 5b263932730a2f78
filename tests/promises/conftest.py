import shutil

import pytest

from tests.project.runner import Demo
from tests.promises import states
from tests.promises.upgrade_steps import copy_upgraded
from tests.support.release import install_release


@pytest.fixture(scope="session")
def released_bin():
    """The folder with the release's programs, and a Python that has its client."""
    return install_release()


@pytest.fixture(scope="session")
def released_docs(tmp_path_factory):
    """A folder with the release's README, docs and examples, after the upgrade steps."""
    return copy_upgraded(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def demo(tmp_path_factory, runsc, grpcurl):
    """Today's `rewarm up --demo`."""
    with Demo(tmp_path_factory.mktemp("demo")) as started:
        yield started


@pytest.fixture(params=states.ALL, ids=lambda state: state.name)
def state(request):
    """The folder of each recorded state."""
    return request.param


@pytest.fixture
def host(tmp_path):
    """A copy of the worker's and the agent's files in the newest state."""
    return shutil.copytree(states.NEWEST / "host", tmp_path / "host")
