"""Takes docs/grid.png from the status page of `rewarm up --demo`.

$ python -m scripts.draw_grid
"""

import io
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from tests.conftest import require_program
from tests.project.runner import Demo

PICTURE = Path(__file__).parents[1] / "docs/grid.png"
ROWS = 4


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        Demo(Path(folder)) as demo,
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=require_program("chromium")) as browser,
    ):
        page = browser.new_page(viewport={"width": 1180, "height": 1200}, device_scale_factor=1.5)
        # The filter leaves out this host's own worker.
        page.goto(f"{demo.page_link}&pool=sim-gvisor")
        grid = page.locator("#grid .scroll").bounding_box()
        last = page.locator(".grid tbody tr").nth(ROWS - 1).bounding_box()
        shot = page.screenshot(clip=grid | {"height": last["y"] + last["height"] + 1 - grid["y"]})
    # A palette makes the file several times smaller.
    Image.open(io.BytesIO(shot)).convert("RGB").quantize(128).save(PICTURE, optimize=True)


if __name__ == "__main__":
    main()
