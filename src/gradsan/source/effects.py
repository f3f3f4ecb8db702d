"""What evaluating a piece of code may do besides giving a value, as far as its text tells."""

import ast
from collections.abc import Sequence

from gradsan.source import naming, syntax


def _names(words: str) -> frozenset[str]:
    return frozenset(words.split())


_PURE = _names(
    "detach clone contiguous cpu float double item size dim numel t transpose"
    " view reshape flatten squeeze unsqueeze permute mean abs pow square sqrt exp"
    " stack cat zeros ones full zeros_like ones_like full_like is_tensor no_grad"
    " parameters Parameter ModuleList ModuleDict ParameterList ParameterDict"
    " items keys values type hasattr isinstance len range int"
)
_CONSUMING = _names("list tuple dict sum deque _make")
"""Calls that are pure unless they are given an iterator, which they use up."""
_ADVANCING = _names(
    "next __next__ send pop popleft popitem read readline recv get_nowait input"
    " step backward manual_backward zero_grad"
)
"""Calls that take the next item of something, or move the training on."""
_MUTATING = (syntax.STORING_METHODS - {"add"}) | _names("clear remove write load_state_dict")
"""add() is left out: on a set a second call changes nothing, and on a tensor it is pure."""
_ALIASING = _names(
    "view view_as reshape detach t T transpose permute squeeze unsqueeze flatten"
    " narrow select diagonal expand chunk split unbind contiguous to float cpu"
)
"""Methods and attributes whose result may share the tensor's memory."""
_Display = ast.List | ast.Dict | ast.Set | syntax.Comprehension
_Fresh = ast.Call | ast.BinOp | ast.UnaryOp | ast.Constant | _Display
"""Expressions that give a new object."""


def may_have_effect(node: ast.AST) -> bool:
    """Judges the node itself, without its operands. Any call may, unless it is known not to."""
    if isinstance(node, ast.Call):
        return not _is_pure(node)
    if isinstance(node, ast.Subscript):
        return not isinstance(node.ctx, ast.Load)
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.BinOp):
        # `x = 0.9 * x` has the effect of `x *= 0.9`.
        return ast.unparse(node.targets[0]) in map(ast.unparse, ast.walk(node.value))
    return isinstance(node, ast.AugAssign | ast.NamedExpr | ast.Await | ast.Yield | ast.YieldFrom)


def _is_pure(call: ast.Call) -> bool:
    if syntax.keyword(call, "out") or syntax.keyword(call, "inplace"):
        return False
    if syntax.calls(call, *_CONSUMING):
        if not call.args:
            return True
        if isinstance(call.args[0], ast.List | ast.Tuple | ast.Constant | syntax.Comprehension):
            return True
        return syntax.calls(call.args[0], *_PURE)
    return syntax.calls(call, *_PURE) or ast.unparse(call.func).endswith("dataclasses.replace")


def is_in_place_method(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def written_by(node: ast.AST) -> ast.expr | None:
    """The expression for the tensor that the node writes into, if it is a write."""
    match node:
        case ast.AugAssign():
            return node.target
        case ast.Assign():
            for target in syntax.flatten(node.targets):
                if isinstance(target, ast.Subscript):
                    return target.value
        case ast.Subscript(ctx=ast.Store()):
            return node.value
        case ast.Call():
            return _written_by_call(node)
    return None


def _written_by_call(call: ast.Call) -> ast.expr | None:
    if out := syntax.keyword(call, "out"):
        return out.value
    name = syntax.identifier(call)
    if name == "load_state_dict" or is_in_place_method(name):
        receiver = syntax.receiver(call)
        if receiver and not naming.is_module(receiver):
            return receiver
        return syntax.first_argument(call)
    in_place = syntax.keyword(call, "inplace")
    if in_place and ast.unparse(in_place.value) != "False":
        return syntax.first_argument(call)
    return None


def base(node: ast.expr) -> ast.expr:
    """`x` for `x[0].view(-1).add_(1)`."""
    while True:
        match node:
            case ast.Subscript(value=inner):
                node = inner
            case ast.Attribute(inner, name) if name in _ALIASING:
                node = inner
            case ast.Call(ast.Attribute(inner, name)) if name in _ALIASING or name.endswith("_"):
                node = inner
            case _:
                return node


def can_run_again(nodes: Sequence[ast.AST]) -> bool:
    """Whether code takes no step, uses nothing up, and writes only into what it makes.

    `nodes` are all the nodes of that code.
    """
    made = _made_by(nodes)
    for node in nodes:
        if _advances(node, set()):
            return False
        target = _changed_by(node)
        if target is None:
            continue
        changed = base(target)
        if not isinstance(changed, _Fresh) and ast.unparse(changed) not in made:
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
    match node:
        case ast.Assign():
            return None  # its targets are nodes of their own
        case ast.Subscript() if _is_entry_of_a_cache(node):
            return None
        case ast.Call(func=ast.Attribute(container, method)) if method in _MUTATING:
            return container
    return written_by(node)


def _is_entry_of_a_cache(item: ast.Subscript) -> bool:
    """Whether the item is a dict's entry, which a store binds anew as it would a variable.

    A dict is known by a string for a key, or by a test with `in`.
    """
    if isinstance(item.slice, ast.Constant) and isinstance(item.slice.value, str):
        return True
    for node in syntax.own_nodes(syntax.scope(item)):
        match node:
            case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[container]):
                if ast.unparse(container) == ast.unparse(item.value):
                    return True
    return False


def _advances(node: ast.AST, visited: set[ast.AST]) -> bool:
    """Whether a call takes a step or an item, itself or in a function of the same file."""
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
    """The functions of the same file that a call may run."""
    match call.func:
        case ast.Name(id=name) | ast.Attribute(value=ast.Name(id="self"), attr=name):
            nodes = syntax.file_of(call).with_word(f"def {name}", expressions=False)
            return [
                node for node in nodes if isinstance(node, syntax.Function) and node.name == name
            ]
    return []
