import pytest
from playwright.sync_api import sync_playwright

from tests.conftest import require_program

_FLAGS = "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"
_OFFLINE = "--disable-background-networking", "--disable-component-update"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        path = require_program("chromium")
        with driver.chromium.launch(executable_path=path, args=[*_FLAGS, *_OFFLINE]) as launched:
            yield launched
