"""The docs agree with the stored results and with the code, and their links lead somewhere."""

import json
import re
import shutil

import pytest

from bench import publish

PAGES = [*publish.ROOT.glob("*.md"), *(publish.ROOT / "docs").glob("*.md")]


def test_the_generated_tables_are_current():
    assert publish.main(["--check"]) == 0


def test_new_results_rewrite_the_tables_and_the_plot(tmp_path):
    shutil.copy(publish.ROOT / "README.md", tmp_path)
    shutil.copytree(publish.ROOT / "bench" / "results", tmp_path / "bench" / "results")
    (tmp_path / "docs").mkdir()
    file = tmp_path / "bench" / "results" / "serving.json"
    results = json.loads(file.read_text())
    for row in results["rows"]:
        row["tokens_per_second"] = {"ddtree": 300, "triton": 200}.get(row["server"], 100)
    file.write_text(json.dumps(results))
    assert (publish.main(["--check"], tmp_path), publish.main([], tmp_path)) == (1, 0)
    assert "| 128k | 300 | 100 | 100 | 200 | **1.50x** |" in (tmp_path / "README.md").read_text()
    assert (tmp_path / "docs" / "serving.png").read_bytes().startswith(b"\x89PNG")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_target(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
