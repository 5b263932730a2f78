"""The `rewarm sandbox` commands against a real worker."""


def test_the_cli_runs_checkpoints_restores_and_stops_a_sandbox(
    client, server, namespace, borrow_worker, run, rootfs, tmp_path
):
    worker_id = borrow_worker().id
    env = {"REWARM_SERVER": server.address, "REWARM_TOKEN": server.admin_token}
    env |= {"REWARM_NAMESPACE": namespace, "PASSED": "on"}
    (tmp_path / "env").write_bytes(b"\xef\xbb\xbf# keys\r\nexport A = 'x y' \r\n\r\nB=1=2\r\n")

    def sandbox(*words):
        return run("rewarm", "sandbox", *words, env=env)

    flags = "--rootfs", rootfs, "--env-file", "env", "-e", "PASSED", "--memory", "128Mi"
    job = sandbox(
        "run", "job", *flags, "--attach", "--", "sh", "-c", 'echo "$A|$B|$PASSED"; exit 4'
    )
    assert job.stdout == "x y|1=2|on\n"
    assert job.returncode == 4
    assert (
        sandbox("run", "box", *flags, "--", "sleep", "600").stdout
        == f"Started box on {worker_id}: cold.\n"
    )
    saved = sandbox("checkpoint", "box", "snap", "--ttl", "7d").stdout
    assert "/store/" in saved
    assert "It expires at" in saved
    assert sandbox("restore", "snap", "box").stdout == f"Started box on {worker_id}: warm.\n"
    result = sandbox("exec", "box", "--", "sh", "-c", "echo $A; exit 3")
    assert result.stdout == "x y\n"
    assert result.returncode == 3
    assert "128Mi" in sandbox("get", "box").stdout
    listed = dict(line.split()[:2] for line in sandbox("list", "--all").stdout.splitlines()[1:])
    assert listed["box"] == "running"
    assert listed["job"] == "exited"
    assert sandbox("logs", "job").stdout == job.stdout
    assert sandbox("stop", "box").stdout == "Sandbox box: stopped (143).\n"
