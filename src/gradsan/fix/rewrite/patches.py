"""Proposals to patches: spans of characters, and the lines that a report shows of them."""

import difflib
import importlib.util
from bisect import bisect
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

from gradsan.compat import ignoring_warnings
from gradsan.fix.rewrite import contents, layout, names, repeats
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
    """Turns a finding's proposals into patches.

    A proposal that is unsound or cannot be written, or whose file has changed, is dropped.
    """
    for fix in finding.fixes:
        patches = []
        for given in fix.patches:
            patch = patch_for(given, read) if isinstance(given, Proposal) else given
            if patch and patch not in patches:
                patches.append(patch)
        fix.patches = patches


def patch_for(proposal: Proposal, read: Reader) -> Patch | None:
    patch = Patch([], proposal.digests, [])
    for path, digest in proposal.digests.items():
        source = read(path)
        if source is None or files.digest(source.text) != digest:
            return None
        intents = tuple(intent for intent in proposal.intents if intent.file == path)
        written = _write(source, intents)
        if written is None:
            return None
        patch.edits += written.edits
        patch.preview += written.preview
    if len(patch.preview) > MOST_PREVIEW_LINES:
        patch.preview[MOST_PREVIEW_LINES:] = ["  ..."]
    return patch


class _Written(NamedTuple):
    edits: list[Edit]
    preview: list[str]


@lru_cache(maxsize=64)  # an error that the program catches is diagnosed again and again
def _write(source: SourceFile, intents: tuple[Intent, ...]) -> _Written | None:
    if importlib.util.find_spec("libcst") is None or not _is_sound(source, intents):
        return None
    from gradsan.fix.rewrite import writer  # libcst takes half a second to import

    edits = writer.edits_for(source, intents)
    changed = apply(source.text, edits)
    if changed == source.text:
        return None
    try:
        files.compile_module(_around(source, edits), source.path)
    except (SyntaxError, RecursionError):
        return None
    return _Written(edits, _preview(source, changed))


def _is_sound(source: SourceFile, intents: tuple[Intent, ...]) -> bool:
    """Every patch passes here, whichever kind or plug-in proposed it."""
    try:
        with ignoring_warnings():
            edit = [contents.of(source, intent) for intent in intents]
        return not (repeats.repeats_an_effect(edit) or names.reads_an_unbound_name(edit))
    except (contents.UnwritableError, RecursionError):
        return False


def _around(source: SourceFile, edits: list[Edit]) -> str:
    """The edited top-level statements and their neighbours.

    Only these are compiled as a check, since a long file takes half a second.
    """
    starts = [0]
    for statement in source.tree.body:
        if statement.col_offset == 0:
            starts.append(source.starts[files.first_line(statement) - 1])
    first = bisect(starts, min(edit.start for edit in edits)) - 2
    last = bisect(starts, max(edit.end for edit in edits)) + 1
    text = source.text
    if last < len(starts):
        text = text[: starts[last]]
    return apply(text, edits)[starts[max(first, 0)] :]


def _preview(source: SourceFile, changed: str) -> list[str]:
    old = _bare_lines(source)
    new = _bare_lines(SourceFile("", changed))
    # Comparing long files takes seconds, so what they share at both ends is left out.
    head = max(layout.common_start(old, new) - 1, 0)
    tail = layout.common_start(old[head:][::-1], new[head:][::-1])
    matcher = difflib.SequenceMatcher(
        None, old[head : len(old) - tail], new[head : len(new) - tail], autojunk=False
    )
    preview = []
    for action, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if action != "equal":
            removed = range(head + old_start + 1, head + old_end + 1)
            preview += _hunk(source, removed, new[head + new_start : head + new_end])
    return preview


def _bare_lines(source: SourceFile) -> list[str]:
    return [line.rstrip("\r\n") for line in source.lines]


def _hunk(source: SourceFile, removed: range, added: list[str]) -> list[str]:
    """One change, without blank lines and common indentation. `removed` are line numbers."""
    numbers = [number for number in removed if source.line(number).strip()]
    rows = [("-", source.line(number)) for number in numbers]
    rows += [("+", line) for line in added if line.strip()]
    if not rows:
        return []
    path = short_path(source.path)
    if removed:
        where = f"{path}:{min(numbers, default=removed.start)}"
    elif source.line(removed.start - 1).strip():
        where = f"after {path}:{removed.start - 1}"
    else:
        where = f"before {path}:{removed.start}"
    margin = min(len(line) - len(line.lstrip()) for _, line in rows)
    return [f"@ {where}", *(f"{sign} {line[margin:]}" for sign, line in rows)]
