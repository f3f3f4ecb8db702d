"""A report in SARIF 2.1.0, which editors and code review tools read."""

import json
import os
import textwrap
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import quote

from gradsan.model.finding import Edit, Finding, Fix, Report
from gradsan.model.site import Site, short_path
from gradsan.report import text
from gradsan.source import files
from gradsan.source.files import SourceFile

Json = dict[str, Any]
_ROOT = "SRCROOT"
_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
_LONGEST_DESCRIPTION = 1000
"""GitHub allows 1,024 characters."""


def _message(words: str) -> Json:
    """Escapes a message: SARIF reads braces as placeholders, and `layers[0](x)` as a link.

    Brackets can be escaped only inside a link, so a space is put after them instead.
    """
    return {"text": words.replace("{", "{{").replace("}", "}}").replace("](", "] (")}


def _rule(kind: str, manual: str) -> Json:
    """A manual begins with `kind: what it is`, and then a paragraph that explains it."""
    heading, _, rest = manual.strip().partition("\n\n")
    short = " ".join(heading.removeprefix(f"{kind}: ").split())
    if short.partition(" ")[0].isalpha():  # a name from the code keeps its case
        short = short[0].upper() + short[1:]
    explanation = " ".join(rest.partition("\n\n")[0].split())
    help_text = _message(manual)["text"]
    return {
        "id": kind,
        "name": kind.title().replace("-", ""),
        "shortDescription": _message(textwrap.shorten(short, _LONGEST_DESCRIPTION)),
        "fullDescription": _message(
            textwrap.shorten(f"{short} {explanation}", _LONGEST_DESCRIPTION)
        ),
        "help": {"text": help_text, "markdown": help_text},
    }


def _program(report: Report) -> Site:
    """GitHub refuses a whole file if one result has no location, so such a result is put here."""
    if report.crash and report.crash.site:
        return report.crash.site
    scripts = [word for word in report.command if word.endswith(".py")]
    for flag, module in pairwise(report.command):
        if flag == "-m":
            path = module.replace(".", os.sep)
            scripts += filter(os.path.isfile, [f"{path}.py", os.path.join(path, "__main__.py")])
    return Site(os.path.abspath(scripts[0] if scripts else "."), 1)


def _artifact(file: str) -> Json:
    if os.path.isabs(path := short_path(file)):
        return {"uri": Path(path).as_uri()}
    return {"uri": quote(os.fsencode(Path(path).as_posix())), "uriBaseId": _ROOT}


class _Writer:
    def __init__(self, report: Report) -> None:
        self.report = report
        self.source = cache(files.read)

    def location(self, site: Site) -> Json:
        region = {"startLine": max(site.line, 1)}
        source = self.source(site.file)
        if source and site.column is not None and site.end_line and site.end_column:
            region["startColumn"] = source.characters(site.line, site.column) + 1
            region["endLine"] = site.end_line
            region["endColumn"] = source.characters(site.end_line, site.end_column) + 1
        return {"physicalLocation": {"artifactLocation": _artifact(site.file), "region": region}}

    def fix(self, fix: Fix) -> Json | None:
        """None unless the fix has an edit, and the files are as they were when it was made."""
        if not fix.patches:
            return None
        patch = fix.patches[0]
        changes = []
        for file, digest in patch.digests.items():
            source = self.source(file)
            if source is None or files.digest(source.text) != digest:
                return None
            replacements = [_replacement(source, edit) for edit in patch.edits if edit.file == file]
            if replacements:
                changes.append({"artifactLocation": _artifact(file), "replacements": replacements})
        if not changes:
            return None
        words = f"{fix.summary} {fix.effect} This edit is unchecked: gradsan fix tries it."
        return {"description": _message(words), "artifactChanges": changes}

    def result(self, finding: Finding) -> Json:
        result: Json = {
            "ruleId": finding.kind,
            "level": "error" if finding.severity == "error" else "warning",
            "message": _message(_explanation(finding)),
            "locations": [self.location(text.site_of(finding) or _program(self.report))],
        }
        steps = []
        for event in finding.events:
            if event.site:
                message = _message(text.caption(event))
                steps.append({"location": {**self.location(event.site), "message": message}})
        if steps:
            result["codeFlows"] = [{"threadFlows": [{"locations": steps}]}]
        if fixes := [fix for fix in map(self.fix, finding.fixes) if fix]:
            result["fixes"] = fixes
        return result


def _explanation(finding: Finding) -> str:
    sentences = [f"{finding.message}.", finding.why]
    if finding.fixes:
        sentences += [finding.fixes[0].summary, finding.fixes[0].effect]
    sentences += text.notes_of(finding)
    if text.site_of(finding) is None:
        sentences.append("Its line is not known.")
    return " ".join(filter(None, sentences))


def _replacement(source: SourceFile, edit: Edit) -> Json:
    line, column = source.position(edit.start)
    end_line, end_column = source.position(edit.end)
    region = {
        "startLine": line,
        "startColumn": column + 1,
        "endLine": end_line,
        "endColumn": end_column + 1,
    }
    return {"deletedRegion": region, "insertedContent": {"text": edit.text}}


def _invocation(report: Report) -> Json:
    notices = text.caveats(report) + report.notices
    if not report.processes:
        notices.append("nothing was watched")
    return {
        "executionSuccessful": bool(report.processes),
        "toolExecutionNotifications": [{"message": _message(notice)} for notice in notices],
    }


def to_sarif(report: Report, manual: Callable[[str], str]) -> str:
    """`manual` gives the manual page of a kind."""
    driver: Json = {"name": "gradsan"}
    if "gradsan" in report.versions:
        driver["version"] = report.versions["gradsan"]
    kinds = dict.fromkeys(finding.kind for finding in report.findings)
    driver["rules"] = [_rule(kind, manual(kind)) for kind in kinds]
    run = {
        "tool": {"driver": driver},
        "invocations": [_invocation(report)],
        "originalUriBaseIds": {_ROOT: {"uri": Path.cwd().as_uri().rstrip("/") + "/"}},
        "columnKind": "unicodeCodePoints",
        "results": list(map(_Writer(report).result, report.findings)),
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=1) + "\n"
