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

from gradsan.model.finding import Finding, Fix, Report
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
    """Braces are doubled. Brackets can be escaped only inside a link, so `layers[0](x)` is kept from being one."""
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
    """GitHub refuses a whole file if one result has no location, so one without a line is put here."""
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
        if (
            (source := self.source(site.file))
            and site.column is not None
            and site.end_line
            and site.end_column
        ):
            region["startColumn"] = source.characters(site.line, site.column) + 1
            region |= {
                "endLine": site.end_line,
                "endColumn": source.characters(site.end_line, site.end_column) + 1,
            }
        return {"physicalLocation": {"artifactLocation": _artifact(site.file), "region": region}}

    def fix(self, fix: Fix) -> Json | None:
        """None unless the files are as they were when the edit was made."""
        patch, changes = fix.patches[0], []
        for file, digest in patch.digests.items():
            if (source := self.source(file)) is None or files.digest(source.text) != digest:
                return None
            replacements = [
                {
                    "deletedRegion": _region(source, edit.start, edit.end),
                    "insertedContent": {"text": edit.text},
                }
                for edit in patch.edits
                if edit.file == file
            ]
            changes += [{"artifactLocation": _artifact(file), "replacements": replacements}] * bool(
                replacements
            )
        words = f"{fix.summary} {fix.effect} This edit is unchecked: gradsan fix tries it."
        return {"description": _message(words), "artifactChanges": changes} if changes else None

    def result(self, finding: Finding) -> Json:
        site = text.site_of(finding)
        sentences = [f"{finding.message}.", finding.why]
        for fix in finding.fixes[:1]:
            sentences += [fix.summary, fix.effect]
        sentences += text.notes_of(finding)
        if site is None:
            sentences.append("Its line is not known.")
        steps = [
            {"location": {**self.location(event.site), "message": _message(text.caption(event))}}
            for event in finding.events
            if event.site
        ]
        found = {
            "ruleId": finding.kind,
            "level": "error" if finding.severity == "error" else "warning",
            "message": _message(" ".join(filter(None, sentences))),
            "locations": [self.location(site or _program(self.report))],
            "codeFlows": [{"threadFlows": [{"locations": steps}]}] * bool(steps),
            "fixes": [made for fix in finding.fixes if fix.patches and (made := self.fix(fix))],
        }
        return {key: value for key, value in found.items() if value}


def _region(source: SourceFile, start: int, end: int) -> Json:
    (line, column), (end_line, end_column) = source.position(start), source.position(end)
    return {
        "startLine": line,
        "startColumn": column + 1,
        "endLine": end_line,
        "endColumn": end_column + 1,
    }


def to_sarif(report: Report, manual: Callable[[str], str]) -> str:
    """`manual` gives the manual page of a kind."""
    rules = [
        _rule(kind, manual(kind))
        for kind in dict.fromkeys(finding.kind for finding in report.findings)
    ]
    version = {"version": report.versions["gradsan"]} if "gradsan" in report.versions else {}
    nothing = ["nothing was watched"] * (not report.processes)
    notifications = [
        {"message": _message(one)} for one in text.caveats(report) + report.notices + nothing
    ]
    run = {
        "tool": {"driver": {"name": "gradsan", **version, "rules": rules}},
        "invocations": [
            {
                "executionSuccessful": bool(report.processes),
                "toolExecutionNotifications": notifications,
            }
        ],
        "originalUriBaseIds": {_ROOT: {"uri": Path.cwd().as_uri().rstrip("/") + "/"}},
        "columnKind": "unicodeCodePoints",
        "results": list(map(_Writer(report).result, report.findings)),
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=1) + "\n"
