"""Proposals to patches: spans of characters, and the lines that a report shows of them."""

import ast
import difflib
import importlib.util
from bisect import bisect
from collections.abc import Callable, Iterable
from functools import lru_cache

from gradsan.compat import ignoring_warnings
from gradsan.fix.rewrite import contents, names, repeats
from gradsan.model.finding import Edit, Finding, Patch
from gradsan.model.intent import Intent, Proposal
from gradsan.model.site import short_path
from gradsan.source import files
from gradsan.source.files import SourceFile

MOST_PREVIEW_LINES = 24
Reader = Callable[[str], SourceFile | None]


def apply(text: str, edits: Iterable[Edit]) -> str:
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end))[::-1]:
        text = text[: edit.start] + edit.text + text[edit.end :]
    return text


def realise(finding: Finding, read: Reader = files.load) -> None:
    """A proposal that is unsound or cannot be written, or whose file has changed, is dropped."""
    for fix in finding.fixes:
        made = [patch_for(one, read) if isinstance(one, Proposal) else one for one in fix.patches]
        fix.patches = [patch for i, patch in enumerate(made) if patch and patch not in made[:i]]


def patch_for(proposal: Proposal, read: Reader) -> Patch | None:
    result = Patch([], proposal.digests, [])
    for path, digest in proposal.digests.items():
        source, own = (
            read(path),
            tuple(intent for intent in proposal.intents if intent.file == path),
        )
        if (
            source is None
            or files.digest(source.text) != digest
            or not (written := _write(source, own))
        ):
            return None
        result.edits += written[0]
        result.preview += written[1]
    if len(result.preview) > MOST_PREVIEW_LINES:
        result.preview[MOST_PREVIEW_LINES:] = ["  ..."]
    return result


@lru_cache(maxsize=64)  # an error that the program catches is diagnosed again and again
def _write(source: SourceFile, intents: tuple[Intent, ...]) -> tuple[list[Edit], list[str]] | None:
    if importlib.util.find_spec("libcst") is None or not _is_sound(source, intents):
        return None
    from gradsan.fix.rewrite import writer  # libcst takes half a second to import

    changed = apply(source.text, edits := writer.edits_for(source, intents))
    if changed == source.text:
        return None
    try:
        with ignoring_warnings():
            compile(
                _around(source, edits),
                source.path,
                "exec",
                ast.PyCF_ALLOW_TOP_LEVEL_AWAIT,
                dont_inherit=True,
            )
    except (SyntaxError, RecursionError):
        return None
    return edits, _preview(source, changed)


def _is_sound(source: SourceFile, intents: tuple[Intent, ...]) -> bool:
    """Every patch passes here, whichever kind or plug-in proposed it."""
    try:
        with ignoring_warnings():
            edit = [contents.of(source, intent) for intent in intents]
        return not (repeats.repeats_an_effect(edit) or names.reads_an_unbound_name(edit))
    except (contents.UnwritableError, RecursionError):
        return False


def _around(source: SourceFile, edits: list[Edit]) -> str:
    """The edited top-level statements and their neighbours. Compiling a long file whole takes half a second."""
    body = [one for one in source.tree.body if not one.col_offset]
    starts = [
        0,
        *(
            source.starts[(getattr(one, "decorator_list", None) or [one])[0].lineno - 1]
            for one in body
        ),
    ]
    first = bisect(starts, min(edit.start for edit in edits)) - 2
    last = bisect(starts, max(edit.end for edit in edits)) + 1
    return apply(source.text[: starts[last] if last < len(starts) else None], edits)[
        starts[max(first, 0)] :
    ]


def _common_start(old: list[str], new: list[str]) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b),
        min(len(old), len(new)),
    )


def _preview(source: SourceFile, changed: str) -> list[str]:
    old, new = (
        [line.rstrip("\r\n") for line in file.lines] for file in (source, SourceFile("", changed))
    )
    shown = []
    same = max(
        _common_start(old, new) - 1, 0
    )  # comparing whole files takes seconds if they are long
    tail = _common_start(old[same:][::-1], new[same:][::-1])
    middles = old[same : len(old) - tail], new[same : len(new) - tail]
    for action, *ends in difflib.SequenceMatcher(None, *middles, autojunk=False).get_opcodes():
        i, j, k, m = (same + end for end in ends)
        lines = [("-", line) for line in old[i:j] if line.strip()] + [
            ("+", line) for line in new[k:m] if line.strip()
        ]
        if action != "equal" and lines:
            margin = min(len(line) - len(line.lstrip()) for _, line in lines)
            first = next((number for number in range(i, j) if old[number].strip()), i)
            where = f"{short_path(source.path)}:{first + 1}"
            if i == j:
                where = (
                    f"after {short_path(source.path)}:{i}"
                    if source.line(i).strip()
                    else f"before {where}"
                )
            shown += [f"@ {where}", *(f"{sign} {line[margin:]}" for sign, line in lines)]
    return shown
