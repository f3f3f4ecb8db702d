"""The pages in docs/kinds/ are the text of `gradsan explain`."""

import re

import support
from gradsan.kinds import registry
from gradsan.model.finding import KINDS

ROOT = support.TESTS.parent


def pages_in(folder):
    return {path.stem: path.read_text("utf-8") for path in folder.glob("*.md")}


def test_the_pages_are_up_to_date(tmp_path):
    support.python(ROOT / "tools" / "kind_pages.py", tmp_path, cwd=tmp_path)
    assert pages_in(tmp_path) == pages_in(ROOT / "docs" / "kinds"), "run tools/kind_pages.py"


def test_each_page_has_every_line_of_its_kinds_text():
    pages = pages_in(ROOT / "docs" / "kinds")
    assert set(pages) == set(KINDS)
    for kind, page in pages.items():
        unescaped = re.sub(r"\\([_*<])", r"\1", page)
        for line in registry.manual(kind).splitlines()[1:]:
            assert line.strip() in unescaped


def test_the_index_and_the_table_link_to_every_page():
    for name in ("index.md", "kinds.md"):
        linked = re.findall(r"\(kinds/([\w-]+)\.md\)", (ROOT / "docs" / name).read_text("utf-8"))
        assert set(linked) == set(KINDS)
