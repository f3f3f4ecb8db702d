"""Starting each step afresh."""

import ast

from gradsan.fix.edits import contexts, intents
from gradsan.fix.edits.detach import first_use
from gradsan.fix.edits.intents import Edits, quote
from gradsan.fix.edits.stores import stores_of
from gradsan.fix.edits.values import Value, each_tensor
from gradsan.model.holder import Holder
from gradsan.model.intent import TORCH, new_call
from gradsan.model.site import Stack
from gradsan.source import effects, files, naming, syntax

_NEARBY_LINES = 20
"""Collections that are read this close to each other are taken to be used together."""


def reset(value: Value, backward: Stack) -> Edits:
    """Gives the variable its first value again at every step."""
    return intents.rerun(_start_again(value, backward))


def _start_again(value: Value, backward: Stack) -> Edits:
    making = syntax.statements_at(value.made)
    others = [store for store in naming.assignments(value.identifier) if store not in making]
    if not others or "[" in value.name:
        return [None]
    first = others[0]
    if syntax.start(first) in map(syntax.start, stores_of(value)):
        return [None]
    target = syntax.stores_into(first, value.identifier)
    assert target is not None
    for call in syntax.nodes_at(backward):
        loop = syntax.innermost_loop(call)
        if loop is None:
            continue
        is_beside = syntax.scope(first) is syntax.scope(loop) and not syntax.contains(loop, first)
        if isinstance(loop, syntax.Loop) and is_beside:
            return _start_in_loop(first, target, loop, call)
        break
    if isinstance(target, ast.Attribute) and target in first.targets:
        return _start_before_use(first.value, value, backward)
    return [None]


def _start_in_loop(first: ast.Assign, target: ast.expr, loop: syntax.Loop, call: ast.AST) -> Edits:
    """Brings the first assignment into the loop that makes the backward call."""
    branch = syntax.block(syntax.statement(call))
    trains_every_round = branch is loop.body or isinstance(syntax.parent(branch[0]), ast.With)
    if trains_every_round and target in first.targets:
        return [intents.delete(first), intents.insert_before(loop.body[0], quote(first))]
    start = syntax.value_for(target)
    if start is None:
        return [None]
    line = f"{syntax.text(target)} = {quote(start)}"
    if trains_every_round:
        return [intents.insert_before(loop.body[0], line)]
    return [intents.insert_after(branch[-1], line)]


def _start_before_use(start: ast.expr, value: Value, backward: Stack) -> Edits:
    """Sets an attribute again where it is used. The locals that `start` reads are not there."""
    use = first_use(value, backward)
    if use is None:
        return [None]
    variable = syntax.text(use.variable)
    if set(map(syntax.root_name, syntax.variables(start))) <= {"self", "torch"}:
        fresh = quote(start)
    elif _is_zeros(start):
        fresh = each_tensor(variable, value.layout, lambda tensor: f"{TORCH}.zeros_like({tensor})")
    else:
        return [None]
    return [intents.insert_before(use.statement, f"{variable} = {fresh}")]


def _is_zeros(value: ast.expr) -> bool:
    if isinstance(value, ast.Tuple | ast.List):
        return all(map(_is_zeros, value.elts))
    if isinstance(value, ast.ListComp):
        return _is_zeros(value.elt)
    return syntax.calls(effects.base(value), "zeros", "zeros_like", "new_zeros")


def empty_cache(cache: Holder, filled: Stack) -> Edits:
    """Sets a cache to None, as the program does elsewhere, after the evaluation that filled it."""
    if cache.frame is None or not _is_ever_none(cache.identifier):
        return [None]
    for site in filled:
        node = files.node_at(site)
        if node and (site.file, site.function) == (cache.frame.file, cache.frame.function):
            evaluation = contexts.without_grad(node) or syntax.statement(node)
            if not isinstance(evaluation, ast.Return):
                return [intents.insert_after(evaluation, f"{cache.variable} = None")]
    return [None]


def _is_ever_none(identifier: str) -> bool:
    for store in naming.stores(identifier):
        match syntax.stored_value(store):
            case ast.Constant(value=None):
                return True
    return False


def clear(value: Value, backward: Stack) -> Edits:
    """Empties a collection once the step that used it is over."""
    for node in syntax.nodes_at(backward):
        region = syntax.innermost_loop(node) or syntax.scope(node)
        body = syntax.body_of(region)
        reads = []
        for item in body:
            reads += syntax.reads_of(item, {value.identifier})
        if reads:
            last = next(item for item in reversed(body) if not isinstance(item, ast.Return))
            lines = [f"{name}.{new_call('clear')}()" for name in _filled_together(reads[0], region)]
            return [intents.insert_after(last, *lines)]
    return [None]


def _filled_together(collection: ast.expr, region: ast.AST) -> list[str]:
    """The collection, and the others that are appended to beside it and never emptied."""
    source = syntax.file_of(collection).text
    spellings = [syntax.text(collection)]
    for read in syntax.reads_of(region, _appended_beside(syntax.identifier(collection))):
        name = syntax.identifier(read)
        if abs(read.lineno - collection.lineno) >= _NEARBY_LINES:
            continue
        if isinstance(syntax.parent(read), ast.Attribute):
            continue
        if len(naming.assignments(name)) == 1 and f"{name}.clear" not in source:
            spellings.append(syntax.text(read))
    return list(dict.fromkeys(spellings))


def _appended_beside(name: str) -> set[str]:
    names: set[str] = set()
    for store in naming.stores(name):
        if not isinstance(store, ast.Expr):
            continue
        for other in syntax.block(store):
            if isinstance(other, ast.Expr):
                names.update(map(syntax.identifier, syntax.targets(other)))
    return names - {name}
