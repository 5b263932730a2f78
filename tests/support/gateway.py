"""Helpers that run a web server in a sandbox, and reach it through a gateway."""

from pathlib import Path
from urllib.parse import urlsplit

import httpx

from tests.support.processes import PLAIN_HTTP

WEB_APP = Path(__file__).with_name("web_app.py").read_text()


def web_spec(python_rootfs):
    return {
        "rootfs": str(python_rootfs),
        "command": ["/usr/local/bin/python", "-c", WEB_APP],
        "resources": {"cpu_millis": 500, "memory_bytes": 512 * 2**20},
    }


class Visitor(httpx.Client):
    """A client for one URL. It connects to loopback, since not every host resolves *.localhost."""

    def __init__(self, answer, *, port=None, token=None):
        url = urlsplit(answer.url)
        self.origin, self.port = answer.url, port or url.port
        self.token = answer.access_token if token is None else token
        headers = {"Host": url.netloc} | ({"Rewarm-Access-Token": self.token} if self.token else {})
        super().__init__(base_url=f"http://127.0.0.1:{self.port}", headers=headers, **PLAIN_HTTP)

    def state(self):
        return self.get("/").raise_for_status().json()
