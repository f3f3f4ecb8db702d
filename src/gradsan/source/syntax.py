"""Small questions about the syntax trees of loaded files."""

import ast
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeVar, cast

from gradsan.model.site import Site, Stack
from gradsan.source.files import SourceFile, node_at

Function = ast.FunctionDef | ast.AsyncFunctionDef
Loop = ast.For | ast.While | ast.AsyncFor
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
STORING_METHODS = frozenset(
    {"append", "appendleft", "extend", "add", "insert", "put", "push", "update"}
)
_Node = TypeVar("_Node", bound=ast.AST)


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
    return outer is node or outer in ancestors(node)


def statement(node: ast.AST) -> ast.stmt:
    return next(above for above in (node, *ancestors(node)) if isinstance(above, ast.stmt))


def scope(node: ast.AST) -> ast.AST:
    """The function or module that the node is in."""
    for above in ancestors(node):
        if isinstance(above, Function | ast.Module):
            return above
    return node


def enclosing(node: ast.AST) -> Iterator[ast.AST]:
    """Ancestors within the node's own function."""
    for above in ancestors(node):
        if isinstance(above, Function):
            return
        yield above


def loops(node: ast.AST) -> list[ast.AST]:
    """The loops that repeat the node in its own function, innermost first."""
    around: list[ast.AST] = []
    for above in enclosing(node):
        if isinstance(above, ast.For) and contains(above.iter, node):
            continue  # what a loop goes through is evaluated once
        if isinstance(above, Loop | Comprehension):
            around.append(above)
    return around


def innermost_loop(node: ast.AST) -> ast.AST | None:
    return next(iter(loops(node)), None)


def block(node: ast.stmt) -> list[ast.stmt]:
    """The list of statements that the node is one of."""
    for name in ("body", "orelse", "finalbody"):
        body = getattr(parent(node), name, None)
        if isinstance(body, list) and node in body:
            return body
    return [node]


def following(node: ast.stmt) -> list[ast.stmt]:
    """The later statements of the same block."""
    body = block(node)
    return body[body.index(node) + 1 :]


def body_of(node: ast.AST | None) -> list[ast.stmt]:
    return getattr(node, "body", [])


def decorators(node: ast.AST) -> list[ast.expr]:
    return getattr(node, "decorator_list", [])


def member_of(body: Sequence[_Node], node: ast.AST) -> _Node | None:
    """The item of `body` that contains the node."""
    for item in body:
        if contains(item, node):
            return item
    return None


def members_of(body: list[ast.stmt], nodes: Iterable[ast.AST]) -> list[ast.stmt]:
    """The statements of `body` that contain any of the nodes, in the order of the nodes."""
    members = []
    for node in nodes:
        member = member_of(body, node)
        if member and member not in members:
            members.append(member)
    return members


def method_named(owner: ast.AST | None, name: str) -> ast.FunctionDef | None:
    for item in body_of(owner):
        if isinstance(item, ast.FunctionDef) and item.name == name:
            return item
    return None


def find_all(tree: ast.AST, node_type: type[_Node]) -> list[_Node]:
    return [node for node in ast.walk(tree) if isinstance(node, node_type)]


def parameter_names(tree: ast.AST) -> set[str]:
    return {parameter.arg for parameter in find_all(tree, ast.arg)}


def declarations(name: str, function: ast.AST) -> list[ast.stmt]:
    """The `global` and `nonlocal` statements of a function that list the name."""
    statements: list[ast.stmt] = []
    for node in own_nodes(function):
        if isinstance(node, ast.Global | ast.Nonlocal) and name in node.names:
            statements.append(node)
    return statements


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
    function = ".".join(reversed(names)) or "<module>"
    line, column, end_line, end_column = extent(node)
    return Site(file_of(node).path, line, end_line, column, end_column, function)


def nodes_at(stack: Stack) -> list[ast.expr | ast.stmt]:
    return [node for node in map(node_at, stack) if node is not None]


def nodes_at_all(stacks: Iterable[Stack]) -> list[ast.expr | ast.stmt]:
    nodes = []
    for stack in stacks:
        nodes += nodes_at(stack)
    return nodes


def statements_at(stack: Stack) -> list[ast.stmt]:
    return list(map(statement, nodes_at(stack)))


def node_in_scope(stack: Stack, region: ast.AST) -> ast.expr | ast.stmt | None:
    """The innermost code of a stack that stands in this function or module."""
    for node in nodes_at(stack):
        if scope(node) is region:
            return node
    return None


def identifier(node: ast.AST) -> str:
    """`state` for `state`, `self.state`, `self.state[0]` and `state()`."""
    while isinstance(node, ast.Subscript | ast.Starred):
        node = node.value
    if isinstance(node, ast.Call):
        return identifier(node.func)
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return node.attr
    return ""


def root_name(node: ast.AST) -> str:
    """`self` for `self.layers[0].weight`."""
    while isinstance(node, ast.Subscript | ast.Attribute | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def calls(node: ast.AST | None, *names: str) -> bool:
    """Whether the node is a call of a function or method with one of these names."""
    if not isinstance(node, ast.Call) or isinstance(node.func, ast.Subscript):
        return False
    return identifier(node.func) in names


def calls_a_class(node: ast.AST | None) -> bool:
    """A class is known by its capital letter."""
    return isinstance(node, ast.Call) and identifier(node)[:1].isupper()


def has_call(tree: ast.AST, *names: str) -> bool:
    return any(calls(node, *names) for node in ast.walk(tree))


def has_yield(tree: ast.AST) -> bool:
    return bool(find_all(tree, ast.Yield))


def receiver(call: ast.AST) -> ast.expr | None:
    """`x` in `x.method()`."""
    if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
        return call.func.value
    return None


def first_argument(call: ast.AST | None) -> ast.expr | None:
    if isinstance(call, ast.Call) and call.args:
        return call.args[0]
    return None


def keyword(call: ast.AST | None, name: str) -> ast.keyword | None:
    keywords: list[ast.keyword] = getattr(call, "keywords", [])
    for given in keywords:
        if given.arg == name:
            return given
    return None


def variables(
    node: ast.AST, context: type[ast.expr_context] = ast.Load
) -> list[ast.Name | ast.Attribute]:
    """The names and attributes that the code loads, or stores, in the order of the text."""
    mentions = []
    for inner in ast.walk(node):
        if isinstance(inner, ast.Name | ast.Attribute) and isinstance(inner.ctx, context):
            mentions.append(inner)
    return sorted(mentions, key=start)


def identifiers(node: ast.AST, context: type[ast.expr_context] = ast.Load) -> set[str]:
    return set(map(identifier, variables(node, context)))


def reads_of(node: ast.AST, names: Collection[str]) -> list[ast.expr]:
    return [read for read in variables(node) if identifier(read) in names]


def header(node: ast.stmt) -> ast.AST:
    """What a statement evaluates itself, without its body."""
    if isinstance(node, ast.For):
        return node.iter
    if isinstance(node, ast.If | ast.While):
        return node.test
    return node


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
    """`a`, `b` and `c` for the target `a, (b, *c)`."""
    leaves = []
    for node in nodes:
        if isinstance(node, ast.Tuple | ast.List):
            leaves += flatten(node.elts)
        elif isinstance(node, ast.Starred):
            leaves.append(node.value)
        else:
            leaves.append(node)
    return leaves


def stores_into(node: ast.AST, name: str) -> ast.expr | None:
    """The statement's target with this identifier."""
    for target in flatten(targets(node)):
        if identifier(target) == name:
            return target
    return None


def stored_value(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Expr(value=ast.Call(args=[*_, last])):
            return last
        case ast.For() | ast.comprehension():
            return node.iter
        case ast.Assign() | ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr():
            return node.value
    return None


def value_for(target: ast.expr) -> ast.expr | None:
    """What an assignment gives one of its targets, if that is written out."""
    value = stored_value(statement(target))
    above = parent(target)
    if not isinstance(above, ast.Tuple):
        return value
    if isinstance(value, ast.Tuple) and len(value.elts) == len(above.elts):
        return value.elts[above.elts.index(target)]
    return None
