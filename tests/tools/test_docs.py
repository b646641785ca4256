"""The docs agree with the stored results and with the code, and their links lead somewhere."""

import json
import re
import shutil

import pytest

from bench import publish

PAGES = [*publish.ROOT.glob("*.md"), *(publish.ROOT / "docs").glob("*.md")]


def test_the_generated_tables_are_current():
    assert publish.main(["--check"]) == 0


def test_new_results_rewrite_the_tables(tmp_path):
    shutil.copy(publish.ROOT / "README.md", tmp_path)
    shutil.copytree(publish.ROOT / "docs", tmp_path / "docs")
    stored = shutil.copytree(publish.ROOT / "bench" / "results", tmp_path / "bench" / "results")
    results = json.loads((stored / "sessions.json").read_text())
    for row in results["rows"]:
        row["turn_tokens_per_second"] = {"ddtree": 300, "stock-ngram": 200}.get(row["server"], 100)
    (stored / "sessions.json").write_text(json.dumps(results))
    row = {"prefix": 9000, "tokens": 64, "pool": "fp8", "ddtree": {"us": 40}, "sglang": {"us": 50}}
    shards = {"size": 4, "prefix": 9000, "tokens": 64, "ddtree_bytes": 1, "sglang_bytes": 9}
    (stored / "prefill.json").write_text(json.dumps({"gpu": "H", "rows": [row], "shards": shards}))
    assert (publish.main(["--check"], tmp_path), publish.main([], tmp_path)) == (1, 0)
    assert "| 200 | 300 (1.50x) | 100 (0.50x) |" in (tmp_path / "README.md").read_text()
    assert "| 64 over 9,000, fp8 | 40 | 50 | 1.25x |" in (tmp_path / "docs/prefill.md").read_text()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_target(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
