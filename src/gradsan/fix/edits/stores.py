"""Finding the statements that store a value, and detaching what one of them stores."""

import ast

from gradsan.fix.edits import intents, scopes
from gradsan.fix.edits.intents import Edits, quote
from gradsan.fix.edits.values import Value, detached, rebinding, rebound
from gradsan.source import files, naming, syntax


def stores_of(value: Value) -> list[ast.stmt]:
    """The statements that put the tensor into the variable."""
    for store in syntax.statements_at(value.made):
        if syntax.stores_into(store, value.identifier):
            return [store]
    stores = []
    for store in _stores_of_aliases(value) or _additions(value.identifier):
        if not _is_namesake(syntax.stores_into(store, value.identifier), value):
            stores.append(store)
    return stores


def _assigned_identifiers(value: Value) -> set[str]:
    """The names that the tensor gets on its way out of the calls that made it."""
    identifiers: set[str] = set()
    for level in range(len(value.made)):
        identifiers.update(map(syntax.identifier, naming.assigned(value.made[level:])))
    return identifiers


def _stores_of_aliases(value: Value) -> list[ast.stmt]:
    """The stores into the variable that read another name of the same tensor."""
    aliases = _assigned_identifiers(value)
    aliases.update(holder.identifier for holder in value.holders)
    aliases.discard(value.identifier)
    stores = []
    for store in naming.stores(value.identifier):
        stored = syntax.stored_value(store)
        if stored and not isinstance(store, ast.For) and syntax.reads_of(stored, aliases):
            stores.append(store)
    return stores


def _additions(identifier: str) -> list[ast.stmt]:
    """The statements that add something other than a constant to a collection or a sum."""
    stores: list[ast.stmt] = []
    for node in files.mentioning(identifier):
        if not isinstance(node, ast.Expr | ast.AugAssign | ast.Assign):
            continue
        stored = syntax.stored_value(node)
        if stored is None or not syntax.variables(stored):
            continue
        for target in syntax.targets(node):
            rebinds = isinstance(node, ast.Assign) and not isinstance(target, ast.Subscript)
            if not rebinds and identifier in syntax.identifiers(target):
                stores.append(node)
    return stores


def _is_namesake(use: ast.expr | None, value: Value) -> bool:
    """Whether `use` is another function's variable, which only has the same name as the value."""
    name = value.identifier
    if use is None or syntax.root_name(use) != name:
        return False
    home = scopes.home(name, use)
    if home == "parameter":
        return False
    holders = [holder for holder in value.holders if holder.identifier == name]
    if not holders:
        return False
    homes = set()
    for holder in holders:
        if holder.depth:
            continue
        place = files.node_at(holder.frame)
        if place is None:
            return False
        homes.add(scopes.home(name, place))
    if "parameter" in homes:  # any caller may have passed its own variable
        for caller in syntax.nodes_at(value.made):
            homes.add(scopes.home(name, caller))
    return home not in homes


def is_packed_unseen(value: Value) -> bool:
    """Whether a helper returns the tensor in a container of unknown layout, without a detach()."""
    if value.holders:
        return False
    for node in syntax.nodes_at(value.made):
        statement = syntax.statement(node)
        if not isinstance(statement, ast.Return):
            continue
        if isinstance(statement.value, ast.List | ast.Dict | syntax.Comprehension):
            return True
        if syntax.calls_a_class(statement.value) and statement.value is not node:
            return True
    return False


def in_store(store: ast.stmt, value: Value) -> Edits:
    """Detaches what the statement stores."""
    stored = syntax.stored_value(store)
    target = syntax.stores_into(store, value.identifier)
    if stored is None or target is None or isinstance(store, ast.For):
        return [None]
    if target not in syntax.targets(store):  # one of several unpacked values
        match syntax.targets(store)[0], stored:
            case ast.Tuple(elts=targets), ast.Tuple(elts=items) if target in targets:
                stored = items[targets.index(target)]
            case _:
                line = rebound(value, syntax.text(target), value.layout)
                return [intents.insert_after(store, line)]

    layout = value.layout[_containers_entered(store, target) :]
    if layout and isinstance(stored, ast.DictComp | ast.ListComp):
        stored = stored.value if isinstance(stored, ast.DictComp) else stored.elt
        layout = layout[1:]
    if parts := _parts_with_the_tensor(stored, value):
        return [intents.replace(part, detached(quote(part), layout[1:])) for part in parts]
    if is_packed_unseen(value):
        return [None]
    into_container = isinstance(store, ast.Expr) or isinstance(target, ast.Subscript)
    if layout and not isinstance(stored, ast.Name | ast.Attribute) and not into_container:
        return [intents.insert_after(store, rebinding(syntax.text(target), layout))]
    return [intents.replace(stored, detached(quote(stored), layout))]


def _containers_entered(store: ast.stmt, target: ast.expr) -> int:
    """How deep in the variable the stored value goes: 2 for `history[key].append(value)`."""
    depth = 0
    if isinstance(store, ast.Expr) and not syntax.calls(store.value, "extend", "update"):
        depth = 1
    while isinstance(target, ast.Subscript):
        depth += 1
        target = target.value
    return depth


def _parts_with_the_tensor(stored: ast.expr, value: Value) -> list[ast.expr]:
    """Where a container that is written out, such as `(loss, step)`, has the tensor."""
    if not isinstance(stored, ast.Tuple | ast.List | ast.Dict) and not syntax.calls_a_class(stored):
        return []
    for node in syntax.nodes_at(value.made):
        if isinstance(node, ast.expr) and node is not stored and syntax.contains(stored, node):
            return [node]
    return syntax.reads_of(stored, _assigned_identifiers(value))
