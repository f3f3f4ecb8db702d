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
    comments = (
        _COMMENT.search(line) for site in sites if site for line in _lines_of_statement(site)
    )
    return any(c and (c[1] is None or finding.kind in re.split(r"[\s,]+", c[1])) for c in comments)


def _lines_of_statement(site: Site) -> list[str]:
    source, node = files.load(site.file), files.node_at(site)
    if source is None or node is None:
        return [files.line_at(site)]
    whole: ast.AST = syntax.statement(node)
    if hasattr(whole, "body"):
        return [source.line(site.line)]
    return source.lines[syntax.start(whole)[0] - 1 : syntax.end(whole)[0]]
