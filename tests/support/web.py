"""A server with its HTTP port open."""

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import Server, free_port


class WebServer(Server):
    def __init__(self, folder, *flags, **more):
        self.http_port = free_port()
        self.url = f"http://127.0.0.1:{self.http_port}"
        super().__init__(folder, "--http-listen", f"127.0.0.1:{self.http_port}", *flags, **more)

    def get(self, path="/", **options):
        return httpx.get(self.url + path, trust_env=False, verify=False, timeout=60, **options)

    def metrics(self, token):
        headers = {"authorization": f"Bearer {token}"} if token else {}
        return self.get("/metrics", headers=headers).raise_for_status().text

    def samples(self, name, *by, **labels):
        """Return a metric's values that match `labels`, keyed by their `by` labels' values."""
        return {
            " ".join(sample.labels[key] for key in by): sample.value
            for family in text_string_to_metric_families(self.metrics(self.admin_token))
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        }
