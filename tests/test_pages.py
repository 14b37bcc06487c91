"""Runs every Python block of the README and the manual, at full size."""

import runpy

import pytest

from scripts.draw_guides import DOCS, GUIDES, list_page_images, read_python_blocks, run_page

PAGES = [page for page in sorted(DOCS.glob("*.md")) if read_python_blocks(page)]


def test_readme_runs(tmp_path):
    run_page(DOCS.parent / "README.md", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page, tmp_path, capsys):
    run_page(page, tmp_path)
    if page in GUIDES:
        saved = {picture.name for picture in tmp_path.glob("*.png")}
        assert saved and saved == set(list_page_images(page))
    if page.stem == "overfitting":
        assert "hurts" not in capsys.readouterr().out


@pytest.mark.slow
def test_demo_reports_clear_gain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    demo = runpy.run_path(str(DOCS.parent / "examples/digits.py"))
    assert demo["result"].diagnosis.verdict == "helps"
    assert demo["after"] < demo["before"]
