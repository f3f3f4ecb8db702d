"""Detaching what goes into a collection, at the line that was seen to add to it."""

import ast
from collections.abc import Sequence

from gradsan.fix.edits import intents
from gradsan.fix.edits.intents import Edits, quote
from gradsan.fix.edits.values import detached
from gradsan.model.holder import Part
from gradsan.model.intent import TORCH
from gradsan.model.site import Site
from gradsan.source import files, naming, syntax

Layout = Sequence[Part]


def store_at(site: Site | None) -> ast.stmt | None:
    """The simple statement on a site's line. Of several, the first that stores something."""
    if site is None:
        return None
    source = files.load(site.file)
    if source is None:
        return None
    first = None
    for node in source.on_lines([site.line]):
        if not isinstance(node, ast.stmt) or hasattr(node, "body"):
            continue
        if syntax.targets(node):
            return node
        if first is None:
            first = node
    return first


def detach_items(store: ast.stmt, layouts: Sequence[Layout]) -> Edits:
    """`layouts` has the path from an item of the collection to each of its tensors."""
    stored = syntax.stored_value(store)
    if stored is None or not syntax.targets(store) or _serves_others(store):
        return [None]
    call = getattr(store, "value", None)
    collection = syntax.text(syntax.targets(store)[0])
    if isinstance(stored, ast.BinOp) and syntax.text(stored.left) == collection:
        stored = stored.right  # as in `items = items + [item]`
    elif not isinstance(store, ast.AugAssign) and not syntax.calls(call, "extend", "update"):
        return _detach_item(stored, layouts)

    # The statement adds several items at once.
    if not isinstance(stored, ast.List | ast.Tuple):
        container = Part("index", "", "dict" if syntax.calls(call, "update") else "list")
        return [intents.replace(stored, detached(quote(stored), (container, *layouts[0])))]
    edits: Edits = []
    for item in stored.elts:
        edits += _detach_item(item, layouts)
    return edits


def _detach_item(item: ast.expr, layouts: Sequence[Layout]) -> Edits:
    inner = {layout[0].label: layout[1:] for layout in layouts if layout}
    edits: Edits = []
    for label, part in _labelled_parts(item):
        if label in inner:
            edits.append(intents.replace(part, detached(quote(part), inner[label])))
    if edits:
        return edits
    new = detached(quote(item), layouts[0])
    if isinstance(item, ast.Name) and not layouts[0] and _iterates_over_a_dict(item):
        # The dict's other values may be numbers.
        new += f' if hasattr({item.id}, "detach") else {item.id}'
    return [intents.replace(item, new)]


def _iterates_over_a_dict(name: ast.Name) -> bool:
    for loop in syntax.loops(name):
        if (
            isinstance(loop, ast.For)
            and syntax.calls(loop.iter, "items")
            and syntax.stores_into(loop, name.id)
        ):
            return True
    return False


def _labelled_parts(item: ast.expr) -> list[tuple[str, ast.expr]]:
    """The parts of a dict, tuple or list that is written out, labelled as a `Part` is."""
    if isinstance(item, ast.Dict):
        pairs = zip(item.keys, item.values, strict=True)
        return [(repr(key.value), value) for key, value in pairs if isinstance(key, ast.Constant)]
    if not isinstance(item, ast.Tuple | ast.List):
        return []
    if any(isinstance(part, ast.Starred) for part in item.elts):
        return []
    return [(str(index), part) for index, part in enumerate(item.elts)]


def _parameters(function: syntax.Function) -> set[str]:
    return {argument.arg for argument in function.args.args} - {"self"}


def _serves_others(store: ast.stmt) -> bool:
    """A helper that is given several collections may also be collecting the terms of a loss."""
    helper = syntax.scope(store)
    targets = syntax.targets(store)
    if not isinstance(helper, syntax.Function) or not targets:
        return False
    if syntax.root_name(targets[0]) not in _parameters(helper):
        return False
    stored = syntax.stored_value(store)
    made_here = syntax.identifiers(helper, ast.Store)
    if isinstance(stored, ast.Name) and stored.id in made_here and not syntax.loops(store):
        return False
    return sum(not syntax.contains(helper, call) for call in _running_calls_of(helper.name)) > 1


def _running_calls_of(name: str) -> list[ast.Call]:
    """Any loaded module may have a function of this name, so only files seen to run count."""
    return [call for call in naming.calls_of(name) if syntax.file_of(call).path in files.running]


def has_other_callers(site: Site | None, names: list[str]) -> bool:
    """Whether the helper that stores a tensor, known by these names, is also called without it."""
    store = store_at(site)
    if store is None:
        return False
    helper = syntax.scope(store)
    if not isinstance(helper, syntax.Function):
        return False
    for call in _running_calls_of(helper.name):
        if set(names).isdisjoint(map(syntax.text, syntax.variables(call))):
            return True
    return False


def for_mixed_callers(site: Site | None, names: list[str]) -> list[Edits]:
    """Ways to detach a tensor, known by these names, whose storing helper may also get numbers."""
    store = store_at(site)
    if store is None:
        return []
    helper = syntax.scope(store)
    stored = syntax.stored_value(store)
    if not isinstance(helper, syntax.Function) or stored is None or _serves_others(store):
        return []
    if isinstance(store, ast.Assign) and all(
        isinstance(target, ast.Name) for target in store.targets
    ):
        return []  # it only sets a local variable
    at_callers: Edits = []
    for call in naming.calls_of(helper.name):
        for argument in call.args:
            if syntax.text(argument) in names:
                at_callers.append(intents.call_method(argument, "detach"))
    return [at_callers, _detach_parameters(stored, helper)]


def _detach_parameters(stored: ast.expr, helper: syntax.Function) -> Edits:
    """Detaches the parameters that the stored expression reads, if they are tensors."""
    lines = {}
    for read in syntax.variables(stored):
        if not isinstance(read, ast.Name) or isinstance(syntax.parent(read), ast.Attribute):
            continue
        name = read.id
        if name in _parameters(helper):
            lines[name] = f"{name} = {name}.detach() if {TORCH}.is_tensor({name}) else {name}"
    if not lines:
        return [None]
    return [intents.insert_before(syntax.statement(stored), *lines.values())]
