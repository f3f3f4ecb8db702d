"""Taking a cut out of the way to a loss."""

import ast

from gradsan.fix.edits import flow, intents, scopes
from gradsan.fix.edits.intents import Edits, quote
from gradsan.model.intent import TORCH, Intent
from gradsan.source import naming, syntax

_METHODS = ("item", "detach", "cpu", "clone", "requires_grad_", "numpy", "tolist")
_BUILDERS = ("tensor", "as_tensor", "Tensor", "FloatTensor")
_WRAPPERS = (*_BUILDERS, "from_numpy", "Variable", "float", "Parameter")
_Sequence = ast.List | ast.Tuple


def _inner(node: ast.AST | None) -> ast.expr | None:
    """`x` in `x.item()`, `x.data`, `float(x)` and `torch.tensor(x)`."""
    match node:
        case ast.Attribute(value=tensor, attr="data"):
            return tensor
        case ast.Call(func=ast.Attribute(value=tensor, attr=name)) if not naming.is_module(tensor):
            if name in _METHODS:
                return tensor
        case ast.Call(args=[tensor, *_]) if syntax.calls(node, *_WRAPPERS):
            return tensor
    return None


def _chain(node: ast.expr) -> list[ast.expr]:
    """From the node down to what its cuts are applied to."""
    chain = [node]
    while inner := _inner(chain[-1]):
        chain.append(inner)
    return chain


def _uncut(node: ast.expr) -> ast.expr:
    return _chain(node)[-1]


def _outermost(cut: ast.expr) -> ast.expr:
    """The cut with the further cuts applied to it, and any `torch.tensor([...])` around it."""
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
    """The ways to remove a cut, best first."""
    if not isinstance(cut, ast.expr) or _inner(cut) is None:
        return []
    whole = _outermost(cut)
    *cuts, bare = _chain(whole)
    targets = syntax.targets(syntax.statement(whole))
    if syntax.calls(whole, "Parameter") and targets and isinstance(targets[0], ast.Attribute):
        return []  # a module takes nothing else under a parameter's name
    if isinstance(bare, _Sequence | ast.ListComp):
        return [[intents.replace(whole, _stacked(bare, bare))]]
    inner_edits: Edits = []
    if any(syntax.calls(node, *_BUILDERS) for node in cuts):
        if _is_list(bare):
            return [[intents.replace(whole, f"{TORCH}.stack({quote(bare)})"), *_uncut_items(bare)]]
        inner_edits = _without_numbers(bare)
    if through := _straight_through(bare):
        return [[intents.replace(whole, through)]]

    plain = intents.replace(whole, quote(bare, inner_edits))
    if uncut_targets := _without_data(targets):
        return [[plain, *uncut_targets]]
    if rebuilt := _rebuilt_from(whole):
        return [[plain, *rebuilt], [plain]]
    return [[plain]]


def _without_data(targets: list[ast.expr]) -> Edits:
    """`out.data[i] = ...` becomes `out[i] = ...`: a write through .data cuts the graph again."""
    edits: Edits = []
    for target in targets:
        for node in ast.walk(target):
            if isinstance(syntax.parent(node), ast.Subscript) and (tensor := _inner(node)):
                edits.append(intents.replace(node, quote(tensor)))
    return edits


def _straight_through(value: ast.expr) -> str | None:
    """In `x + (y - x)` the gradients of `x` would cancel, so the cut is meant for the bracket."""
    match value:
        case ast.BinOp(first, ast.Add(), ast.BinOp(_, ast.Sub(), last) as difference):
            if syntax.text(first) == syntax.text(last):
                return f"{quote(first)} + {quote(difference)}.detach()"
    return None


def _without_numbers(value: ast.expr) -> Edits:
    """Removes the cuts that only make numbers, as in `torch.tensor(a.item() + b.item())`."""
    edits: Edits = []
    for call in syntax.find_all(value, ast.Call):
        if syntax.calls(call, "item", "float") and _inner(call):
            edits.append(intents.replace(call, quote(_uncut(call))))
    return edits


def _stacked(node: ast.expr, whole: ast.expr) -> str:
    """The code for one part of `whole`, a nested list, with torch.stack() at each level."""
    if isinstance(node, ast.ListComp):
        change = intents.replace(node.elt, _stacked(node.elt, node.elt))
        return f"{TORCH}.stack({quote(node, [change])})"
    if isinstance(node, _Sequence):
        items = ", ".join(_stacked(item, whole) for item in node.elts)
        return f"{TORCH}.stack([{items}])"
    if not syntax.variables(node):  # a number among tensors
        for item in _items(whole):
            if syntax.variables(item):
                return f"{TORCH}.full_like({quote(_uncut(item))}, {quote(node)})"
    bare = _uncut(node)
    return quote(bare, _without_numbers(bare))


def _items(node: ast.expr) -> list[ast.expr]:
    if not isinstance(node, _Sequence):
        return [node]
    items = []
    for item in node.elts:
        items += _items(item)
    return items


def _is_list(node: ast.expr) -> bool:
    if f"{syntax.text(node)}.append(" in syntax.file_of(node).text:
        return True
    if not isinstance(node, ast.Name):
        return False
    return any(isinstance(value, ast.List | ast.ListComp) for value in scopes.values_of(node))


def _uncut_items(collection: ast.expr) -> Edits:
    if not isinstance(collection, ast.Name):
        return []
    edits: Edits = []
    for value in scopes.values_of(collection):
        if isinstance(value, ast.arg):
            continue
        for item in _items(getattr(value, "elt", value)):
            if _inner(item):
                edits.append(intents.replace(item, quote(_uncut(item))))
    return edits


def _rebuilt_from(cut: ast.expr) -> Edits:
    """Removes the later calls that make a tensor again of the variable that got the cut value."""
    statement = syntax.statement(cut)
    names = set(map(syntax.identifier, syntax.targets(statement)))
    edits: Edits = []
    for node in syntax.own_nodes(syntax.scope(cut)):
        if not isinstance(node, ast.Call) or syntax.start(node) <= syntax.end(statement):
            continue
        if not syntax.calls(node, *_BUILDERS, "from_numpy", "Variable"):
            continue
        whole = _outermost(node)
        if names & syntax.identifiers(_uncut(whole)) and (alternatives := without_cut(whole)):
            edits.append(alternatives[-1][0])
    return edits


def rsample(draw: ast.AST | None) -> Intent | None:
    match draw:
        case ast.Call(func=ast.Attribute(value=distribution, attr="sample") as method):
            return intents.replace(method, f"{quote(distribution)}.rsample")
    return None


def trainer_without_inference_mode() -> Edits:
    trainers = naming.calls_of("Trainer")
    return [intents.set_keyword(trainer, "inference_mode", "False") for trainer in trainers]


def keep_result(call: ast.AST | None) -> Intent | None:
    """`self.norm(x)` becomes `x = self.norm(x)`."""
    match call:
        case ast.Call(args=[ast.Name(id=name), *_]):
            statement = syntax.parent(call)
            if isinstance(statement, ast.Expr):
                return intents.replace(statement, f"{name} = {quote(call)}")
    return None


def through_wrapper(call: ast.AST | None) -> Intent | None:
    """`model.module(x)` becomes `model(x)`."""
    match call:
        case ast.Call(func=ast.Attribute(attr="module", value=wrapper) as called):
            return intents.replace(called, quote(wrapper))
    return None


def use_result(call: ast.AST | None) -> Edits:
    """After an unused `y = self.layer(x)`, the one statement that goes on from `x` takes `y`."""
    if call is None:
        return [None]
    match syntax.parent(call):
        case ast.Assign([ast.Name(result)], ast.Call(args=[ast.Name(given)])) as statement:
            users = [item for item in syntax.following(statement) if given in flow.reads(item)]
        case _:
            return [None]
    if len(users) != 1:
        return [None]
    reads = syntax.variables(users[0])
    return [intents.replace(read, result) for read in reads if syntax.text(read) == given]
