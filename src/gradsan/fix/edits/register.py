"""Letting parameters() and the optimizer find what is to be trained."""

import ast
import re

from gradsan.fix.edits import flow, intents, leaves, scopes
from gradsan.fix.edits.intents import Edits, quote
from gradsan.model.intent import NN, Intent, new_call
from gradsan.model.leaves import Place
from gradsan.model.site import Stack, innermost
from gradsan.source import files, naming, syntax

_LISTINGS = ("parameters", "named_parameters")


def _class_of(node: ast.AST) -> ast.ClassDef | None:
    return next(
        (above for above in syntax.ancestors(node) if isinstance(above, ast.ClassDef)), None
    )


def _values_of(attribute: str, made: Stack) -> list[ast.expr]:
    """What is assigned to an attribute: in the class that made the parameter, if it is assigned there."""
    targets = [
        syntax.stores_into(store, attribute)
        for store in naming.stores(attribute)
        if isinstance(store, ast.Assign)
    ]
    values = [syntax.value_for(target) for target in targets if isinstance(target, ast.Attribute)]
    found = [value for value in values if value and not isinstance(value, ast.Constant)]
    classes = set(map(_class_of, syntax.nodes_at(made)))
    return [value for value in found if _class_of(value) in classes] or found


def in_module(place: Place, made: Stack) -> Edits:
    """A list becomes an nn.ModuleList or the like, and a plain tensor an nn.Parameter."""
    parts, kinds = place.holder.parts, [owner.kind for owner in place.owners]
    hiding = next(i for i in range(kinds.index("module"), len(kinds)) if kinds[i] != "module")
    values = _values_of(parts[hiding - 1].label, made)
    if kinds[hiding] == "tensor":
        return [
            leaves.flag_last(value) if place.is_copy else leaves.as_parameter(value)
            for value in values
        ]
    if kinds[hiding] != "container" or kinds[hiding + 1] not in ("module", "tensor"):
        return [None]
    holds, sort = "Module" if kinds[hiding + 1] == "module" else "Parameter", parts[hiding].access
    return [
        _contained(value, f"{NN}.{holds}{'Dict' if sort == 'key' else 'List'}") for value in values
    ]


def _contained(value: ast.expr, container: str) -> Intent:
    if isinstance(value, ast.Call) and syntax.calls(value, "list", "tuple"):
        return intents.replace(value.func, container)
    is_empty = syntax.text(value) in ("[]", "{}", "dict()")
    return intents.replace(value, f"{container}({'' if is_empty else quote(value)})")


def make_once(made: Stack) -> Edits:
    """A layer or parameter that a method makes is made by the constructor."""
    call = next(
        (node for node in syntax.nodes_at(made) if _class_of(node)), None
    )  # it may call a helper
    owner = _class_of(call) if call else None
    methods = [item for item in owner.body if isinstance(item, ast.FunctionDef)] if owner else []
    constructor = next((method for method in methods if method.name == "__init__"), None)
    if not (isinstance(call, ast.Call) and owner and constructor) or syntax.loops(call):
        return [None]
    method, statement = syntax.scope(call), syntax.statement(call)
    local = flow.writes(method) | {
        node.arg for node in ast.walk(method) if isinstance(node, ast.arg)
    }
    if method is constructor or flow.reads(call) & local - {"self"}:
        return [None]
    target = (
        statement.targets[0]
        if isinstance(statement, ast.Assign) and statement.value is call
        else None
    )
    if isinstance(target, ast.Attribute):
        return intents.move_after(statement, constructor.body[-1])
    name = target.id if isinstance(target, ast.Name) else syntax.identifier(call).lower()
    while re.search(rf"\.{name}\b", syntax.text(owner)):
        name += "_layer"
    declared = intents.insert_after(constructor.body[-1], f"self.{name} = {quote(call)}")
    uses = [
        node
        for node in ast.walk(method)
        if isinstance(node, ast.Name) and node.id == name and node is not target
    ]
    if target is None or not uses or any(isinstance(use.ctx, ast.Store) for use in uses):
        return [declared, intents.replace(call, f"self.{name}")]
    return [
        declared,
        intents.delete(statement),
        *(intents.replace(use, f"self.{name}") for use in uses),
    ]


def _building(optimizer: Stack, made: Stack) -> tuple[ast.stmt, ast.stmt] | None:
    """The statement that builds the optimizer, and a later one of its block that makes the parameter."""
    while (
        optimizer and optimizer[-1:] == made[-1:]
    ):  # a caller that they share may appear twice, if it recurses
        optimizer, made = optimizer[:-1], made[:-1]
    for built in map(syntax.statement, syntax.nodes_at(optimizer)):
        for node in syntax.nodes_at(made):
            later = syntax.member_of(syntax.block(built), node)
            if (
                later
                and syntax.start(later) > syntax.start(built)
                and isinstance(built, ast.Assign)
            ):
                return built, later
    return None


def build_optimizer_later(optimizer: Stack, made: Stack) -> Edits:
    if (found := _building(optimizer, made)) is None:
        return [None]
    (built, making), body = found, syntax.block(found[0])
    users = [
        item
        for item in body[body.index(built) + 1 : body.index(making) + 1]
        if flow.reads(item) & flow.writes(built)
    ]
    if making not in users and all(
        isinstance(user, ast.Assign) and not flow.trains(user) for user in users
    ):
        return [edit for item in (built, *users) for edit in intents.move_after(item, making)]
    if any(
        site.function.endswith("__init__")
        for site in optimizer
        if syntax.site_of(built).function != site.function
    ):
        return [None]  # the statement builds a whole trainer, perhaps with new weights
    return intents.rerun(
        [intents.insert_after(making, quote(built))]
    )  # the old one has trained already


def _first_argument(optimizer: Stack) -> ast.expr | None:
    call = files.node_at(innermost(optimizer))
    named = syntax.keyword(call, "params")
    return named.value if named else next(iter(getattr(call, "args", ())), None)


def give_instead(optimizer: Stack, name: str, *, is_module: bool) -> Intent | None:
    given = _first_argument(optimizer)
    is_single = syntax.calls(given, "parameters") or (
        isinstance(given, ast.List) and len(given.elts) == 1
    )
    return (
        intents.replace(given, f"{name}.parameters()" if is_module else f"[{name}]")
        if given and is_single
        else None
    )


def give_too(optimizer: Stack, name: str, *, is_module: bool) -> Intent | None:
    """Parameters and groups cannot be mixed, so the source has to show which of them the optimizer gets."""
    if (given := _first_argument(optimizer)) is None:
        return None
    items = list(map(quote, given.elts)) if isinstance(given, ast.List) else [f"*{quote(given)}"]
    new = f"*{name}.parameters()" if is_module else name
    spelled = _with_definitions(given)
    if any(isinstance(node, ast.Dict) or syntax.calls(node, "dict") for node in spelled):
        new = f'{{"params": [{new}]}}'
    elif not (
        isinstance(given, ast.List) or any(syntax.calls(node, *_LISTINGS) for node in spelled)
    ):
        return None
    return intents.replace(given, f"[{', '.join([*items, new])}]")


def _with_definitions(given: ast.expr) -> list[ast.AST]:
    """Its nodes, and those of what is stored in the variables that it is put together from."""
    nodes = list(ast.walk(given))
    names = [given] if isinstance(given, ast.Name) else list(ast.iter_child_nodes(given))
    for name in names:
        name = name.value if isinstance(name, ast.Starred) else name
        for value in scopes.values_of(name) if isinstance(name, ast.Name) else ():
            if not syntax.calls(value, "Parameter"):
                nodes += ast.walk(value)
    return nodes


def add_group(optimizer: Stack, made: Stack, name: str, *, is_module: bool) -> Edits:
    """A group of its own, as soon as the optimizer has a name and the parameter exists."""
    targets = naming.assigned(optimizer)
    if len(targets) != 1:
        return [None]
    place = syntax.statement(targets[0])
    body = syntax.block(place)
    root = name.partition(".")[0].partition("[")[0]
    needed = [syntax.member_of(body, node) for node in syntax.nodes_at(made)]
    needed += [item for item in body if root in flow.writes(item)][:1]
    place = max([place, *filter(None, needed)], key=syntax.start)
    parameters = f"{name}.parameters()" if is_module else f"[{name}]"
    line = f'{quote(targets[0])}.{new_call("add_param_group")}({{"params": {parameters}}})'
    return [intents.insert_after(place, line)]


def load_in_place(made: Stack) -> Intent | None:
    """With assign=True, load_state_dict() replaces the parameters that an optimizer already holds."""
    call = files.node_at(innermost(made))
    return intents.drop_keyword(call, "assign") if syntax.calls(call, "load_state_dict") else None
