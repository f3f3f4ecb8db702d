"""The names that the user's code gives to a value."""

import ast
from collections.abc import Iterable

from gradsan.model.holder import Holder
from gradsan.model.site import Stack
from gradsan.source import files, syntax

_PASSES_ON = (
    ast.Tuple,
    ast.List,
    ast.Dict,
    ast.IfExp,
    ast.Starred,
    ast.Subscript,
    ast.Attribute,
    ast.keyword,
)
_MOVES = ("to", "cpu", "cuda", "float", "contiguous", "items", "values")
_PACKS = ("list", "tuple", "dict", "zip", "enumerate", "setattr", "setdefault", "register_buffer")


def assigned(stack: Stack, *, loosely: bool = False, position: int | None = None) -> list[ast.expr]:
    """The targets that receive the value made at a stack, following it out through returns.

    `loosely` also accepts the target of a statement that goes on to compute with the value. `position` is the value's
    place in the tuple that the innermost call gives.
    """
    for level, node in enumerate(map(files.node_at, stack)):
        if node is None:
            break
        if stack[level].function.endswith("<lambda>"):  # compiled, it has a line and no columns
            continue
        holder = syntax.statement(node)
        between = [
            above
            for above in syntax.ancestors(node)
            if syntax.contains(holder, above) and above is not holder
        ]
        if not loosely and any(_computes(above, node) for above in between):
            break
        value = holder.value if isinstance(holder, ast.Return | ast.Expr | ast.Assign) else None
        if isinstance(value, ast.Yield):
            value = value.value
        if isinstance(value, ast.Tuple):
            position = next(
                (i for i, item in enumerate(value.elts) if syntax.contains(item, node)), None
            )
        elif not all(isinstance(above, _PASSES_ON) for above in between):
            position = None
        in_lambda = any(isinstance(above, ast.Lambda) for above in between)
        if (found := syntax.targets(holder)) and not in_lambda:
            first = found[0]
            if (
                isinstance(first, ast.Tuple | ast.List)
                and position is not None
                and position < len(first.elts)
            ):
                return syntax.flatten([first.elts[position]])
            for place in _handed_back(first) if len(found) == 1 else ():
                if outer := assigned(stack[level + 1 :], position=place):
                    return [*outer, first]
            # Of `x = found[key] = ...`, the container outlives the name.
            return [
                target
                for target in syntax.flatten(reversed(found))
                if syntax.identifier(target) != "_"
            ]
        if not (
            in_lambda
            or isinstance(holder, ast.Return)
            or any(isinstance(a, ast.Yield) for a in between)
        ):
            break
    return []


def _handed_back(target: ast.expr) -> list[int | None]:
    """Its place in the `return` that comes next, None for all of it. The caller's name is then the one that lasts."""
    store = syntax.statement(target)
    for node in (store, *syntax.enclosing(store)) if isinstance(target, ast.Name) else ():
        body = syntax.block(node) if isinstance(node, ast.stmt) else []
        if body and (following := body[body.index(node) + 1 :]):  # type: ignore[arg-type]
            returned = following[0].value if isinstance(following[0], ast.Return) else None
            parts = (
                enumerate(returned.elts) if isinstance(returned, ast.Tuple) else [(None, returned)]
            )
            return [
                i
                for i, part in parts
                if isinstance(part, ast.Name) and part.id == syntax.identifier(target)
            ]
    return []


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
    found = set()
    for node in (node for stack in stacks for node in syntax.nodes_at(stack)):
        holder = syntax.statement(node)
        found |= {
            syntax.identifier(variable) for variable in syntax.variables(syntax.header(holder))
        }
        if isinstance(holder, ast.AugAssign):
            found.add(syntax.identifier(holder.target))
    return found


def set_earlier_in_loop(stack: Stack) -> set[str]:
    """The locals that the loop around a place sets before it, and that so cannot come from the round before."""
    found = set()
    for node in syntax.nodes_at(stack):
        for loop in syntax.loops(node)[:1]:
            earlier = [
                item for item in getattr(loop, "body", ()) if syntax.end(item) < syntax.start(node)
            ]
            assignments = [item for item in earlier if isinstance(item, ast.Assign)]
            targets = syntax.flatten(target for item in assignments for target in item.targets)
            found |= {target.id for target in targets if isinstance(target, ast.Name)}
    return found


def as_written(holder: Holder, stacks: Iterable[Stack]) -> str:
    """The holder's variable as the code near these stacks spells it: `self.state` for `model.state`."""
    near = [node for stack in stacks for node in syntax.nodes_at(stack)] if holder.depth else []
    for region in [*map(syntax.statement, near), *map(syntax.scope, near)]:
        attributes = [node for node in syntax.own_nodes(region) if isinstance(node, ast.Attribute)]
        spellings = [
            spelling(node)
            for node in attributes
            if node.attr == holder.identifier and _is_variable(node)
        ]
        if spellings:
            return holder.variable if holder.variable in spellings else spellings[0]
    return holder.variable


def _is_variable(node: ast.Attribute) -> bool:
    above = syntax.parent(node)
    is_method = isinstance(above, ast.Call) and above.func is node
    return not is_method and not any(isinstance(part, ast.Call) for part in ast.walk(node))


def stores(identifier: str) -> list[ast.stmt]:
    """The user's statements that store into a name or attribute, or add to it."""
    found = files.mentioning(identifier, expressions=False)
    return [
        node
        for node in found
        if isinstance(node, ast.stmt) and syntax.stores_into(node, identifier)
    ]


def differentiated(stack: Stack) -> ast.expr | None:
    """The expression whose gradient the call at a stack takes: `loss` in `loss.backward()` and `grad(loss, x)`."""
    call = files.node_at(stack[0]) if stack else None
    return output_of(call) if isinstance(call, ast.Call) else None


def output_of(call: ast.Call) -> ast.expr | None:
    if not syntax.calls(call, "backward", "manual_backward", "grad"):
        return None
    named = syntax.keyword(call, "outputs") or syntax.keyword(call, "tensors")
    first = call.args[0] if call.args else named.value if named else None
    if is_tensor_backward(call):
        assert isinstance(call.func, ast.Attribute)
        return call.func.value
    return first


def is_tensor_backward(call: ast.AST | None) -> bool:
    """Whether it is `tensor.backward(...)`, and not a library's `backward(tensor)`."""
    if not (
        isinstance(call, ast.Call)
        and isinstance(call.func, ast.Attribute)
        and call.func.attr == "backward"
    ):
        return False
    if not call.args and not syntax.keyword(call, "tensors"):
        return True
    if is_module(call.func.value):
        return False
    # A call that has yet to run is known by another with the same callee.
    others = map(files.node_at, list(files.library_backwards))
    callees = {syntax.text(other.func) for other in others if isinstance(other, ast.Call)}
    return syntax.text(call.func) not in callees


def attribute_owner(read: ast.AST | None) -> ast.expr | None:
    """`x` in `x.name` and in `getattr(x, name)`."""
    if isinstance(read, ast.Call) and syntax.calls(read, "getattr") and read.args:
        return read.args[0]
    return read.value if isinstance(read, ast.Attribute) else None


def is_module(node: ast.expr) -> bool:
    """Whether the expression starts with an imported name, as `torch.nn` does."""
    tree = syntax.file_of(node).tree
    if "imported" not in vars(tree):
        imports = [
            one
            for one in syntax.file_of(node).with_word("import", expressions=False)
            if isinstance(one, ast.Import | ast.ImportFrom)
        ]
        aliases = [alias for one in imports for alias in one.names]
        vars(tree)["imported"] = {alias.asname or alias.name.partition(".")[0] for alias in aliases}
    imported = {"torch", "F", "nn", "np"} | vars(tree)[
        "imported"
    ]  # a cell's imports are in another cell
    return syntax.root_name(node) in imported and not any(
        isinstance(part, ast.Call) for part in ast.walk(node)
    )
