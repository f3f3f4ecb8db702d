"""Small questions about the syntax trees of loaded files."""

import ast
from collections.abc import Iterable, Iterator
from typing import cast

from gradsan.model.site import Site, Stack
from gradsan.source.files import SourceFile, node_at

Function = ast.FunctionDef | ast.AsyncFunctionDef
Loop = ast.For | ast.While | ast.AsyncFor
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
STORING_METHODS = frozenset(
    {"append", "appendleft", "extend", "add", "insert", "put", "push", "update"}
)


def parent(node: ast.AST) -> ast.AST | None:
    return cast(ast.AST | None, vars(node).get("parent"))


def file_of(node: ast.AST) -> SourceFile:
    return cast(SourceFile, vars(node)["source_file"])


def ancestors(node: ast.AST) -> Iterator[ast.AST]:
    above = parent(node)
    while above is not None:
        yield above
        above = parent(above)


def contains(outer: ast.AST, node: ast.AST) -> bool:
    return outer is node or any(above is outer for above in ancestors(node))


def statement(node: ast.AST) -> ast.stmt:
    return next(above for above in (node, *ancestors(node)) if isinstance(above, ast.stmt))


def scope(node: ast.AST) -> ast.AST:
    """The function or module that the node is in."""
    return next(
        (above for above in ancestors(node) if isinstance(above, Function | ast.Module)), node
    )


def enclosing(node: ast.AST) -> Iterator[ast.AST]:
    """Ancestors within the node's own function."""
    for above in ancestors(node):
        if isinstance(above, Function):
            return
        yield above


def loops(node: ast.AST) -> list[ast.AST]:
    """The loops that repeat the node in its own function, innermost first."""
    around = [above for above in enclosing(node) if isinstance(above, Loop | Comprehension)]
    return [
        loop for loop in around if not (isinstance(loop, ast.For) and contains(loop.iter, node))
    ]


def block(node: ast.stmt) -> list[ast.stmt]:
    above = parent(node)
    bodies = (getattr(above, name, ()) for name in ("body", "orelse", "finalbody"))
    return next((body for body in bodies if isinstance(body, list) and node in body), [node])


def member_of(body: list[ast.stmt], node: ast.AST) -> ast.stmt | None:
    return next((item for item in body if contains(item, node)), None)


def own_nodes(function: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a scope, without those of the functions and classes in it."""
    pending = list(ast.iter_child_nodes(function))
    for node in pending:
        yield node
        if not isinstance(node, Function | ast.ClassDef):
            pending.extend(ast.iter_child_nodes(node))


def start(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def end(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)


def span(node: ast.AST) -> tuple[int, int]:
    source = file_of(node)
    return source.offset(*start(node)), source.offset(*end(node))


def extent(node: ast.AST) -> tuple[int, int, int, int]:
    return *start(node), *end(node)


def is_elif(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and file_of(node).text.startswith("elif", span(node)[0])


def text(node: ast.AST) -> str:
    first, last = span(node)
    return file_of(node).text[first:last]


def site_of(node: ast.AST) -> Site:
    names = [above.name for above in ancestors(node) if isinstance(above, Function | ast.ClassDef)]
    (line, column), (end_line, end_column) = start(node), end(node)
    return Site(
        file_of(node).path,
        line,
        end_line,
        column,
        end_column,
        ".".join(reversed(names)) or "<module>",
    )


def nodes_at(stack: Stack) -> list[ast.expr | ast.stmt]:
    return [node for node in map(node_at, stack) if node is not None]


def identifier(node: ast.AST) -> str:
    """`state` for `state`, `self.state`, `self.state[0]` and `state()`."""
    while isinstance(node, ast.Subscript | ast.Starred):
        node = node.value
    if isinstance(node, ast.Call):
        return identifier(node.func)
    return (
        node.id
        if isinstance(node, ast.Name)
        else node.attr
        if isinstance(node, ast.Attribute)
        else ""
    )


def root_name(node: ast.AST) -> str:
    while isinstance(node, ast.Subscript | ast.Attribute | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def calls(node: ast.AST | None, *names: str) -> bool:
    return (
        isinstance(node, ast.Call)
        and identifier(node.func) in names
        and not isinstance(node.func, ast.Subscript)
    )


def keyword(call: ast.AST | None, name: str) -> ast.keyword | None:
    return next((given for given in getattr(call, "keywords", ()) if given.arg == name), None)


def variables(
    node: ast.AST, context: type[ast.expr_context] = ast.Load
) -> list[ast.Name | ast.Attribute]:
    found = [
        n
        for n in ast.walk(node)
        if isinstance(n, ast.Name | ast.Attribute) and isinstance(n.ctx, context)
    ]
    return sorted(found, key=start)


def header(node: ast.stmt) -> ast.AST:
    """What a statement evaluates itself, without its body."""
    return (
        node.iter
        if isinstance(node, ast.For)
        else node.test
        if isinstance(node, ast.If | ast.While)
        else node
    )


def targets(node: ast.AST) -> list[ast.expr]:
    """What a statement stores into: assigned names, or the container that it adds to."""
    if isinstance(node, ast.Assign):
        return node.targets
    if isinstance(
        node, ast.AugAssign | ast.AnnAssign | ast.For | ast.NamedExpr | ast.comprehension
    ):
        return [node.target]
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        method = node.value.func
        if isinstance(method, ast.Attribute) and method.attr in STORING_METHODS:
            return [method.value]
    return []


def flatten(nodes: Iterable[ast.expr]) -> list[ast.expr]:
    found = []
    for node in nodes:
        if isinstance(node, ast.Tuple | ast.List):
            found += flatten(node.elts)
        else:
            found.append(node.value if isinstance(node, ast.Starred) else node)
    return found


def stores_into(node: ast.AST, name: str) -> ast.expr | None:
    return next((target for target in flatten(targets(node)) if identifier(target) == name), None)


def stored_value(node: ast.AST) -> ast.expr | None:
    if isinstance(node, ast.Expr):
        return node.value.args[-1] if isinstance(node.value, ast.Call) and node.value.args else None
    if isinstance(node, ast.For | ast.comprehension):
        return node.iter
    return (
        node.value
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.NamedExpr)
        else None
    )


def value_for(target: ast.expr) -> ast.expr | None:
    """What an assignment gives one of its targets, if that is written out."""
    value, above = stored_value(statement(target)), parent(target)
    if isinstance(above, ast.Tuple):
        is_paired = isinstance(value, ast.Tuple) and len(value.elts) == len(above.elts)
        return (
            value.elts[above.elts.index(target)]
            if isinstance(value, ast.Tuple) and is_paired
            else None
        )
    return value
