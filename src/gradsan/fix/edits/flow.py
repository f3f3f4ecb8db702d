"""Which statements of a block read what the others write."""

import ast

from gradsan.source import effects, naming, syntax

_ON_GRADIENTS = (
    "grad",
    "clip_grad_norm_",
    "clip_grad_norm",
    "clip_grad_value_",
    "clip_gradients",
    "unscale_",
)


def writes(node: ast.AST) -> set[str]:
    stores = [inner for inner in (node, *syntax.own_nodes(node)) if isinstance(inner, ast.stmt)]
    return {
        naming.spelling(target).partition("[")[0]
        for store in stores
        for target in syntax.flatten(syntax.targets(store))
    }


def reads(node: ast.AST) -> set[str]:
    added_to = {naming.spelling(n.target) for n in ast.walk(node) if isinstance(n, ast.AugAssign)}
    return {naming.spelling(read) for read in syntax.variables(node)} | added_to


def inputs(node: ast.stmt) -> set[str]:
    """What it reads, without what it has set itself by then, as a block or a comprehension does."""
    if isinstance(node, ast.With):
        found: set[str] = set()
        for item in reversed(node.body):
            found = (found - writes(item)) | inputs(item)
        return found
    visited = [
        inner.target for inner in ast.walk(node) if isinstance(inner, ast.For | ast.comprehension)
    ]
    return reads(node) - set(map(naming.spelling, syntax.flatten(visited)))


def _extended(node: ast.AST) -> set[str]:
    """The names that the statement builds on and does not start afresh."""
    inner = [
        n
        for n in ast.walk(node)
        if isinstance(n, ast.stmt) and syntax.targets(n) and not isinstance(n, ast.For)
    ]
    indexed = {
        name for n in inner if isinstance(syntax.targets(n)[0], ast.Subscript) for name in writes(n)
    }
    return indexed | {name for n in inner for name in writes(n) & reads(n)}


def making(
    body: list[ast.stmt], last: list[ast.stmt], makers: set[ast.expr | ast.stmt]
) -> list[ast.stmt]:
    """The statements of a block that make the value: those that built its graph, and those that start their sums."""
    building = {member for node in makers if (member := syntax.member_of(body, node))}
    chosen: list[ast.stmt] = []
    wanted: set[str] = set()
    unstarted: set[str] = set()
    for item in reversed(body[: max(map(body.index, last)) + 1]):
        written = set() if isinstance(item, syntax.Function | ast.ClassDef) else writes(item)
        is_alias = isinstance(item, ast.Assign) and isinstance(
            item.value, ast.Name | ast.Subscript | ast.Attribute
        )
        leads_to_graph = is_alias and any(reads(item) & writes(other) for other in building)
        if (
            item in last
            or written & unstarted
            or (written & wanted and (item in building or leads_to_graph))
        ):
            chosen.append(item)
            wanted = (wanted - written) | reads(item)
            unstarted = (unstarted - written) | _extended(item)
    return chosen[::-1]


def trains(node: ast.AST) -> bool:
    """Whether running it once more would add gradients or take a step."""
    return any(
        syntax.calls(inner, "backward", "manual_backward", "step") for inner in ast.walk(node)
    )


def handles_gradients(node: ast.AST) -> bool:
    """Whether it reads .grad, or clips or unscales it, itself or in a function of its file."""
    called = [
        function
        for call in ast.walk(node)
        if isinstance(call, ast.Call)
        for function in effects.callees(call)
    ]
    for code in (node, *called):
        for inner in ast.walk(code):
            if isinstance(inner, ast.Attribute) and inner.attr in _ON_GRADIENTS:
                return True
            if syntax.calls(inner, *_ON_GRADIENTS):
                return True
    return False


def clears_gradients(node: ast.AST) -> bool:
    return any(syntax.calls(inner, "zero_grad") for inner in ast.walk(node))
