"""Taking a cut out of the way to a loss."""

import ast

from gradsan.fix.edits import flow, intents, scopes
from gradsan.fix.edits.intents import Edits, quote
from gradsan.model.intent import TORCH, Intent
from gradsan.source import files, naming, syntax

_METHODS = ("item", "detach", "cpu", "clone", "requires_grad_", "numpy", "tolist")
_BUILDERS = ("tensor", "as_tensor", "Tensor", "FloatTensor")
_WRAPPERS = (*_BUILDERS, "from_numpy", "Variable", "float", "Parameter")
_Sequence = ast.List | ast.Tuple


def _inner(node: ast.AST | None) -> ast.expr | None:
    """`x` in `x.item()`, `x.data`, `float(x)` and `torch.tensor(x)`."""
    if isinstance(node, ast.Attribute):
        return node.value if node.attr == "data" else None
    if not isinstance(node, ast.Call):
        return None
    if isinstance(node.func, ast.Attribute) and not naming.is_module(node.func.value):
        return node.func.value if node.func.attr in _METHODS else None
    return node.args[0] if node.args and syntax.calls(node, *_WRAPPERS) else None


def _chain(node: ast.expr) -> list[ast.expr]:
    """From the node down to what its cuts are applied to."""
    inner = _inner(node)
    return [node, *_chain(inner)] if inner else [node]


def _outermost(cut: ast.expr) -> ast.expr:
    """With the cuts applied to it, and the `torch.tensor([...])` that it is an item of."""
    whole = cut
    for above in syntax.ancestors(cut):
        if isinstance(above, _Sequence | ast.ListComp):
            cut = above
        elif isinstance(above, ast.expr) and _inner(above) is cut:
            cut = whole = above
        elif not isinstance(above, ast.Attribute | ast.UnaryOp):
            break
    return whole


def without_cut(cut: ast.AST | None) -> list[Edits]:
    """The ways to do it, best first."""
    if not isinstance(cut, ast.expr) or _inner(cut) is None:
        return []
    *cuts, bare = _chain(whole := _outermost(cut))
    if syntax.calls(whole, "Parameter") and isinstance(
        next(iter(syntax.targets(syntax.statement(whole))), 0), ast.Attribute
    ):
        return []  # a module takes nothing else under a parameter's name
    if isinstance(bare, _Sequence | ast.ListComp):
        return [[intents.replace(whole, _stacked(bare, bare))]]
    is_built = any(syntax.calls(one, *_BUILDERS) for one in cuts)
    if is_built and _is_list(bare):
        return [[intents.replace(whole, f"{TORCH}.stack({quote(bare)})"), *_uncut_items(bare)]]
    plain = intents.replace(whole, quote(bare, _cuts_in(bare) if is_built else ()))
    if through := _straight_through(bare):
        return [[intents.replace(whole, through)]]
    targets = [
        node for target in syntax.targets(syntax.statement(whole)) for node in ast.walk(target)
    ]
    into_data = [
        node for node in targets if isinstance(syntax.parent(node), ast.Subscript) and _inner(node)
    ]
    if into_data:  # a write through .data would cut the graph again
        return [
            [plain, *(intents.replace(node, quote(_inner(node) or node)) for node in into_data)]
        ]
    rebuilt = _rebuilt_from(whole)
    return [[plain, *rebuilt], [plain]] if rebuilt else [[plain]]


def _straight_through(value: ast.expr) -> str | None:
    """In `x + (y - x)` the gradients of `x` would cancel, so the cut is meant for the bracket alone."""
    match value:
        case ast.BinOp(
            left=first, op=ast.Add(), right=ast.BinOp(op=ast.Sub(), right=last) as difference
        ):
            if syntax.text(first) == syntax.text(last):
                return f"{quote(first)} + {quote(difference)}.detach()"
    return None


def _cuts_in(value: ast.expr) -> list[Intent]:
    """Those that only make numbers, as in `torch.tensor(a.item() + b.item())`."""
    numbers = [
        node
        for node in ast.walk(value)
        if isinstance(node, ast.Call) and syntax.calls(node, "item", "float")
    ]
    return [intents.replace(node, quote(_chain(node)[-1])) for node in numbers if _inner(node)]


def _stacked(node: ast.expr, whole: ast.expr) -> str:
    if isinstance(node, ast.ListComp):
        return f"{TORCH}.stack({quote(node, [intents.replace(node.elt, _stacked(node.elt, node.elt))])})"
    if isinstance(node, _Sequence):
        return f"{TORCH}.stack([{', '.join(_stacked(item, whole) for item in node.elts)}])"
    model = next((item for item in _items(whole) if syntax.variables(item)), None)
    if model and not syntax.variables(node):  # a number among tensors
        return f"{TORCH}.full_like({quote(_chain(model)[-1])}, {quote(node)})"
    return quote(bare := _chain(node)[-1], _cuts_in(bare))


def _items(node: ast.expr) -> list[ast.expr]:
    return (
        [leaf for item in node.elts for leaf in _items(item)]
        if isinstance(node, _Sequence)
        else [node]
    )


def _is_list(node: ast.expr) -> bool:
    values = scopes.values_of(node) if isinstance(node, ast.Name) else ()
    is_appended_to = f"{syntax.text(node)}.append(" in syntax.file_of(node).text
    return is_appended_to or any(isinstance(value, ast.List | ast.ListComp) for value in values)


def _uncut_items(collection: ast.expr) -> Edits:
    values = scopes.values_of(collection) if isinstance(collection, ast.Name) else ()
    items = [
        item
        for one in values
        if isinstance(one, ast.expr)
        for item in _items(getattr(one, "elt", one))
    ]
    return [intents.replace(item, quote(_chain(item)[-1])) for item in items if _inner(item)]


def _rebuilt_from(cut: ast.expr) -> Edits:
    """Where the function later makes a tensor again of the variable that got the cut value."""
    statement = syntax.statement(cut)
    names = {syntax.identifier(target) for target in syntax.targets(statement)}
    edits: Edits = []
    for node in syntax.own_nodes(syntax.scope(cut)):
        is_later = isinstance(node, ast.Call) and syntax.start(node) > syntax.end(statement)
        if (
            is_later
            and isinstance(node, ast.Call)
            and syntax.calls(node, *_BUILDERS, "from_numpy", "Variable")
        ):
            *_, bare = _chain(whole := _outermost(node))
            if whole is not bare and names & set(map(syntax.identifier, syntax.variables(bare))):
                edits += [one for way in without_cut(whole)[-1:] for one in way[:1]]
    return edits


def rsample(draw: ast.AST | None) -> Intent | None:
    is_draw = (
        isinstance(draw, ast.Call)
        and isinstance(draw.func, ast.Attribute)
        and draw.func.attr == "sample"
    )
    method = getattr(draw, "func", None)
    return intents.replace(method, f"{quote(method.value)}.rsample") if is_draw and method else None


def trainer_without_inference_mode() -> Edits:
    trainers = [node for node in files.mentioning("Trainer") if syntax.calls(node, "Trainer")]
    return [intents.set_keyword(trainer, "inference_mode", "False") for trainer in trainers]


def keep_result(call: ast.AST | None) -> Intent | None:
    """`self.norm(x)` becomes `x = self.norm(x)`."""
    if isinstance(call, ast.Call) and isinstance(statement := syntax.parent(call), ast.Expr):
        first = next(iter(call.args), None)
        return (
            intents.replace(statement, f"{first.id} = {quote(call)}")
            if isinstance(first, ast.Name)
            else None
        )
    return None


def through_wrapper(call: ast.AST | None) -> Intent | None:
    """`model.module(x)` becomes `model(x)`."""
    match call:
        case ast.Call(func=ast.Attribute(attr="module", value=wrapper) as called):
            return intents.replace(called, quote(wrapper))
    return None


def use_result(call: ast.AST | None) -> Edits:
    """After `y = self.layer(x)`, of which nothing is made, the one statement that goes on from `x` takes `y`."""
    match call and syntax.parent(call):
        case (
            ast.Assign(
                targets=[ast.Name(id=result)], value=ast.Call(args=[ast.Name(id=given)])
            ) as statement
        ):
            body = syntax.block(statement)
        case _:
            return [None]
    users = [item for item in body[body.index(statement) + 1 :] if given in flow.reads(item)]
    if len(users) != 1:
        return [None]
    return [
        intents.replace(read, result)
        for read in syntax.variables(users[0])
        if syntax.text(read) == given
    ]
