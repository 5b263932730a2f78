import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support.processes import Process, free_port

ROOT = Path(__file__).parents[2]


def test_the_wheel_alone_gives_a_working_rewarm_up(running, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    names = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert names == {"rewarm", "rewarm_server", "rewarm_worker", "rewarm_agent"}
    main = "import rewarm.cli.main as cli; print(cli.__file__); cli.main()"
    command = [sys.executable, "-c", main, "up", "--demo", "--listen", f"127.0.0.1:{free_port()}"]
    process = running(Process(command, tmp_path, "up", {"PYTHONPATH": str(site)}))
    process.wait_for_log("Ctrl-C stops it")
    assert process.log.startswith(str(site))
