import pytest

from tests.support.thunder import ThunderThread, gpu_worker


@pytest.fixture
def start_thunder(start_process):
    return lambda **settings: start_process(ThunderThread(**settings))


@pytest.fixture
def start_broker(start_server):
    def start(thunder, *flags, zone="default", env=None, **options):
        """Start a server. Unless `zone` is None, that zone has a node with ample GPUs."""
        if zone and not thunder.added_nodes:
            thunder.add_node(zone=zone)
        defaults = {"REWARM_LEASE_TTL": "3600", "REWARM_THUNDER_REAP_INTERVAL": "1"}
        alias = "--thunder-gpu-alias=A100-80=a100xl"
        return start_server(alias, *flags, env=thunder.settings | defaults | (env or {}), **options)

    return start


@pytest.fixture
def client(start_broker, thunder):
    """A client of a server that has Thunder, and one worker that can attach virtual GPUs."""
    connected = start_broker(thunder).client(timeout=30)
    connected.register_worker(gpu_worker())
    return connected
