"""What evaluating a piece of code may do besides giving a value, as far as its text tells."""

import ast
from collections.abc import Sequence

from gradsan.source import naming, syntax

_PURE = frozenset(
    {
        "detach",
        "clone",
        "contiguous",
        "cpu",
        "float",
        "double",
        "item",
        "size",
        "dim",
        "numel",
        "t",
        "transpose",
    }
    | {
        "view",
        "reshape",
        "flatten",
        "squeeze",
        "unsqueeze",
        "permute",
        "mean",
        "abs",
        "pow",
        "square",
        "sqrt",
        "exp",
    }
    | {
        "stack",
        "cat",
        "zeros",
        "ones",
        "full",
        "zeros_like",
        "ones_like",
        "full_like",
        "is_tensor",
        "no_grad",
    }
    | {"parameters", "Parameter", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict"}
    | {"items", "keys", "values", "type", "hasattr", "isinstance", "len", "range", "int"}
)
_READ_TO_THE_END = frozenset({"list", "tuple", "dict", "sum", "deque", "_make"})
"""They are pure unless they are given an iterator, which they use up."""
_ADVANCING = frozenset(
    {
        "next",
        "__next__",
        "send",
        "pop",
        "popleft",
        "popitem",
        "read",
        "readline",
        "recv",
        "get_nowait",
        "input",
    }
    | {"step", "backward", "manual_backward", "zero_grad"}
)
_CHANGING = syntax.STORING_METHODS - {"add"} | {"clear", "remove", "write", "load_state_dict"}
"""A set's add() is left out: a second call changes nothing, and a tensor has a pure method of that name."""
_Fresh = (
    ast.Call
    | ast.BinOp
    | ast.UnaryOp
    | ast.Constant
    | ast.List
    | ast.Dict
    | ast.Set
    | syntax.Comprehension
)
_ALIASING = frozenset(
    {
        "view",
        "view_as",
        "reshape",
        "detach",
        "t",
        "T",
        "transpose",
        "permute",
        "squeeze",
        "unsqueeze",
        "flatten",
    }
    | {
        "narrow",
        "select",
        "diagonal",
        "expand",
        "chunk",
        "split",
        "unbind",
        "contiguous",
        "to",
        "float",
        "cpu",
    }
)


def may_have_effect(node: ast.AST) -> bool:
    """Of the node itself, without its operands. Any call may, unless it is known not to."""
    if isinstance(node, ast.Call):
        return not _is_pure(node)
    if isinstance(node, ast.Subscript):
        return not isinstance(node.ctx, ast.Load)
    if isinstance(node, ast.Assign) and isinstance(
        node.value, ast.BinOp
    ):  # `x = 0.9 * x` is `x *= 0.9`
        return ast.unparse(node.targets[0]) in map(ast.unparse, ast.walk(node.value))
    return isinstance(node, ast.AugAssign | ast.NamedExpr | ast.Await | ast.Yield | ast.YieldFrom)


def _is_pure(call: ast.Call) -> bool:
    if syntax.keyword(call, "out") or syntax.keyword(call, "inplace"):
        return False
    if syntax.calls(call, *_READ_TO_THE_END):
        if not call.args or isinstance(
            call.args[0], ast.List | ast.Tuple | ast.Constant | syntax.Comprehension
        ):
            return True
        return syntax.calls(call.args[0], *_PURE)
    return syntax.calls(call, *_PURE) or ast.unparse(call.func).endswith("dataclasses.replace")


def is_in_place_method(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def written_by(node: ast.AST) -> ast.expr | None:
    """How the code of a write spells its target."""
    if isinstance(node, ast.AugAssign):
        return node.target
    if isinstance(node, ast.Assign):
        return next(
            (t.value for t in syntax.flatten(node.targets) if isinstance(t, ast.Subscript)), None
        )
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        return node.value
    if not isinstance(node, ast.Call):
        return None
    name, in_place = syntax.identifier(node), syntax.keyword(node, "inplace")
    if out := syntax.keyword(node, "out"):
        return out.value
    if name == "load_state_dict" or is_in_place_method(name):
        is_method = isinstance(node.func, ast.Attribute) and not naming.is_module(node.func.value)
        return (
            node.func.value
            if is_method and isinstance(node.func, ast.Attribute)
            else next(iter(node.args), None)
        )
    return (
        next(iter(node.args), None) if in_place and ast.unparse(in_place.value) != "False" else None
    )


def base(node: ast.expr) -> ast.expr:
    """`x` for `x[0].view(-1).add_(1)`."""
    while True:
        name = syntax.identifier(node)
        if isinstance(node, ast.Subscript) or (
            isinstance(node, ast.Attribute) and name in _ALIASING
        ):
            node = node.value
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if name not in _ALIASING and not name.endswith("_"):
                return node
            node = node.func.value
        else:
            return node


def can_run_again(nodes: Sequence[ast.AST]) -> bool:
    """Whether code, given as all its nodes, takes no step, uses nothing up, and writes only into what it makes."""
    own = _made_by(nodes)
    for node in nodes:
        if _advances(node, set()):
            return False
        if (target := _changed_by(node)) is None:
            continue
        changed = base(target)
        if not isinstance(changed, _Fresh) and ast.unparse(changed) not in own:
            return False
    return True


def _made_by(nodes: Sequence[ast.AST]) -> set[str]:
    """The variables that the code gives new objects."""
    made = set()
    for node in nodes:
        if not isinstance(node, ast.Assign):
            continue
        for target in syntax.flatten(node.targets):
            value = syntax.value_for(target) or node.value
            if isinstance(base(value), _Fresh):
                made.add(ast.unparse(target))
    return made


def _changed_by(node: ast.AST) -> ast.expr | None:
    if isinstance(node, ast.Assign):
        return None  # its targets are nodes of their own
    if isinstance(node, ast.Subscript) and _is_entry_of_a_cache(node):
        return None
    if (
        isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
        and node.func.attr in _CHANGING
    ):
        return node.func.value
    return written_by(node)


def _is_entry_of_a_cache(item: ast.Subscript) -> bool:
    """A dict's entry is bound anew, as a variable is. It is known by a string for a key, or by a test with `in`."""
    if isinstance(item.slice, ast.Constant) and isinstance(item.slice.value, str):
        return True
    for node in syntax.own_nodes(syntax.scope(item)):
        match node:
            case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[container]):
                if ast.unparse(container) == ast.unparse(item.value):
                    return True
    return False


def _advances(node: ast.AST, visited: set[ast.AST]) -> bool:
    """Whether it takes a step or an item, itself or in a function of the same file."""
    if not isinstance(node, ast.Call):
        return False
    if syntax.calls(node, *_ADVANCING) and not _is_method_of_own_class(node):
        return True
    for function in callees(node):
        if function not in visited:
            visited.add(function)
            if any(_advances(inner, visited) for inner in ast.walk(function)):
                return True
    return False


def _is_method_of_own_class(call: ast.Call) -> bool:
    """A model's own `self.step(x)` is judged by its body."""
    return isinstance(call.func, ast.Attribute) and bool(callees(call))


def callees(call: ast.Call) -> list[ast.stmt]:
    """The functions of the same file that it may call."""
    match call.func:
        case ast.Name(id=name) | ast.Attribute(value=ast.Name(id="self"), attr=name):
            found = syntax.file_of(call).with_word(f"def {name}", expressions=False)
            return [
                node for node in found if isinstance(node, syntax.Function) and node.name == name
            ]
    return []
