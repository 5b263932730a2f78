from tests.support.sandboxes import wait_for_count
from tests.support.web import WebServer


def test_create_sandbox_counts_how_each_sandbox_really_started(
    start_process, tmp_path, namespace, new_worker, create
):
    server = start_process(WebServer(tmp_path / "server"))
    client, worker = server.client(namespace=namespace), new_worker(on=server)
    for _ in range(2):
        create(via=client)
    wait_for_count(client, "box")
    client.checkpoint_sandbox(sandbox_id="box", snapshot_id="s")
    client.create_sandbox(sandbox_id="warm", snapshot_id="s")
    (image,) = worker.worker_dir.glob("**/pages.img")
    image.unlink()
    image.write_bytes(b"damaged")
    client.create_sandbox(sandbox_id="cold", snapshot_id="s", allow_cold_start=True)
    assert server.samples("rewarm_starts_total", "start", "reason") == {
        "cold no-snapshot": 1,
        "warm fits": 1,
        "cold restore-failed": 1,
    }
    assert server.samples("rewarm_failed_restores_total", "pool") == {"default": 1}
