"""Events with their line of source."""

from gradsan.model.finding import Event
from gradsan.model.site import Site
from gradsan.source import files

LONGEST = 200


def event(
    label: str, site: Site | None, step: int | None = None, remark: str = "", *, point: bool = False
) -> Event:
    """`point` underlines the site's span."""
    line = files.line_at(site)
    source = line.strip()[:LONGEST]
    underline = None
    if point and site and source and site.column is not None and (file := files.load(site.file)):
        margin = len(line) - len(line.lstrip())
        same_line = site.end_line == site.line and site.end_column is not None
        last = file.characters(site.line, site.end_column or 0) if same_line else len(line.rstrip())
        underline = (
            max(file.characters(site.line, site.column) - margin, 0),
            min(last - margin, len(source)),
        )
    return Event(label, site, step, source, underline, remark)
