"""`# gradsan: ignore[kind]` comments."""

import ast
import re
from collections.abc import Collection

from gradsan.model.finding import Finding
from gradsan.model.site import Site
from gradsan.source import files, syntax

_COMMENT = re.compile(r"#\s*gradsan:\s*ignore(?:\[([^\]]*)\]|(?![\w\[]))")


def is_silenced(finding: Finding, ignored: Collection[str]) -> bool:
    if finding.kind in ignored:
        return True
    sites = {finding.origin, finding.trigger, *(event.site for event in finding.events)}
    for site in sites:
        if site is None:
            continue
        for line in _lines_of_statement(site):
            if _silences(line, finding.kind):
                return True
    return False


def _silences(line: str, kind: str) -> bool:
    comment = _COMMENT.search(line)
    if comment is None:
        return False
    kinds = comment[1]
    return kinds is None or kind in re.split(r"[\s,]+", kinds)


def _lines_of_statement(site: Site) -> list[str]:
    """All the lines of a simple statement, and only the site's own line of a block."""
    source = files.load(site.file)
    node = files.node_at(site)
    if source is None or node is None:
        return [files.line_at(site)]
    whole: ast.AST = syntax.statement(node)
    if hasattr(whole, "body"):
        return [source.line(site.line)]
    return source.lines[syntax.start(whole)[0] - 1 : syntax.end(whole)[0]]
