"""Reports as lines of text, each in pieces with a style that a terminal may use."""

import re
import textwrap
import unicodedata

from gradsan.model import printing
from gradsan.model.finding import Event, Finding, Fix, Report, Weights
from gradsan.model.site import Site
from gradsan.model.words import count, listing

Line = list[tuple[str, str]]
WIDTH = 100
_MARGIN = " " * 8
DIFF_STYLES = {"+": "green", "-": "red", "@": "dim"}


def printable(text: str) -> str:
    """Control characters in the user's text must not reach the terminal."""
    return "".join(
        " "
        if c == "\t"
        else "\N{REPLACEMENT CHARACTER}"
        if unicodedata.category(c) in ("Cc", "Cs")
        else c
        for c in text
    )


def _columns(text: str) -> int:
    return sum(
        0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1
        for c in text
    )


def paragraph(label: str, text: str, style: str = "bold") -> list[Line]:
    lines = textwrap.wrap(
        text, WIDTH - len(_MARGIN), break_long_words=False, break_on_hyphens=False
    )
    return [[(f"  {label if i == 0 else '':6}", style), (line, "")] for i, line in enumerate(lines)]


def place(event: Event) -> str:
    if event.site is None:
        return "at an unknown line"
    function = re.sub(r"\.?<(module|listcomp|dictcomp|setcomp)>", "", event.site.function)
    return f"{event.site} in {function}" if function else str(event.site)


def caption(event: Event) -> str:
    return ", ".join(
        filter(None, [event.label + f" in step {event.step}" * bool(event.step), event.remark])
    )


def site_of(finding: Finding) -> Site | None:
    return (
        finding.origin
        or finding.trigger
        or next((event.site for event in finding.events if event.site), None)
    )


def concise_lines(finding: Finding) -> list[Line]:
    """In the form that editors can jump from."""
    site = site_of(finding)
    where = f"{site}:{(site.column or 0) + 1}" if site else "unknown:0:0"
    inferred = " (the line is inferred)" * (finding.evidence == "inferred")
    return [
        [(f"{where}: ", "bold"), (finding.kind, "bold red"), (f": {finding.message}{inferred}", "")]
    ]


def _events(events: list[Event]) -> list[Line]:
    labels = max((len(event.label) for event in events), default=0) + 3
    steps = [f"step {event.step}" if event.step else "" for event in events]
    width = max(map(len, steps), default=0)
    lines: list[Line] = []
    for event, step in zip(events, steps, strict=True):
        line = [
            (f"  {event.label:{labels}}", "bold"),
            (f"{step:{width + 3}}" if width else "", "dim"),
            (place(event), "cyan"),
        ]
        inline = (
            not event.underline
            and sum(len(piece) for piece, _ in line) + len(event.source) + 3 <= WIDTH
        )
        lines.append([*line, ("   " + event.source, "")] if inline and event.source else line)
        if event.source and not inline:
            lines.append([("      " + event.source, "")])
        if event.source and event.underline:
            first, last = event.underline
            carets = "^" * max(_columns(event.source[first:last]), 1)
            lines.append([(" " * (6 + _columns(event.source[:first])) + carets, "bold red")])
        if event.remark:
            lines.append([(f"      ({event.remark})", "dim")])
    return lines


def _fix(label: str, fix: Fix, *, with_edit: bool) -> list[Line]:
    lines = paragraph(
        label,
        fix.summary if fix.patches and with_edit else f"{fix.summary} {fix.effect}",
        "bold green",
    )
    if fix.patches and with_edit:
        for i, row in enumerate(fix.patches[0].preview):
            shown = row[2:] + ("   (unchecked edit)" if i == 0 else "") if row[:1] == "@" else row
            lines.append([(f"{_MARGIN}  {shown}", DIFF_STYLES.get(row[:1], ""))])
        lines += paragraph("", fix.effect)
    return lines


def notes_of(finding: Finding) -> list[str]:
    inferred = f"That the cause lies at {finding.origin} is inferred, not observed."
    return [inferred] * (
        finding.evidence == "inferred" and finding.origin is not None
    ) + finding.notes


def finding_lines(finding: Finding) -> list[Line]:
    style = "bold red" if finding.severity == "error" else "bold yellow"
    lines: list[Line] = [
        [(f"{finding.severity}[{finding.kind}]", style), (f": {finding.message}", "bold")],
        [],
    ]
    lines += [*_events(finding.events), []] if finding.events else []
    lines += paragraph("why", finding.why)
    for i, fix in enumerate(finding.fixes):
        lines += _fix("or" if i else "fix", fix, with_edit=i == 0 or fix.rival)
    lines += paragraph("not", finding.avoid, "bold red")
    ranks = [
        f"On {'rank' if len(finding.ranks) == 1 else 'ranks'} {listing(map(str, finding.ranks), 16)}."
    ]
    for note in notes_of(finding) + ranks * bool(finding.ranks):
        lines += paragraph("note", note)
    return [*lines, [], [(f"  more: gradsan explain {finding.kind}", "dim")]]


def caveats(report: Report) -> list[str]:
    """Why a lack of findings may not mean that all is well. Notices say so too."""
    crash, status = report.crash, report.exit_status
    if not report.processes or (
        crash.diagnosed if crash else status and any(one.raises for one in report.findings)
    ):
        return []
    if crash and crash.error != "KeyboardInterrupt":
        return [f"the run crashed{f' at {crash.site}' * bool(crash.site)} with {crash.error}"]
    ended = (
        f"was stopped by signal {-status}"
        if status and status < 0
        else f"ended with status {status}"
    )
    return [f"the run {ended}"] * bool(status) + too_short(report.steps, report.too_short_for)


def too_short(steps: int, kinds: list[str]) -> list[str]:
    return [
        f"a run of {count(steps, 'step')} is too short to rule out {listing(kinds, len(kinds))}"
    ] * bool(kinds)


def _weights_sentence(weights: Weights, steps: int) -> str:
    trained = f"{count(weights.trained, 'weight')} trained"
    if weights.stopped:
        trained += f" ({weights.stopped:,} of them no longer moving)"
    parts = [trained, f"{weights.frozen:,} frozen", f"{weights.idle:,} idle"]
    if weights.unread:
        parts.append(f"{weights.unread:,} not compared")
    span = count(weights.updates, "update") if weights.updates else count(steps, "step")
    spoiled = f"; {weights.not_finite:,} not finite" if weights.not_finite else ""
    return f"{listing(parts, len(parts))}, over {span}{spoiled}"


def _standstill(report: Report) -> str | None:
    weights = report.weights
    if weights is None or weights.still_since is None:
        return None
    if not weights.trained:
        return "no weight ever changed"
    return f"no weight has changed since step {weights.still_since} or earlier"


def stop_sentence(report: Report) -> str:
    steps = report.stopped_after or 0
    sentence = f"--steps stopped the program after {count(steps, 'step')}"
    return (
        sentence
        if report.steps <= steps
        else f"{sentence}, accumulated from {report.steps:,} batches"
    )


def stop_lines(report: Report) -> list[Line]:
    return [[("gradsan: ", "bold"), (stop_sentence(report), "")]] if report.stopped_after else []


def seen_lines(report: Report) -> list[Line]:
    """What the weights did, and what could not be looked at."""
    lines = []
    if report.compiled:
        words = "ops inside compiled code were not traced, so a cause there may be missed; --eager runs it uncompiled"
        lines.append(notice_line(words))
    if standstill := _standstill(report):
        lines.append(notice_line(standstill))
    if report.weights:
        lines.append([("gradsan: ", "bold"), (_weights_sentence(report.weights, report.steps), "")])
    return lines


def summary_line(report: Report) -> Line:
    if not report.processes and report.command:
        advice = "No process imported torch with gradsan's start-up hook; python -E, -I, -S or a new PYTHONPATH skip it."
        advice = (
            "The program may have failed before it imported torch. " * bool(report.exit_status)
            + advice
        )
        advice = "" if report.notices else advice
        return [("gradsan: NOTHING WAS WATCHED. ", "bold red"), (advice, "")]
    errors = sum(finding.severity == "error" for finding in report.findings)
    amounts = ((errors, "error"), (len(report.findings) - errors, "warning"))
    parts = [count(number, noun) for number, noun in amounts if number]
    problem = report.gradients.problem if report.gradients else ""
    if problem:
        parts.append(problem)
    found = ", ".join(parts) or "no findings"
    if report.silenced:
        found += f", {report.silenced} silenced"
    is_clean = not (parts or report.notices or caveats(report) or _standstill(report))
    if not parts and (report.notices or report.exit_status):
        found += " in the part that was checked"
    watched = f"{count(report.backward_calls, 'backward call')} in {count(report.processes, 'process', 'processes')}"
    return [
        ("gradsan: ", "bold"),
        (found, "green" if is_clean else "bold"),
        (f"; watched {watched}", ""),
    ]


def notice_line(notice: str) -> Line:
    return [("gradsan: ", "bold"), (notice, "yellow")]


def report_lines(report: Report, *, concise: bool = False) -> list[Line]:
    lines = [
        line
        for one in report.findings
        for line in (concise_lines(one) if concise else [*finding_lines(one), []])
    ]
    warnings = [notice_line(words) for words in caveats(report) + report.notices]
    return [
        *warnings,
        *[[]] * bool(warnings and lines and not concise),
        *lines,
        *stop_lines(report),
        *seen_lines(report),
        summary_line(report),
    ]


def plain(lines: list[Line]) -> str:
    return "\n".join(printable("".join(piece for piece, _ in line)).rstrip() for line in lines)


@printing.as_text.register
def finding_text(finding: Finding) -> str:
    return plain(finding_lines(finding))
