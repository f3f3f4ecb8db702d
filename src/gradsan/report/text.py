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
_PREFIX = ("gradsan: ", "bold")
_COMPILED = (
    "ops inside compiled code were not traced, so a cause there may be missed;"
    " --eager runs it uncompiled"
)
_NO_HOOK = (
    "No process imported torch with gradsan's start-up hook;"
    " python -E, -I, -S or a new PYTHONPATH skip it."
)


def printable(text: str) -> str:
    """Control characters in the user's text must not reach the terminal."""
    characters = []
    for character in text.replace("\t", " "):
        if unicodedata.category(character) in ("Cc", "Cs"):
            character = "\N{REPLACEMENT CHARACTER}"
        characters.append(character)
    return "".join(characters)


def _columns(text: str) -> int:
    """How wide the text is in a terminal."""
    columns = 0
    for character in text:
        if not unicodedata.combining(character):
            columns += 2 if unicodedata.east_asian_width(character) in "WF" else 1
    return columns


def paragraph(label: str, text: str, style: str = "bold") -> list[Line]:
    width = WIDTH - len(_MARGIN)
    lines = []
    for row in textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False):
        lines.append([(f"  {label:6}", style), (row, "")])
        label = ""
    return lines


def place(event: Event) -> str:
    if event.site is None:
        return "at an unknown line"
    function = re.sub(r"\.?<(module|listcomp|dictcomp|setcomp)>", "", event.site.function)
    return f"{event.site} in {function}" if function else str(event.site)


def caption(event: Event) -> str:
    label = event.label
    if event.step:
        label += f" in step {event.step}"
    return ", ".join(filter(None, [label, event.remark]))


def site_of(finding: Finding) -> Site | None:
    for site in (finding.origin, finding.trigger, *(event.site for event in finding.events)):
        if site:
            return site
    return None


def concise_lines(finding: Finding) -> list[Line]:
    """A finding as `file:line:column: ...`, which editors can jump from."""
    where = "unknown:0:0"
    if site := site_of(finding):
        where = f"{site}:{(site.column or 0) + 1}"
    message = finding.message
    if finding.evidence == "inferred":
        message += " (the line is inferred)"
    return [[(f"{where}: ", "bold"), (finding.kind, "bold red"), (f": {message}", "")]]


def _step(event: Event) -> str:
    return f"step {event.step}" if event.step else ""


def _events(events: list[Event]) -> list[Line]:
    label_width = max(len(event.label) for event in events) + 3
    step_width = max(len(_step(event)) for event in events)
    if step_width:
        step_width += 3
    lines: list[Line] = []
    for event in events:
        heading = [
            (f"  {event.label:{label_width}}", "bold"),
            (_step(event).ljust(step_width), "dim"),
            (place(event), "cyan"),
        ]
        lines += _with_source(heading, event)
        if event.remark:
            lines.append([(f"      ({event.remark})", "dim")])
    return lines


def _with_source(heading: Line, event: Event) -> list[Line]:
    """The source goes on the heading's line if it fits there and has no underline."""
    source = event.source
    if not source:
        return [heading]
    below: Line = [("      " + source, "")]
    if event.underline:
        first, last = event.underline
        margin = " " * (6 + _columns(source[:first]))
        carets = "^" * max(_columns(source[first:last]), 1)
        return [heading, below, [(margin + carets, "bold red")]]
    inline = [*heading, ("   " + source, "")]
    if sum(len(piece) for piece, _ in inline) <= WIDTH:
        return [inline]
    return [heading, below]


def _fix(label: str, fix: Fix, *, with_edit: bool) -> list[Line]:
    if not fix.patches or not with_edit:
        return paragraph(label, f"{fix.summary} {fix.effect}", "bold green")
    lines = paragraph(label, fix.summary, "bold green")
    for position, row in enumerate(fix.patches[0].preview):
        sign = row[:1]
        if sign == "@":
            row = row[2:]
            if position == 0:
                row += "   (unchecked edit)"
        lines.append([(f"{_MARGIN}  {row}", DIFF_STYLES.get(sign, ""))])
    return lines + paragraph("", fix.effect)


def notes_of(finding: Finding) -> list[str]:
    notes = []
    if finding.evidence == "inferred" and finding.origin is not None:
        notes.append(f"That the cause lies at {finding.origin} is inferred, not observed.")
    return notes + finding.notes


def finding_lines(finding: Finding) -> list[Line]:
    style = "bold red" if finding.severity == "error" else "bold yellow"
    heading = [(f"{finding.severity}[{finding.kind}]", style), (f": {finding.message}", "bold")]
    lines: list[Line] = [heading, []]
    if finding.events:
        lines += [*_events(finding.events), []]
    lines += paragraph("why", finding.why)
    for position, fix in enumerate(finding.fixes):
        if position == 0:
            lines += _fix("fix", fix, with_edit=True)
        else:
            lines += _fix("or", fix, with_edit=fix.rival)
    lines += paragraph("not", finding.avoid, "bold red")
    for note in notes_of(finding):
        lines += paragraph("note", note)
    if finding.ranks:
        noun = "rank" if len(finding.ranks) == 1 else "ranks"
        lines += paragraph("note", f"On {noun} {listing(map(str, finding.ranks), 16)}.")
    return [*lines, [], [(f"  more: gradsan explain {finding.kind}", "dim")]]


def exit_phrase(status: int) -> str:
    if status < 0:
        return f"was stopped by signal {-status}"
    return f"ended with status {status}"


def caveats(report: Report) -> list[str]:
    """Why a lack of findings may not mean that all is well. Notices say so too."""
    if not report.processes or _a_finding_ended_the_run(report):
        return []
    crash = report.crash
    if crash and crash.error != "KeyboardInterrupt":
        where = f" at {crash.site}" if crash.site else ""
        return [f"the run crashed{where} with {crash.error}"]
    reasons = []
    if report.exit_status:
        reasons.append(f"the run {exit_phrase(report.exit_status)}")
    return reasons + too_short(report.steps, report.too_short_for)


def _a_finding_ended_the_run(report: Report) -> bool:
    if report.crash:
        return report.crash.diagnosed
    return bool(report.exit_status) and any(finding.raises for finding in report.findings)


def too_short(steps: int, kinds: list[str]) -> list[str]:
    if not kinds:
        return []
    run = f"a run of {count(steps, 'step')}"
    return [f"{run} is too short to rule out {listing(kinds, len(kinds))}"]


def _weights_sentence(weights: Weights, steps: int) -> str:
    trained = f"{count(weights.trained, 'weight')} trained"
    if weights.stopped:
        trained += f" ({weights.stopped:,} of them no longer moving)"
    parts = [trained, f"{weights.frozen:,} frozen", f"{weights.idle:,} idle"]
    if weights.unread:
        parts.append(f"{weights.unread:,} not compared")
    span = count(weights.updates, "update") if weights.updates else count(steps, "step")
    not_finite = f"; {weights.not_finite:,} not finite" if weights.not_finite else ""
    return f"{listing(parts, len(parts))}, over {span}{not_finite}"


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
    if report.steps > steps:
        sentence += f", accumulated from {report.steps:,} batches"
    return sentence


def stop_lines(report: Report) -> list[Line]:
    if not report.stopped_after:
        return []
    return [[_PREFIX, (stop_sentence(report), "")]]


def seen_lines(report: Report) -> list[Line]:
    """What the weights did, and what could not be looked at."""
    lines = []
    if report.compiled:
        lines.append(notice_line(_COMPILED))
    if standstill := _standstill(report):
        lines.append(notice_line(standstill))
    if report.weights:
        lines.append([_PREFIX, (_weights_sentence(report.weights, report.steps), "")])
    return lines


def _nothing_watched(report: Report) -> Line:
    if report.notices:
        advice = ""
    elif report.exit_status:
        advice = f"The program may have failed before it imported torch. {_NO_HOOK}"
    else:
        advice = _NO_HOOK
    return [("gradsan: NOTHING WAS WATCHED. ", "bold red"), (advice, "")]


def _problems(report: Report) -> list[str]:
    errors = sum(finding.severity == "error" for finding in report.findings)
    warnings = len(report.findings) - errors
    problems = []
    if errors:
        problems.append(count(errors, "error"))
    if warnings:
        problems.append(count(warnings, "warning"))
    if report.gradients and report.gradients.problem:
        problems.append(report.gradients.problem)
    return problems


def summary_line(report: Report) -> Line:
    if not report.processes and report.command:
        return _nothing_watched(report)
    problems = _problems(report)
    outcome = ", ".join(problems) or "no findings"
    if report.silenced:
        outcome += f", {report.silenced} silenced"
    if not problems and (report.notices or report.exit_status):
        outcome += " in the part that was checked"
    style = "green"
    if problems or report.notices or caveats(report) or _standstill(report):
        style = "bold"
    calls = count(report.backward_calls, "backward call")
    processes = count(report.processes, "process", "processes")
    return [_PREFIX, (outcome, style), (f"; watched {calls} in {processes}", "")]


def notice_line(notice: str) -> Line:
    return [_PREFIX, (notice, "yellow")]


def report_lines(report: Report, *, concise: bool = False) -> list[Line]:
    lines = list(map(notice_line, caveats(report) + report.notices))
    if lines and report.findings and not concise:
        lines.append([])
    for finding in report.findings:
        if concise:
            lines += concise_lines(finding)
        else:
            lines += [*finding_lines(finding), []]
    return [*lines, *stop_lines(report), *seen_lines(report), summary_line(report)]


def plain(lines: list[Line]) -> str:
    rows = []
    for line in lines:
        row = "".join(piece for piece, _ in line)
        rows.append(printable(row).rstrip())
    return "\n".join(rows)


@printing.as_text.register
def finding_text(finding: Finding) -> str:
    return plain(finding_lines(finding))
