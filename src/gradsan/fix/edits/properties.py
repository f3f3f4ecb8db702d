"""Turning an attribute that a constructor computes into a property."""

import ast

from gradsan.fix.edits import flow, intents
from gradsan.fix.edits.intents import INDENT, Edits, quote
from gradsan.model.site import Stack
from gradsan.source import naming, syntax


def as_property(made: Stack, makers: list[ast.expr | ast.stmt]) -> Edits:
    for node in syntax.nodes_at(made):
        constructor = syntax.scope(node)
        if not isinstance(constructor, syntax.Function) or constructor.name != "__init__":
            continue
        targets = syntax.targets(syntax.statement(node))
        last = syntax.member_of(constructor.body, node)
        if last is None or not targets or not isinstance(targets[0], ast.Attribute):
            continue
        moved = flow.making(constructor.body, [last], makers)
        if not _is_set_elsewhere(targets[0], moved):
            return _move_to_property(constructor, targets[0], moved)
    return [None]


def _is_set_elsewhere(attribute: ast.Attribute, moved: list[ast.stmt]) -> bool:
    for store in naming.stores(attribute.attr):
        if syntax.text(attribute) in flow.writes(store) and not syntax.member_of(moved, store):
            return True
    return False


def _move_to_property(
    constructor: syntax.Function, attribute: ast.Attribute, moved: list[ast.stmt]
) -> Edits:
    """The constructor's locals that the moved statements read have to become attributes."""
    kept = [item for item in constructor.body if item not in moved]
    local = (syntax.parameter_names(constructor.args) | flow.writes(*kept)) - {"self"}
    saved_as = _saved_locals(kept)
    unsaved = set()
    renames = []
    for item in moved:
        for name in syntax.find_all(item, ast.Name):
            if name.id in local:
                renames.append(intents.replace(name, saved_as.get(name.id, f"self.{name.id}")))
                if name.id not in saved_as:
                    unsaved.add(name.id)
    for item in moved:
        for node in syntax.find_all(item, ast.Attribute):
            if syntax.text(node) == syntax.text(attribute):
                renames.append(intents.replace(node, attribute.attr))

    last = moved[-1]
    body = [INDENT + quote(item, renames) for item in moved]
    if isinstance(last, ast.Assign):
        body[-1] = f"{INDENT}return {quote(last.value, renames)}"
    else:
        body.append(f"{INDENT}return {attribute.attr}")

    edits: Edits = []
    if unsaved:
        saves = [f"self.{name} = {name}" for name in sorted(unsaved)]
        edits.append(intents.insert_before(last, *saves))
    edits += map(intents.delete, moved)
    method = ["", "@property", f"def {attribute.attr}(self):", *body]
    return [*edits, intents.insert_after(constructor, *method)]


def _saved_locals(statements: list[ast.stmt]) -> dict[str, str]:
    """`{"size": "self.n"}` for `self.n = size`."""
    saved_as = {}
    for statement in statements:
        match statement:
            case ast.Assign([target, *_], ast.Name(name)) if syntax.root_name(target) == "self":
                saved_as[name] = syntax.text(target)
    return saved_as
