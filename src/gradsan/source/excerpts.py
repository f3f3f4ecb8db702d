"""Events with their line of source."""

from gradsan.model.finding import Event
from gradsan.model.site import Site
from gradsan.source import files

LONGEST = 200


def event(
    label: str, site: Site | None, step: int | None = None, remark: str = "", *, point: bool = False
) -> Event:
    """`point` underlines the site's span."""
    source = excerpt(site)
    underline = None
    if point and site and source:
        underline = _underline(site)
    return Event(label, site, step, source, underline, remark)


def excerpt(site: Site | None) -> str:
    return files.line_at(site).strip()[:LONGEST]


def _underline(site: Site) -> tuple[int, int] | None:
    """The characters of the excerpt that the site's span covers."""
    file = files.load(site.file)
    if file is None or site.column is None:
        return None
    line = file.line(site.line)
    margin = len(line) - len(line.lstrip())
    first = file.characters(site.line, site.column)
    if site.end_line == site.line and site.end_column is not None:
        last = file.characters(site.line, site.end_column)
    else:
        last = len(line.rstrip())
    return max(first - margin, 0), min(last - margin, len(excerpt(site)))
