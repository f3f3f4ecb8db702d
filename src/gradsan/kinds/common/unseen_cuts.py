"""Where a loss lost its graph in a step that was not traced: the one cut on its way that no sound step has run."""

import ast
from collections.abc import Iterator
from itertools import pairwise

from gradsan.model.events import Call, Cut, Reason
from gradsan.model.history import History
from gradsan.model.site import Stack
from gradsan.source import files, naming, syntax

_CUTS: dict[str, Reason] = {"detach": "detach", "data": "detach", "tensor": "rebuild", "as_tensor": "rebuild"}
_CONSTANTS = ("zeros", "ones", "full", "zeros_like", "ones_like", "new_zeros", "new_tensor", "Tensor", "from_numpy")
_MOST_VALUES = 200


def infer(call: Call, history: History) -> Cut | None:
    loss = naming.differentiated(call.stack)
    ran = [stack for stack, index in history.last_made.items() if index >= call.index]
    if loss is None or call.traced or not ran:  # with no node made, grad mode may have been off
        return None
    harmless = {files.node_at(cut.stack[0]) for cut in history.traced(Cut) if cut.stack}
    values, ends = [loss], []
    for value in values:
        if len(values) > _MOST_VALUES:
            return None
        if _op(value) in (*_CUTS, *_CONSTANTS) or isinstance(value, ast.Constant):
            ends += [value] * (value not in harmless)
        else:
            values += [source for source in _sources(value, ran) if source not in values]
    if len(ends) != 1 or (op := _op(ends[0])) not in _CUTS or _is_literal(ends[0]):
        return None
    return Cut((syntax.site_of(ends[0]),), _CUTS[op], op, before=call.index)


def _op(value: ast.expr) -> str:
    spelled = value.func if isinstance(value, ast.Call) else value
    return spelled.attr if isinstance(spelled, ast.Attribute) else ""


def _is_literal(value: ast.expr) -> bool:
    return isinstance(value, ast.Call) and bool(value.args) and not syntax.variables(value.args[0])


def _sources(value: ast.expr, ran: list[Stack]) -> Iterator[ast.expr]:
    """The expressions whose lack of a graph would leave this one without."""
    if isinstance(value, ast.Name):
        yield from _assigned(value)
    elif isinstance(value, ast.IfExp):
        yield from (value.body, value.orelse)
    elif isinstance(value, ast.BinOp) and isinstance(value.right, ast.Constant):
        yield value.left
    elif isinstance(value, ast.Call):
        inside = (inner for stack in ran for inner, outer in pairwise(stack) if files.node_at(outer) is value)
        functions = {syntax.scope(node) for node in map(files.node_at, inside) if node}
        for function in functions:
            yield from (one.value for one in syntax.own_nodes(function) if isinstance(one, ast.Return) and one.value)
        if not (functions or value.args) and isinstance(value.func, ast.Attribute):
            yield value.func.value


def _assigned(name: ast.Name) -> Iterator[ast.expr]:
    """What it may have been given, back to the last assignment that must have run."""
    before = (one for one in syntax.own_nodes(syntax.scope(name)) if syntax.end(one) <= syntax.start(name))
    for store in sorted((one for one in before if isinstance(one, ast.Assign)), key=syntax.start, reverse=True):
        if target := syntax.stores_into(store, name.id):
            yield from filter(None, [syntax.value_for(target)])
            if syntax.member_of(syntax.block(store), name):
                return
