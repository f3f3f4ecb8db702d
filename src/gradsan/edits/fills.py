"""Detaching what goes into a collection, at statements that reach it through another name or a call."""

import ast
from collections.abc import Sequence

from gradsan.edits import text
from gradsan.edits.detach import Edits, Value, detached, is_namesake
from gradsan.model.holder import Part
from gradsan.source import aliases, syntax

Layout = Sequence[Part]


def edits_by_store(value: Value, layouts: Sequence[Layout]) -> dict[ast.stmt, Edits]:
    """`layouts` has the way from the variable to each of its tensors."""
    reads = [read for read in aliases.reads_of(value.identifier) if not is_namesake(read, value)]
    found = aliases.fills(reads, {part.label for layout in layouts for part in layout})
    # A helper that also fills another collection may be collecting the terms of a loss.
    return {store: [None] if way.shared else _edits(store, way, layouts) for store, way in found.items()}


def _edits(store: ast.stmt, way: aliases.Way, layouts: Sequence[Layout]) -> Edits:
    stored = syntax.stored_value(store)
    assert stored is not None
    appends = isinstance(store, ast.Expr) and not syntax.calls(store.value, "extend", "update")
    depth = len(way.keys) + appends
    if depth > len(layouts[0]):
        return [None]
    if isinstance(stored, ast.Tuple | ast.List | ast.Dict):
        inner = {layout[depth].label: layout[depth + 1 :] for layout in layouts if len(layout) > depth}
        items = [(item, inner[label]) for label, item in _labelled(stored) if label in inner]
        return [text.replace(item, detached(text.operand(item), layout)) for item, layout in items] or [None]
    new = detached(text.operand(stored), layouts[0][depth:])
    any_of_several = any(key is None and part.size > 1 for key, part in zip(way.keys, layouts[0], strict=False))
    if appends and any_of_several and depth == len(layouts[0]) and isinstance(stored, ast.Name):
        new += f' if hasattr({stored.id}, "detach") else {stored.id}'  # the other lists may hold numbers
    return [text.replace(stored, new)]


def _labelled(display: ast.Tuple | ast.List | ast.Dict) -> list[tuple[str, ast.expr]]:
    if isinstance(display, ast.Dict):
        pairs = zip(display.keys, display.values, strict=True)
        return [(repr(key.value), item) for key, item in pairs if isinstance(key, ast.Constant)]
    if any(isinstance(item, ast.Starred) for item in display.elts):
        return []
    return [(str(index), item) for index, item in enumerate(display.elts)]
