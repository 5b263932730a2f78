import pytest

from tests.support.web import WebServer


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Override the shared server, which has no HTTP port."""
    started = WebServer(tmp_path_factory.mktemp("web"), "--lease-ttl", 3600, auth=True).start()
    yield started
    started.stop()
    assert "Traceback" not in started.log
