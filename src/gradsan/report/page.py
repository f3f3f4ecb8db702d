"""A report or a drawing as one offline HTML file."""

import dataclasses
import re
import shlex
from collections.abc import Iterator
from functools import cache
from pathlib import PurePath

import jinja2
from markupsafe import Markup, escape

from gradsan.model.comparison import Comparison
from gradsan.model.finding import Finding, Report
from gradsan.model.picture import Picture
from gradsan.model.words import count, listing
from gradsan.report import comparison as comparison_text
from gradsan.report import comparison_plots, dot, glossary, plots, tables, text

_MOST_BOXES = 200
_WORD = Markup(
    '<span class="unbroken"><button class="word" popovertarget="{}">{}</button>{}</span>'
)
_STYLES = ("page.css", "views.css")
_SCRIPTS = ("viewport.js", "search.js", "details.js", "page.js")


def _printable(value: object) -> object:
    is_users_text = isinstance(value, str) and not isinstance(value, Markup)
    return text.printable(str(value)) if is_users_text else value


def _prose(words: str) -> Markup:
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text.printable(words)))))


def _anchor(word: str) -> str:
    return "word-" + word.replace(" ", "-")


def _explained(words: str) -> Markup:
    """Prose in which the glossary's words are buttons that open their meaning."""
    parts = []
    done = 0
    for start, end, entry in glossary.find(words):
        # A line may break after a button, which would leave its comma alone on the next.
        mark = words[end : end + 1] if words.startswith((",", ".", ":", "="), end) else ""
        parts += [_prose(words[done:start]), _WORD.format(_anchor(entry), words[start:end], mark)]
        done = end + len(mark)
    return Markup("").join([*parts, _prose(words[done:])])


def _drawings(picture: Picture, name: str = "main") -> Iterator[tuple[str, Markup]]:
    """The picture and all that its boxes unfold into, each named by the boxes that lead to it."""
    if 0 < len(picture.boxes) <= _MOST_BOXES and dot.can_lay_out():
        yield name, Markup(dot.to_svg(picture, caption=False))
        if name == "main":
            yield "main-narrow", Markup(dot.to_svg(picture, caption=False, narrow=True))
        for index, box in enumerate(picture.boxes):
            if box.inside:
                yield from _drawings(box.inside, f"{name}-{index}")


@cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader(__package__, ".")
    environment = jinja2.Environment(
        loader=loader,
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters.update(
        prose=_prose,
        explained=_explained,
        anchor=_anchor,
        as_data=dataclasses.asdict,
        drawings=lambda picture: list(_drawings(picture)),
    )
    styles = [loader.get_source(environment, name)[0] for name in _STYLES]
    scripts = [loader.get_source(environment, name)[0] for name in _SCRIPTS]
    # These are set on the environment: a template's own globals do not reach what an included
    # template imports.
    environment.globals.update(
        css=Markup("\n".join(styles)),
        js=Markup("\n".join(['"use strict";', *scripts])),
        meanings=glossary.MEANINGS,
        dot=dot,
        text=text,
        tables=tables,
        plots=plots,
        count=count,
        listing=listing,
    )
    return environment.get_template("page.html")


def _ending(report: Report) -> str:
    if crash := report.crash:
        if any(crash.error in caveat for caveat in text.caveats(report)):
            return "It did not finish."  # the caveat below tells the rest
        place = f" at {crash.site}" if crash.site else ""
        return f"It crashed{place} with {crash.error}"
    status = report.exit_status
    if report.stopped_after and not status:
        return f"{text.stop_sentence(report)}."
    if status is None:
        return "It had not ended when this report was written."
    sentence = f"It {text.exit_phrase(status)}"
    if report.steps:
        sentence += f" after {count(report.steps, 'step')}"
    return f"{sentence}."


def _comparison_page(comparison: Comparison) -> str:
    template = _template().environment.get_template("comparison.html")
    return template.render(comparison=comparison, words=comparison_text, charts=comparison_plots)


def report_page(report: Report) -> str:
    if report.comparison:
        return _comparison_page(report.comparison)
    summary = text.plain([text.summary_line(report)]).removeprefix("gradsan: ")
    title = summary
    command = ""
    if report.command:
        program, *arguments = report.command
        command = shlex.join([PurePath(program).name, *arguments])
        title = f"{command}: {summary}"
    seen = [text.plain([line]).removeprefix("gradsan: ") for line in text.seen_lines(report)]
    ending = _ending(report)
    return _template().render(
        title=title, summary=summary, command=command, ending=ending, seen=seen, report=report
    )


def picture_page(picture: Picture) -> str:
    return _template().render(
        title="autograd graph", summary="autograd graph", report=None, picture=picture
    )


def finding_fragment(finding: Finding) -> str:
    """A finding as HTML without scripts, which a notebook may not run."""
    drawing = ""
    if finding.picture and dot.can_lay_out():
        drawing = dot.to_svg(finding.picture)
    words = f'<pre style="white-space:pre-wrap">{escape(str(finding))}</pre>'
    return f'{words}<div style="overflow:auto">{drawing}</div>'
