"""The identifiers that an edit touches: those on its lines, and in the functions that they name."""

import ast
import difflib
import keyword
from pathlib import Path

from gradsan.model.run import EditedFiles
from gradsan.trials.state import words


def identifiers(before: EditedFiles, after: EditedFiles) -> set[str]:
    waiting: list[str] = []
    functions: dict[str, list[str]] = {}
    for path, text in after.items():
        original = before[path] if path in before else Path(path).read_bytes()
        waiting += _on_changed_lines(_lines(original), _lines(text))
        for name, body in _functions(text):
            functions.setdefault(name, []).extend(body)
    found = set()
    while waiting:
        name = waiting.pop()
        found.add(name)
        waiting += functions.pop(name, ())
    return found - {*keyword.kwlist, "self"}


def _lines(text: bytes) -> list[str]:
    return [line.decode(errors="replace") for line in text.splitlines()]


def _on_changed_lines(old: list[str], new: list[str]) -> list[str]:
    changed = []
    matcher = difflib.SequenceMatcher(a=old, b=new)
    for change, start, end, new_start, new_end in matcher.get_opcodes():
        if change != "equal":
            changed += old[start:end] + new[new_start:new_end]
    return words("\n".join(changed))


def _functions(text: bytes) -> list[tuple[str, list[str]]]:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # the program may run on a newer Python
        return []
    lines = _lines(text)
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            found.append((node.name, words("\n".join(lines[node.lineno - 1 : node.end_lineno]))))
    return found
