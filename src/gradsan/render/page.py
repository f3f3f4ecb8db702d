"""A report or a drawing as one offline HTML file."""

import dataclasses
import json
import re
from html import escape
from importlib.resources import files

from gradsan.model.finding import Event, Finding, Fix, Report
from gradsan.model.picture import Picture
from gradsan.model.words import count, listing
from gradsan.pictures.faults import from_events
from gradsan.render import dot, text

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:"
_MOST_BOXES = 200
_CONTROLS = """<div class="tools">
<input type="search" placeholder="Search" aria-label="Search the picture">
<button data-do="in" aria-label="Zoom in">+</button><button data-do="out" aria-label="Zoom out">&minus;</button>
<button data-do="fit">Fit</button><button data-do="fold" hidden>Fold again</button></div>"""
_REPLAY = """<label class="replay">Replay backward <input type="range" min="0" value="0"></label>
<output aria-live="polite"></output>"""


def _plain(words: str) -> str:
    return escape(text.printable(words))


def _prose(words: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", _plain(words))


def _document(title: str, body: str) -> str:
    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>{_plain(title)}</title><style>{style}</style></head><body>"
        f'<header><h1>gradsan</h1><p>{_plain(title)}</p><button id="theme">Light or dark</button></header>'
        f"<main>{body}</main><script>{script}</script></body></html>\n"
    )


def _figure(picture: Picture) -> str:
    if not 0 < len(picture.boxes) <= _MOST_BOXES:
        return ""
    views = [("main", picture), *((str(i), box.inside) for i, box in enumerate(picture.boxes) if box.inside)]
    drawings = "".join(
        f'<div data-view="{name}" hidden>{dot.to_svg(one, caption=False)}</div>'
        for name, one in views
        if len(one.boxes) <= _MOST_BOXES
    )
    return (
        f'<figure data-picture="{escape(json.dumps(dataclasses.asdict(picture)))}">{_CONTROLS}'
        '<div class="view" tabindex="0" role="group" aria-label="Picture. Arrow keys pan, plus and minus zoom.">'
        f'{drawings}</div>{_REPLAY}<div class="details" aria-live="polite"></div><figcaption></figcaption></figure>'
    )


def _event(event: Event) -> str:
    first, last = event.underline or (0, 0)
    before, marked, after = (
        _plain(piece) for piece in (event.source[:first], event.source[first:last], event.source[last:])
    )
    code = f"<pre>{before}{f'<mark>{marked}</mark>' * bool(marked)}{after}</pre>" * bool(event.source)
    where = [f"step {event.step}" * bool(event.step), text.place(event), event.remark]
    return f"<dt>{_plain(event.label)}</dt><dd><small>{_prose(', '.join(filter(None, where)))}</small>{code}</dd>"


def _fix(label: str, fix: Fix) -> str:
    rows = fix.patches[0].preview if fix.patches and (label == "fix" or fix.rival) else []
    kinds = {"+": "ins", "-": "del"}
    lines = [f"<{(tag := kinds.get(row[:1], 'small'))}>{_plain(row.removeprefix('@ '))}</{tag}>" for row in rows]
    edit = f"<pre>{''.join(lines)}</pre><small>Unchecked edit: <code>gradsan fix</code> tries it.</small>" * bool(rows)
    return f'<dt class="fix">{label}</dt><dd>{_prose(fix.summary)} {_prose(fix.effect)}{edit}</dd>'


def _growth(points: list[tuple[int, int]]) -> str:
    if len(points) < 2:
        return ""
    (first, _), (last, _), top = points[0], points[-1], max(max(nodes for _, nodes in points), 1)
    line = " ".join(f"{50 + 360 * (s - first) / max(last - first, 1):.1f},{110 - 95 * n / top:.1f}" for s, n in points)
    return (
        f'<dt>growth</dt><dd><svg class="growth" viewBox="0 0 420 130" role="img" aria-label="up to {top} nodes">'
        f'<path d="M50 10V110H410"/><polyline points="{line}"/><text x="45" y="20" text-anchor="end">{top:,}</text>'
        f'<text x="45" y="110" text-anchor="end">0</text><text x="56" y="20">nodes held</text>'
        f'<text x="50" y="125">step {first}</text><text x="410" y="125" text-anchor="end">step {last}</text></svg></dd>'
    )


def _finding(finding: Finding) -> str:
    ranks = [f"On {count(len(finding.ranks), 'rank')}: {listing(map(str, finding.ranks), 16)}."] * bool(finding.ranks)
    rows = [*map(_event, finding.events), f"<dt>why</dt><dd>{_prose(finding.why)}</dd>" * bool(finding.why)]
    rows += [_growth(finding.growth), *(_fix("or" if i else "fix", fix) for i, fix in enumerate(finding.fixes))]
    rows += [f'<dt class="not">not</dt><dd>{_prose(finding.avoid)}</dd>'] * bool(finding.avoid)
    rows += [f"<dt>note</dt><dd>{_prose(note)}</dd>" for note in text.notes_of(finding) + ranks]
    figure = _figure(finding.picture or from_events(finding))
    severity = "error" if finding.severity == "error" else "warning"
    return (
        f'<section><h2><span class="{severity}">{severity}[{_plain(finding.kind)}]</span> '
        f"{_prose(finding.message)}</h2>"
        f'<div class="columns"><dl>{"".join(rows)}</dl>{figure}</div></section>'
    )


def report_page(report: Report) -> str:
    notices = "".join(f'<section role="alert">{_plain(one)}</section>' for one in text.caveats(report) + report.notices)
    summary = text.plain([text.summary_line(report)]).removeprefix("gradsan: ")
    return _document(summary, notices + "".join(map(_finding, report.findings)))


def picture_page(picture: Picture) -> str:
    return _document("autograd graph", f"<section>{_figure(picture)}</section>")


def finding_fragment(finding: Finding) -> str:
    """For a notebook, which may run no script."""
    drawing = dot.to_svg(finding.picture) if finding.picture else ""
    return f'<pre style="white-space:pre-wrap">{escape(str(finding))}</pre><div style="overflow:auto">{drawing}</div>'
