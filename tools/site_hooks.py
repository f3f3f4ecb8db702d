"""Hooks for MkDocs. Pages link to files outside docs/, which the site has to carry along as plain text."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parent.parent
_OUTSIDE_LINK = re.compile(r"\]\(\.\./((?:examples|tests|src)/[^)]+)\)")


def on_files(files, config):
    linked = set()
    for page in files.documentation_pages():
        linked.update(_OUTSIDE_LINK.findall(page.content_string))
    for path in linked:
        files.append(File.generated(config, f"{path}.txt", content=(ROOT / path).read_bytes()))


def on_page_markdown(markdown, **context):
    return _OUTSIDE_LINK.sub(r"](\1.txt)", markdown)
