"""Detaching what goes into a collection, at the line that was seen to add to it."""

import ast
from collections.abc import Sequence

from gradsan.fix.edits import intents
from gradsan.fix.edits.intents import Edits, quote
from gradsan.fix.edits.values import detached
from gradsan.model.holder import Part
from gradsan.model.intent import TORCH
from gradsan.model.site import Site
from gradsan.source import files, syntax

Layout = Sequence[Part]


def store_at(site: Site) -> ast.stmt | None:
    source = files.load(site.file)
    lines = [
        n
        for n in (source.on_lines([site.line]) if source else ())
        if isinstance(n, ast.stmt) and not hasattr(n, "body")
    ]
    found = [node for node in lines if node.lineno <= site.line <= syntax.end(node)[0]]
    return next((node for node in found if syntax.targets(node)), next(iter(found), None))


def detach_items(store: ast.stmt, layouts: Sequence[Layout]) -> Edits:
    """`layouts` has the way from an item of the collection to each of its tensors."""
    stored = syntax.stored_value(store)
    if stored is None or not syntax.targets(store) or _serves_others(store):
        return [None]
    joins = isinstance(stored, ast.BinOp) and syntax.text(stored.left) == syntax.text(
        syntax.targets(store)[0]
    )
    if (
        joins
        or isinstance(store, ast.AugAssign)
        or syntax.calls(getattr(store, "value", None), "extend", "update")
    ):
        stored = stored.right if joins and isinstance(stored, ast.BinOp) else stored
        if not isinstance(stored, ast.List | ast.Tuple):
            several = Part(
                "index",
                "",
                "dict" if syntax.calls(getattr(store, "value", None), "update") else "list",
            )
            return [intents.replace(stored, detached(quote(stored), (several, *layouts[0])))]
        return [edit for item in stored.elts for edit in _detach_item(item, layouts)]
    return _detach_item(stored, layouts)


def _detach_item(item: ast.expr, layouts: Sequence[Layout]) -> Edits:
    inner = {layout[0].label: layout[1:] for layout in layouts if layout}
    if parts := [(part, inner[label]) for label, part in _labelled(item) if label in inner]:
        return [intents.replace(part, detached(quote(part), layout)) for part, layout in parts]
    new = detached(quote(item), layouts[0])
    loops = [
        loop
        for loop in syntax.loops(item)
        if isinstance(loop, ast.For) and syntax.calls(loop.iter, "items")
    ]
    if (
        isinstance(item, ast.Name)
        and not layouts[0]
        and any(syntax.stores_into(loop, item.id) for loop in loops)
    ):
        new += f' if hasattr({item.id}, "detach") else {item.id}'  # the dict's other values may be numbers
    return [intents.replace(item, new)]


def _labelled(item: ast.expr) -> list[tuple[str, ast.expr]]:
    if isinstance(item, ast.Dict):
        pairs = zip(item.keys, item.values, strict=True)
        return [(repr(key.value), value) for key, value in pairs if isinstance(key, ast.Constant)]
    if isinstance(item, ast.Tuple | ast.List) and not any(
        isinstance(part, ast.Starred) for part in item.elts
    ):
        return [(str(index), part) for index, part in enumerate(item.elts)]
    return []


def _serves_others(store: ast.stmt) -> bool:
    """A helper that is given several collections may also be collecting the terms of a loss."""
    helper, collection = syntax.scope(store), next(map(syntax.root_name, syntax.targets(store)), "")
    if not isinstance(helper, syntax.Function) or collection not in {
        a.arg for a in helper.args.args
    } - {"self"}:
        return False
    made_here = {syntax.identifier(name) for name in syntax.variables(helper, ast.Store)}
    if (
        isinstance(stored := syntax.stored_value(store), ast.Name)
        and stored.id in made_here
        and not syntax.loops(store)
    ):
        return False
    return sum(not syntax.contains(helper, call) for call in _calls_of(helper.name)) > 1


def _calls_of(name: str) -> list[ast.Call]:
    """Any loaded module may have a function of the same name, so only the files that take part count."""
    calls = [
        node
        for node in files.mentioning(name)
        if isinstance(node, ast.Call) and syntax.calls(node, name)
    ]
    return [call for call in calls if syntax.file_of(call).path in files.running]


def has_other_callers(site: Site | None, names: list[str]) -> bool:
    """Whether the helper that stores a tensor is also called without it. `names` are those of the tensor."""
    store = store_at(site) if site else None
    helper = store and syntax.scope(store)
    if not isinstance(helper, syntax.Function):
        return False
    return any(
        set(map(syntax.text, syntax.variables(call))).isdisjoint(names)
        for call in _calls_of(helper.name)
    )


def for_mixed_callers(site: Site | None, names: list[str]) -> list[Edits]:
    """A helper that stores its argument may also be given numbers. `names` are those of the tensor."""
    store = store_at(site) if site else None
    helper, stored = store and syntax.scope(store), store and syntax.stored_value(store)
    if not (isinstance(helper, syntax.Function) and store and stored) or _serves_others(store):
        return []
    if all(isinstance(target, ast.Name) for target in syntax.targets(store)) and isinstance(
        store, ast.Assign
    ):
        return []  # it only sets a local variable
    calls = [
        node
        for node in files.mentioning(helper.name)
        if isinstance(node, ast.Call) and syntax.calls(node, helper.name)
    ]
    passed = [given for call in calls for given in call.args if syntax.text(given) in names]
    parameters = {argument.arg for argument in helper.args.args} - {"self"}
    bare = [
        read
        for read in syntax.variables(stored)
        if not isinstance(syntax.parent(read), ast.Attribute)
    ]
    reads = [read.id for read in bare if isinstance(read, ast.Name) and read.id in parameters]
    guarded = [
        f"{name} = {name}.detach() if {TORCH}.is_tensor({name}) else {name}"
        for name in dict.fromkeys(reads)
    ]
    at_callers: Edits = [intents.call_method(given, "detach") for given in passed]
    return [
        at_callers,
        [intents.insert_before(syntax.statement(stored), *guarded) if guarded else None],
    ]
