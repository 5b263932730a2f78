"""rewarm sandbox url"""

from __future__ import annotations

from rewarm._app.flags import Integer
from rewarm._values import urls
from rewarm.cli import output
from rewarm.cli.common import Common


def url(sandbox_id: str, port: Integer, /, *, path: str = "/", common: Common = Common()) -> None:
    """Print a URL that reaches a port of a sandbox, and wakes it. The URL holds a secret token.

    $ rewarm sandbox url web 8000
    $ rewarm sandbox url web 8000 --path /docs

    Args:
        sandbox_id: The sandbox's id.
        port: The TCP port in the sandbox. It need not be published.
        path: The path and query of the URL.
    """
    with common.connect() as client:
        response = client.get_sandbox_url(sandbox_id=sandbox_id, port=port)
    link = urls.with_token(response.url, path, response.access_token)
    output.result(response, link, json=common.json)
