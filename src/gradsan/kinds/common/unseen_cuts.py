"""Where a loss lost its graph in a step that was not traced: the one cut on its way that no sound step has run.

Anything else on the way that may have lost it is a rival, and then no line is named.
"""

import ast
from collections.abc import Iterator
from itertools import pairwise

from gradsan.model.events import Call, Cut, Reason
from gradsan.model.history import History
from gradsan.source import files, naming, syntax

_MOST_VALUES = 200


def infer(call: Call, history: History) -> Cut | None:
    if call.traced or (loss := naming.differentiated(call.stack)) is None:
        return None
    way = _Way(history)
    values, ends = [loss], []
    for value in values:
        if len(values) > _MOST_VALUES:
            return None
        if (sources := way.sources(value)) is None:
            ends.append(value)
        values += [source for source in sources or () if source not in values]
    if len(ends) != 1 or not (cut := _as_cut(ends[0])):
        return None
    given = [value for name in way.carriers(ends[0]) for value in _assigned(name) if value is not ends[0]]
    if not given or any(way.last_made(value) < call.index for value in given):  # it had no graph to cut
        return None
    return Cut((syntax.site_of(ends[0]),), *cut, before=call.index)


class _Way:
    def __init__(self, history: History) -> None:
        self.harmless = {files.node_at(cut.stack[0]) for cut in history.traced(Cut) if cut.stack}
        self.made: dict[ast.AST | None, int] = {}
        self.callees: dict[ast.AST | None, set[ast.AST]] = {}
        for stack, index in list(history.last_made.items()):
            nodes = list(map(files.node_at, stack))
            self.made.update({node: max(index, self.made.get(node, 0)) for node in nodes})
            for inner, outer in pairwise(nodes):
                self.callees.setdefault(outer, set()).update([syntax.scope(inner)] if inner else [])

    def last_made(self, value: ast.expr) -> int:
        """How many calls had begun when it last made a node; -1 if it never has."""
        return self.made.get(value, -1)

    def carriers(self, value: ast.expr) -> list[ast.Name]:
        """The variables in it that have been seen to have a graph."""
        names = [name for name in syntax.variables(value) if isinstance(name, ast.Name)]
        return [name for name in names if any(one in self.made for one in _assigned(name))]

    def sources(self, value: ast.expr) -> list[ast.expr] | None:
        """What it gets its graph from, or None if it may itself have lost it."""
        if isinstance(value, ast.Name):
            return list(_assigned(value))
        if isinstance(value, ast.IfExp):
            return [value.body, value.orelse]
        if value in self.harmless and value not in self.made:
            return []
        if value not in self.made or any(isinstance(around, ast.With) for around in syntax.enclosing(value)):
            return None
        inside = (one for part in ast.walk(value) for f in self.callees.get(part, ()) for one in syntax.own_nodes(f))
        return [*self.carriers(value), *(one.value for one in inside if isinstance(one, ast.Return) and one.value)]


def _as_cut(value: ast.expr) -> tuple[Reason, str] | None:
    match value:
        case ast.Call(func=ast.Attribute(attr="detach"), args=[]):
            return "detach", "detach"
        case ast.Attribute(attr="data"):
            return "detach", "data"
        case ast.Call(func=ast.Attribute(attr="tensor", value=owner)) if naming.is_module(owner):
            return "rebuild", "tensor"
    return None


def _assigned(name: ast.Name) -> Iterator[ast.expr]:
    """What it may have been given, back to the last assignment that must have run."""
    before = (one for one in syntax.own_nodes(syntax.scope(name)) if syntax.end(one) <= syntax.start(name))
    stores = (one for one in before if isinstance(one, ast.Assign | ast.AugAssign | ast.AnnAssign))
    for store in sorted(stores, key=syntax.start, reverse=True):
        if (target := syntax.stores_into(store, name.id)) and (value := syntax.stored_value(store)):
            yield syntax.value_for(target) or value
            if not isinstance(store, ast.AugAssign) and syntax.member_of(syntax.block(store), name):
                return
