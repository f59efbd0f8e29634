"""The manual's links lead somewhere, and so does each mention of one of its pages."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]


def prose(page: Path) -> str:
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page: Path) -> set[str]:
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page: Path) -> list[tuple[Path, str]]:
    """Return the file and the anchor of each link that stays inside the project."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_and_anchors_resolve(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file), f"{file.name} has no heading for #{anchor}"


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert {page.resolve() for page in MANUAL if page != index} <= {file for file, _ in links(index)}


def test_pages_that_source_files_name_exist():
    files = [ROOT / "Dockerfile", *ROOT.glob("*.yaml")]
    for folder in ("couplformer", "couplformer_settings", "data_prep", "pipelines", "benchmarks", "examples"):
        files += [file for file in (ROOT / folder).rglob("*") if file.suffix in (".py", ".yaml", ".md", ".ipynb")]
    mentions = [(file, page) for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text("utf-8"))]
    assert mentions
    assert [(file.name, page) for file, page in mentions if not (ROOT / page).is_file()] == []
