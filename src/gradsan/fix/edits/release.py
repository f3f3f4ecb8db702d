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
    return [
        (node, read)
        for node in map(syntax.statement, syntax.nodes_at(tuple(dict.fromkeys(zeroings))))
        if isinstance(node, ast.Expr)
        for read in syntax.variables(node)
        if isinstance(read, ast.Attribute) and read.attr == "grad"
    ]


def gradients(clearing: list[tuple[ast.Expr, ast.Attribute]]) -> list[Patch]:
    return intents.patches(
        [intents.replace(node, f"{syntax.text(gradient)} = None") for node, gradient in clearing]
    )


def forward_at(site: Site) -> ast.FunctionDef | None:
    source = files.load(site.file)
    functions = [
        node
        for node in (source.with_word("def", expressions=False) if source else ())
        if isinstance(node, ast.FunctionDef)
    ]
    return next((function for function in functions if function.lineno >= site.line), None)


def context_name(function: ast.FunctionDef | None) -> str:
    return function.args.args[0].arg if function and function.args.args else "ctx"


def _on_context(
    function: ast.FunctionDef, names: list[str], context: type[ast.expr_context]
) -> list[ast.Attribute]:
    found = [
        node for node in syntax.variables(function, context) if isinstance(node, ast.Attribute)
    ]
    return [
        node
        for node in found
        if node.attr in names and syntax.text(node.value) == context_name(function)
    ]


def context_store(forward: ast.FunctionDef, attributes: list[str]) -> ast.stmt | None:
    return next(map(syntax.statement, _on_context(forward, attributes, ast.Store)), None)


def save_for_backward(forward: ast.FunctionDef, attributes: list[str]) -> list[Patch]:
    """Where one statement stores them all and nothing else is saved; otherwise they are stored detached."""
    targets, store = _on_context(forward, attributes, ast.Store), context_store(forward, attributes)
    methods = getattr(syntax.parent(forward), "body", [])
    backward = next(
        (node for node in methods if isinstance(node, ast.FunctionDef) and node.name == "backward"),
        None,
    )
    pairs = [(target, syntax.value_for(target)) for target in targets]
    detached = [
        intents.replace(value, f"{quote(value)}.detach()") if value else None for _, value in pairs
    ]
    alone = store and syntax.flatten(syntax.targets(store)) == targets and None not in detached
    if not (store and backward and alone) or "save_for_backward" in syntax.text(forward):
        return intents.patches(detached)
    values = ", ".join(quote(value) for _, value in pairs if value)
    edits: Edits = [
        intents.replace(store, f"{context_name(forward)}.{new_call('save_for_backward')}({values})")
    ]
    saved, order = f"{context_name(backward)}.saved_tensors", [target.attr for target in targets]
    reads = _on_context(backward, attributes, ast.Load)
    together = syntax.parent(reads[0]) if reads else None
    if (
        isinstance(together, ast.Tuple)
        and together.elts == reads
        and [read.attr for read in reads] == order
    ):
        edits.append(intents.replace(together, saved))
    else:
        edits += [intents.replace(read, f"{saved}[{order.index(read.attr)}]") for read in reads]
    return intents.patches(edits, detached)
