"""Runs each guide's program, and copies the image that it saves to docs/images.

Usage: python -m scripts.draw_guides. Needs the demo extra.
"""

import contextlib
import re
import shutil
import tempfile
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
GUIDES = [
    DOCS / f"{name}.md"
    for name in ("overfitting", "language-model", "smaller-models", "features")
]


def read_python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def run_page(page, directory):
    """Run the Python blocks of `page` in `directory`, as one program."""
    namespace = {"__name__": __name__}
    with contextlib.chdir(directory):
        for block in read_python_blocks(page):
            exec(compile(block, page.name, "exec"), namespace)


def list_page_images(page):
    return re.findall(r"!\[[^\]]*\]\(images/([^)]+)\)", page.read_text("utf-8"))


def main():
    for guide in GUIDES:
        print(f"\n# {guide.name}")
        with tempfile.TemporaryDirectory() as directory:
            run_page(guide, directory)
            for name in list_page_images(guide):
                shutil.copyfile(Path(directory, name), DOCS / "images" / name)


if __name__ == "__main__":
    main()
