"""Starting each step afresh."""

import ast

from gradsan.fix.edits import contexts, intents
from gradsan.fix.edits.detach import first_use, stores_of
from gradsan.fix.edits.intents import Edits, quote
from gradsan.fix.edits.values import Value, each_tensor
from gradsan.model.holder import Holder
from gradsan.model.intent import TORCH, new_call
from gradsan.model.site import Stack
from gradsan.source import effects, files, naming, syntax


def reset(value: Value, backward: Stack) -> Edits:
    """Gives the variable its first value again at every step."""
    return intents.rerun(_start_again(value, backward))


def _start_again(value: Value, backward: Stack) -> Edits:
    making = [syntax.statement(node) for node in syntax.nodes_at(value.made)]
    first = next(
        (
            s
            for s in naming.stores(value.identifier)
            if s not in making and isinstance(s, ast.Assign)
        ),
        None,
    )
    target = syntax.stores_into(first, value.identifier) if first else None
    call = next((node for node in syntax.nodes_at(backward) if syntax.loops(node)), None)
    loop = call and syntax.loops(call)[0]
    if (
        first is None
        or target is None
        or "[" in value.name
        or syntax.start(first) in map(syntax.start, stores_of(value))
    ):
        return [None]
    if (
        isinstance(loop, syntax.Loop)
        and syntax.scope(first) is syntax.scope(loop)
        and not syntax.contains(loop, first)
    ):
        start = syntax.value_for(target)
        line = f"{syntax.text(target)} = {quote(start)}" if start else None
        branch = syntax.block(syntax.statement(call or loop))
        if branch is not loop.body and not isinstance(
            syntax.parent(branch[0]), ast.With
        ):  # it trains every so often
            return [intents.insert_after(branch[-1], line) if line else None]
        if target not in first.targets:
            return [intents.insert_before(loop.body[0], line) if line else None]
        return [intents.delete(first), intents.insert_before(loop.body[0], quote(first))]
    use = first_use(value, backward)
    if use is None or not isinstance(target, ast.Attribute) or target not in first.targets:
        return [None]
    variable, local = (
        syntax.text(use[1]),
        {syntax.root_name(name) for name in syntax.variables(first.value)},
    )
    if local <= {"self", "torch"}:
        return [intents.insert_before(use[0], f"{variable} = {quote(first.value)}")]
    zeros = each_tensor(variable, value.layout, lambda tensor: f"{TORCH}.zeros_like({tensor})")
    return [
        intents.insert_before(use[0], f"{variable} = {zeros}") if _is_zeros(first.value) else None
    ]


def _is_zeros(value: ast.expr) -> bool:
    if isinstance(value, ast.Tuple | ast.List):
        return all(map(_is_zeros, value.elts))
    if isinstance(value, ast.ListComp):
        return _is_zeros(value.elt)
    return syntax.calls(effects.base(value), "zeros", "zeros_like", "new_zeros")


def empty_cache(cache: Holder, filled: Stack) -> Edits:
    """Sets it to None again, as the program does elsewhere, after the evaluation that has filled it."""
    values = [syntax.stored_value(store) for store in naming.stores(cache.identifier)]
    if cache.frame is None or not any(
        isinstance(value, ast.Constant) and value.value is None for value in values
    ):
        return [None]
    for site in filled:
        node = files.node_at(site)
        if node and (site.file, site.function) == (cache.frame.file, cache.frame.function):
            evaluation = contexts.without_grad(node) or syntax.statement(node)
            if not isinstance(evaluation, ast.Return):
                return [intents.insert_after(evaluation, f"{cache.variable} = None")]
    return [None]


def clear(value: Value, backward: Stack) -> Edits:
    """Empties a collection once the step that used it is over."""
    for node in syntax.nodes_at(backward):
        region = next(iter(syntax.loops(node)), None) or syntax.scope(node)
        body: list[ast.stmt] = getattr(region, "body", [])
        reads = [
            read
            for item in body
            for read in syntax.variables(item)
            if syntax.identifier(read) == value.identifier
        ]
        if reads:
            last = next(item for item in reversed(body) if not isinstance(item, ast.Return))
            lines = [f"{name}.{new_call('clear')}()" for name in _filled_together(reads[0], region)]
            return [intents.insert_after(last, *lines)]
    return [None]


def _filled_together(collection: ast.expr, region: ast.AST) -> list[str]:
    """The collection, and those that are zipped with it or appended to beside it and never emptied."""
    name, source = syntax.identifier(collection), syntax.file_of(collection).text
    beside = {
        syntax.identifier(target)
        for store in naming.stores(name)
        if isinstance(store, ast.Expr)
        for other in syntax.block(store)
        if isinstance(other, ast.Expr)
        for target in syntax.targets(other)
    }
    call_line = syntax.start(collection)[0]
    partners = [
        read
        for read in syntax.variables(region)
        if syntax.identifier(read) in beside - {name}
        and abs(read.lineno - call_line) < 20
        and not isinstance(syntax.parent(read), ast.Attribute)
        and len([s for s in naming.stores(syntax.identifier(read)) if isinstance(s, ast.Assign)])
        == 1
        and f"{syntax.identifier(read)}.clear" not in source
    ]
    return list(dict.fromkeys(syntax.text(node) for node in [collection, *partners]))
