"""The names that the user's code gives to a value."""

import ast
from collections.abc import Iterable
from itertools import takewhile

from gradsan.model.holder import Holder
from gradsan.model.site import Stack
from gradsan.source import files, syntax

_PASSES_ON = (
    ast.Tuple
    | ast.List
    | ast.Dict
    | ast.IfExp
    | ast.Starred
    | ast.Subscript
    | ast.Attribute
    | ast.keyword
)
_MOVES = ("to", "cpu", "cuda", "float", "contiguous", "items", "values")
_PACKS = ("list", "tuple", "dict", "zip", "enumerate", "setattr", "setdefault", "register_buffer")


def assigned(stack: Stack, *, loosely: bool = False, position: int | None = None) -> list[ast.expr]:
    """The targets that receive the value made at a stack, following it out through returns.

    `loosely` also accepts the target of a statement that goes on to compute with the value.
    `position` is the value's index in the tuple that the innermost call gives.
    """
    for level, site in enumerate(stack):
        node = files.node_at(site)
        if node is None:
            break
        if site.function.endswith("<lambda>"):  # compiled, it has a line and no columns
            continue
        statement = syntax.statement(node)
        around = _expressions_around(node)
        if not loosely and any(_computes(above, node) for above in around):
            break
        position = _position_in(statement, node, position)
        if ast.Lambda in map(type, around):
            continue
        if targets := syntax.targets(statement):
            return _receivers(targets, position, stack[level + 1 :])
        if not isinstance(statement, ast.Return) and ast.Yield not in map(type, around):
            break
    return []


def _expressions_around(node: ast.AST) -> list[ast.AST]:
    """The nodes between a node and its statement."""
    if isinstance(node, ast.stmt):
        return []
    return list(takewhile(lambda above: not isinstance(above, ast.stmt), syntax.ancestors(node)))


def _position_in(statement: ast.stmt, node: ast.AST, position: int | None) -> int | None:
    """A value's index in the tuple that a statement gives, from its index in the node's result."""
    value = None
    if isinstance(statement, ast.Return | ast.Expr | ast.Assign):
        value = statement.value
    if isinstance(value, ast.Yield):
        value = value.value
    if isinstance(value, ast.Tuple):
        item = syntax.member_of(value.elts, node)
        return value.elts.index(item) if item else None
    if all(isinstance(above, _PASSES_ON) for above in _expressions_around(node)):
        return position
    return None


def _receivers(targets: list[ast.expr], position: int | None, callers: Stack) -> list[ast.expr]:
    """Of a statement's targets, those that get the value, the longest-lived first."""
    first = targets[0]
    if (
        isinstance(first, ast.Tuple | ast.List)
        and position is not None
        and position < len(first.elts)
    ):
        return syntax.flatten([first.elts[position]])
    if len(targets) == 1 and isinstance(first, ast.Name):
        for returned_at in _positions_returned(first):
            if outer := assigned(callers, position=returned_at):
                return [*outer, first]
    # Of `x = cache[key] = ...`, the container outlives the name.
    flat = syntax.flatten(reversed(targets))
    return [target for target in flat if syntax.identifier(target) != "_"]


def _positions_returned(target: ast.Name) -> list[int | None]:
    """Where the next statement returns a variable: its indices in a tuple, or None if alone."""
    match _next_statement(syntax.statement(target)):
        case ast.Return(value=ast.Name(id=target.id)):
            return [None]
        case ast.Return(value=ast.Tuple(elts=items)):
            return [
                i
                for i, item in enumerate(items)
                if isinstance(item, ast.Name) and item.id == target.id
            ]
    return []


def _next_statement(statement: ast.stmt) -> ast.stmt | None:
    for node in (statement, *syntax.enclosing(statement)):
        if isinstance(node, ast.stmt) and (later := syntax.following(node)):
            return later[0]
    return None


def _computes(around: ast.AST, value: ast.AST) -> bool:
    """Whether an expression makes a new tensor of the value, and does not just pack or move it."""
    if isinstance(around, ast.Call):
        name = syntax.identifier(around.func)
        if syntax.contains(around.func, value):
            return name not in _MOVES
        return not (name in syntax.STORING_METHODS or name in _PACKS or name[:1].isupper())
    return isinstance(around, ast.BinOp | ast.UnaryOp | ast.Compare)


def spelling(target: ast.expr) -> str:
    """`self.keys` for `self.keys[:n]`; a string key is part of the name."""
    while isinstance(target, ast.Subscript) and not _is_string(target.slice):
        target = target.value
    return " ".join(syntax.text(target).split())


def _is_string(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def assigned_names(stack: Stack, *, loosely: bool = False) -> list[str]:
    return [spelling(target) for target in assigned(stack, loosely=loosely)]


def read_at(stacks: Iterable[Stack]) -> set[str]:
    """The identifiers that the statements on these stacks read."""
    names = set()
    for statement in map(syntax.statement, syntax.nodes_at_all(stacks)):
        names |= syntax.identifiers(syntax.header(statement))
        if isinstance(statement, ast.AugAssign):
            names.add(syntax.identifier(statement.target))
    return names


def set_earlier_in_loop(stack: Stack) -> set[str]:
    """The locals that the loop around a place sets before it, so not in the round before."""
    names = set()
    for node in syntax.nodes_at(stack):
        for item in syntax.body_of(syntax.innermost_loop(node)):
            if isinstance(item, ast.Assign) and syntax.end(item) < syntax.start(node):
                targets = syntax.flatten(item.targets)
                names |= {target.id for target in targets if isinstance(target, ast.Name)}
    return names


def as_written(holder: Holder, stacks: Iterable[Stack]) -> str:
    """The holder's variable as code near these stacks spells it: `self.state` for `model.state`."""
    if not holder.depth:
        return holder.variable
    near = syntax.nodes_at_all(stacks)
    for region in [*map(syntax.statement, near), *map(syntax.scope, near)]:
        spellings = []
        for node in syntax.own_nodes(region):
            if (
                isinstance(node, ast.Attribute)
                and node.attr == holder.identifier
                and _is_variable(node)
            ):
                spellings.append(spelling(node))
        if holder.variable in spellings:
            break
        if spellings:
            return spellings[0]
    return holder.variable


def _is_variable(node: ast.Attribute) -> bool:
    above = syntax.parent(node)
    if isinstance(above, ast.Call) and above.func is node:
        return False
    return not syntax.find_all(node, ast.Call)


def stores(identifier: str) -> list[ast.stmt]:
    """The user's statements that store into a name or attribute, or add to it."""
    statements = []
    for node in files.mentioning(identifier, expressions=False):
        if isinstance(node, ast.stmt) and syntax.stores_into(node, identifier):
            statements.append(node)
    return statements


def assignments(identifier: str) -> list[ast.Assign]:
    return [store for store in stores(identifier) if isinstance(store, ast.Assign)]


def assigned_values(identifier: str) -> list[ast.expr]:
    """What the user's code assigns to a name or attribute, where that is written out."""
    values = []
    for store in assignments(identifier):
        target = syntax.stores_into(store, identifier)
        if target and (value := syntax.value_for(target)):
            values.append(value)
    return values


def calls_of(name: str) -> list[ast.Call]:
    """The calls of a function or method with this name, in all the user's files."""
    nodes = files.mentioning(name)
    return [node for node in nodes if isinstance(node, ast.Call) and syntax.calls(node, name)]


def differentiated(stack: Stack) -> ast.expr | None:
    """The `output_of` the call at a stack."""
    call = files.innermost_node(stack)
    return output_of(call) if isinstance(call, ast.Call) else None


def output_of(call: ast.Call) -> ast.expr | None:
    """What a call differentiates: `loss` in `loss.backward()` and in `grad(loss, x)`."""
    if not syntax.calls(call, "backward", "manual_backward", "grad"):
        return None
    if is_tensor_backward(call):
        return syntax.receiver(call)
    if call.args:
        return call.args[0]
    named = syntax.keyword(call, "outputs") or syntax.keyword(call, "tensors")
    return named.value if named else None


def is_tensor_backward(call: ast.AST | None) -> bool:
    """Whether the call is `tensor.backward(...)`, and not a library's `backward(tensor)`."""
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute):
        return False
    if call.func.attr != "backward":
        return False
    if not call.args and not syntax.keyword(call, "tensors"):
        return True
    if is_module(call.func.value):
        return False
    # A call that has yet to run is known by another with the same callee.
    for other in map(files.node_at, list(files.library_backwards)):
        if isinstance(other, ast.Call) and syntax.text(other.func) == syntax.text(call.func):
            return False
    return True


def attribute_owner(read: ast.AST | None) -> ast.expr | None:
    """`x` in `x.name` and in `getattr(x, name)`."""
    if isinstance(read, ast.Attribute):
        return read.value
    if syntax.calls(read, "getattr"):
        return syntax.first_argument(read)
    return None


def is_module(node: ast.expr) -> bool:
    """Whether the expression starts with an imported name, as `torch.nn` does."""
    if syntax.root_name(node) not in _imported_names(syntax.file_of(node)):
        return False
    return not syntax.find_all(node, ast.Call)


def _imported_names(source: files.SourceFile) -> set[str]:
    """The names are worked out once, and kept on the file's tree."""
    names: set[str] | None = vars(source.tree).get("imported")
    if names is None:
        names = {"torch", "F", "nn", "np"}  # a notebook cell's imports are in another cell
        for node in source.with_word("import", expressions=False):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names.update(alias.asname or alias.name.partition(".")[0] for alias in node.names)
        vars(source.tree)["imported"] = names
    return names
