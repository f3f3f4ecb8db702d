"""Which statements of a block read what the others write."""

import ast
from collections.abc import Iterable

from gradsan.source import effects, naming, syntax

_ON_GRADIENTS = (
    "grad",
    "clip_grad_norm_",
    "clip_grad_norm",
    "clip_grad_value_",
    "clip_gradients",
    "unscale_",
)


def writes(*nodes: ast.AST) -> set[str]:
    """The variables that the code stores into or adds to, as it spells them."""
    names = set()
    for node in nodes:
        for store in (node, *syntax.own_nodes(node)):
            if isinstance(store, ast.stmt):
                for target in syntax.flatten(syntax.targets(store)):
                    names.add(naming.spelling(target).partition("[")[0])
    return names


def reads(*nodes: ast.AST) -> set[str]:
    names: set[str] = set()
    for node in nodes:
        names.update(map(naming.spelling, syntax.variables(node)))
        names |= augmented(node)
    return names


def augmented(node: ast.AST) -> set[str]:
    """The targets of `+=` and the like."""
    return {naming.spelling(store.target) for store in syntax.find_all(node, ast.AugAssign)}


def inputs(node: ast.stmt) -> set[str]:
    """What a statement reads before setting it itself, as a block or a comprehension may."""
    if isinstance(node, ast.With):
        names: set[str] = set()
        for item in reversed(node.body):
            names = (names - writes(item)) | inputs(item)
        return names
    names = reads(node)
    for inner in ast.walk(node):
        if isinstance(inner, ast.For | ast.comprehension):
            names -= set(map(naming.spelling, syntax.flatten([inner.target])))
    return names


def _extended(node: ast.AST) -> set[str]:
    """The names that the statement builds on and does not start afresh."""
    names = set()
    for store in syntax.find_all(node, ast.stmt):
        targets = syntax.targets(store)
        if not targets or isinstance(store, ast.For):
            continue
        if isinstance(targets[0], ast.Subscript):
            names |= writes(store)
        else:
            names |= writes(store) & reads(store)
    return names


def making(body: list[ast.stmt], last: list[ast.stmt], makers: Iterable[ast.AST]) -> list[ast.stmt]:
    """The backward slice of a block: the statements that `last` needs in order to run again.

    Those are the ones that built its graph, in which the `makers` stand, and the ones that start
    their sums and lists.
    """
    building = syntax.members_of(body, makers)
    chosen: list[ast.stmt] = []
    wanted: set[str] = set()
    unstarted: set[str] = set()
    for item in reversed(body[: max(map(body.index, last)) + 1]):
        written = set()
        if not isinstance(item, syntax.Function | ast.ClassDef):
            written = writes(item)
        carries_graph = item in building or _is_alias_of(item, building)
        if item in last or written & unstarted or (written & wanted and carries_graph):
            chosen.append(item)
            wanted = (wanted - written) | reads(item)
            unstarted = (unstarted - written) | _extended(item)
    return chosen[::-1]


def _is_alias_of(statement: ast.stmt, others: list[ast.stmt]) -> bool:
    match statement:
        case ast.Assign(value=ast.Name() | ast.Subscript() | ast.Attribute()):
            return bool(reads(statement) & writes(*others))
    return False


def trains(node: ast.AST) -> bool:
    """Whether running the code once more would add gradients or take a step."""
    return syntax.has_call(node, "backward", "manual_backward", "step")


def handles_gradients(node: ast.AST) -> bool:
    """Whether the code reads, clips or unscales .grad, itself or in a function of its file."""
    reached = [node]
    for call in syntax.find_all(node, ast.Call):
        reached += effects.callees(call)
    for code in reached:
        for inner in ast.walk(code):
            if isinstance(inner, ast.Attribute) and inner.attr in _ON_GRADIENTS:
                return True
            if syntax.calls(inner, *_ON_GRADIENTS):
                return True
    return False


def clears_gradients(node: ast.AST) -> bool:
    return syntax.has_call(node, "zero_grad")
