"""Letting go of graphs that .grad or a Function's ctx holds."""

import ast
from collections.abc import Iterable

from gradsan.fix.edits import intents
from gradsan.fix.edits.intents import Edits, quote
from gradsan.model.finding import Patch
from gradsan.model.intent import new_call
from gradsan.model.site import Site
from gradsan.source import files, syntax


def gradient_clearing(zeroings: Iterable[Site]) -> list[tuple[ast.Expr, ast.Attribute]]:
    """Of these calls of zero_(), the statements that clear a gradient, each with the gradient."""
    clearing = []
    for statement in syntax.statements_at(tuple(dict.fromkeys(zeroings))):
        if not isinstance(statement, ast.Expr):
            continue
        for read in syntax.variables(statement):
            if isinstance(read, ast.Attribute) and read.attr == "grad":
                clearing.append((statement, read))
    return clearing


def gradients(clearing: list[tuple[ast.Expr, ast.Attribute]]) -> list[Patch]:
    edits = [intents.replace(node, f"{syntax.text(grad)} = None") for node, grad in clearing]
    return intents.patches(edits)


def forward_at(site: Site) -> ast.FunctionDef | None:
    source = files.load(site.file)
    if source is None:
        return None
    for node in source.with_word("def", expressions=False):
        if isinstance(node, ast.FunctionDef) and node.lineno >= site.line:
            return node
    return None


def context_name(function: ast.FunctionDef | None) -> str:
    if function and function.args.args:
        return function.args.args[0].arg
    return "ctx"


def _on_context(
    function: ast.FunctionDef, names: list[str], access: type[ast.expr_context]
) -> list[ast.Attribute]:
    """Where a function loads or stores these attributes of its `ctx`."""
    attributes = []
    for node in syntax.variables(function, access):
        match node:
            case ast.Attribute(value=owner, attr=name) if name in names:
                if syntax.text(owner) == context_name(function):
                    attributes.append(node)
    return attributes


def context_store(forward: ast.FunctionDef, attributes: list[str]) -> ast.stmt | None:
    targets = _on_context(forward, attributes, ast.Store)
    return syntax.statement(targets[0]) if targets else None


def save_for_backward(forward: ast.FunctionDef, attributes: list[str]) -> list[Patch]:
    """Takes the tensors in these attributes off the `ctx`, or else stores them detached.

    save_for_backward() is used only where one statement stores them all and nothing else is saved.
    """
    targets = _on_context(forward, attributes, ast.Store)
    values = []
    detached: Edits = []
    for target in targets:
        value = syntax.value_for(target)
        if value is None:
            return []
        values.append(quote(value))
        detached.append(intents.replace(value, f"{quote(value)}.detach()"))

    store = context_store(forward, attributes)
    backward = syntax.method_named(syntax.parent(forward), "backward")
    if store is None or backward is None or "save_for_backward" in syntax.text(forward):
        return intents.patches(detached)
    if syntax.flatten(syntax.targets(store)) != targets:
        return intents.patches(detached)
    save = f"{context_name(forward)}.{new_call('save_for_backward')}({', '.join(values)})"
    order = [target.attr for target in targets]
    edits = [intents.replace(store, save), *_read_saved(backward, attributes, order)]
    return intents.patches(edits, detached)


def _read_saved(backward: ast.FunctionDef, attributes: list[str], order: list[str]) -> Edits:
    saved = f"{context_name(backward)}.saved_tensors"
    reads = _on_context(backward, attributes, ast.Load)
    if [read.attr for read in reads] == order:
        together = syntax.parent(reads[0])
        if isinstance(together, ast.Tuple) and together.elts == reads:
            return [intents.replace(together, saved)]
    return [intents.replace(read, f"{saved}[{order.index(read.attr)}]") for read in reads]
