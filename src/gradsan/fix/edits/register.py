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
    for above in syntax.ancestors(node):
        if isinstance(above, ast.ClassDef):
            return above
    return None


def _values_of(attribute: str, made: Stack) -> list[ast.expr]:
    """What is assigned to an attribute, preferably in the class that made the parameter."""
    values = []
    for store in naming.assignments(attribute):
        target = syntax.stores_into(store, attribute)
        if isinstance(target, ast.Attribute):
            value = syntax.value_for(target)
            if value and not isinstance(value, ast.Constant):
                values.append(value)
    classes = set(map(_class_of, syntax.nodes_at(made)))
    return [value for value in values if _class_of(value) in classes] or values


def in_module(place: Place, made: Stack) -> Edits:
    """A list becomes an nn.ModuleList or the like, and a plain tensor an nn.Parameter."""
    parts = place.holder.parts
    kinds = [owner.kind for owner in place.owners]
    hiding = kinds.index("module")  # the first owner inside the modules that is not one itself
    while kinds[hiding] == "module":
        hiding += 1
    values = _values_of(parts[hiding - 1].label, made)
    if kinds[hiding] == "tensor":
        if place.is_copy:
            return [leaves.flag_last(value) for value in values]
        return [leaves.as_parameter(value) for value in values]
    if kinds[hiding] != "container" or kinds[hiding + 1] not in ("module", "tensor"):
        return [None]
    item = "Module" if kinds[hiding + 1] == "module" else "Parameter"
    container = "Dict" if parts[hiding].access == "key" else "List"
    return [_contained(value, f"{NN}.{item}{container}") for value in values]


def _contained(value: ast.expr, container: str) -> Intent:
    if isinstance(value, ast.Call) and syntax.calls(value, "list", "tuple"):
        return intents.replace(value.func, container)
    if syntax.text(value) in ("[]", "{}", "dict()"):
        return intents.replace(value, f"{container}()")
    return intents.replace(value, f"{container}({quote(value)})")


def make_once(made: Stack) -> Edits:
    """A layer or parameter that a method makes is made by the constructor."""
    for call in syntax.nodes_at(made):  # the method may call a helper that is outside its class
        if owner := _class_of(call):
            return _move_to_constructor(call, owner)
    return [None]


def _move_to_constructor(call: ast.AST, owner: ast.ClassDef) -> Edits:
    constructor = syntax.method_named(owner, "__init__")
    if not isinstance(call, ast.Call) or constructor is None or syntax.loops(call):
        return [None]
    method = syntax.scope(call)
    local = (flow.writes(method) | syntax.parameter_names(method)) - {"self"}
    if method is constructor or flow.reads(call) & local:
        return [None]
    statement = syntax.statement(call)
    target = None
    if isinstance(statement, ast.Assign) and statement.value is call:
        target = statement.targets[0]
    if isinstance(target, ast.Attribute):
        return intents.move_after(statement, constructor.body[-1])

    name = target.id if isinstance(target, ast.Name) else syntax.identifier(call).lower()
    while re.search(rf"\.{name}\b", syntax.text(owner)):
        name += "_layer"
    attribute = f"self.{name}"
    declared = intents.insert_after(constructor.body[-1], f"{attribute} = {quote(call)}")
    uses = [
        use for use in syntax.find_all(method, ast.Name) if use.id == name and use is not target
    ]
    if target is None or not uses or any(isinstance(use.ctx, ast.Store) for use in uses):
        return [declared, intents.replace(call, attribute)]
    renames = [intents.replace(use, attribute) for use in uses]
    return [declared, intents.delete(statement), *renames]


def build_optimizer_later(optimizer: Stack, made: Stack) -> Edits:
    """Builds the optimizer below the later statement of its block that makes the parameter."""
    # Shared callers are dropped by position, since one that recurses appears twice.
    own_frames = optimizer
    while own_frames and own_frames[-1:] == made[-1:]:
        own_frames = own_frames[:-1]
        made = made[:-1]
    for built in syntax.statements_at(own_frames):
        if not isinstance(built, ast.Assign):
            continue
        if makers := syntax.members_of(syntax.following(built), syntax.nodes_at(made)):
            return _build_after(built, makers[0], optimizer)
    return [None]


def _build_after(built: ast.stmt, maker: ast.stmt, optimizer: Stack) -> Edits:
    later = syntax.following(built)
    users = [
        item for item in later[: later.index(maker) + 1] if flow.reads(item) & flow.writes(built)
    ]
    can_move = all(isinstance(user, ast.Assign) and not flow.trains(user) for user in users)
    if can_move and maker not in users:
        return intents.move_all_after([built, *users], maker)
    function = syntax.site_of(built).function
    for site in optimizer:
        if site.function != function and site.function.endswith("__init__"):
            return [None]  # the statement builds a whole trainer, perhaps with new weights
    # The first optimizer has trained already, so it stays and a second one is built.
    return intents.rerun([intents.insert_after(maker, quote(built))])


def _first_argument(optimizer: Stack) -> ast.expr | None:
    call = files.node_at(innermost(optimizer))
    if named := syntax.keyword(call, "params"):
        return named.value
    return syntax.first_argument(call)


def _listing(name: str, *, is_module: bool) -> str:
    return f"{name}.parameters()" if is_module else f"[{name}]"


def give_instead(optimizer: Stack, name: str, *, is_module: bool) -> Intent | None:
    given = _first_argument(optimizer)
    if given is None:
        return None
    is_single = isinstance(given, ast.List) and len(given.elts) == 1
    if is_single or syntax.calls(given, "parameters"):
        return intents.replace(given, _listing(name, is_module=is_module))
    return None


def give_too(optimizer: Stack, name: str, *, is_module: bool) -> Intent | None:
    """Parameters and groups cannot be mixed, so the source must show which the optimizer gets."""
    given = _first_argument(optimizer)
    if given is None:
        return None
    items = list(map(quote, given.elts)) if isinstance(given, ast.List) else [f"*{quote(given)}"]
    new = f"*{name}.parameters()" if is_module else name
    spelled = _with_definitions(given)
    lists_parameters = any(syntax.calls(node, *_LISTINGS) for node in spelled)
    if any(isinstance(node, ast.Dict) or syntax.calls(node, "dict") for node in spelled):
        new = f'{{"params": [{new}]}}'
    elif not isinstance(given, ast.List) and not lists_parameters:
        return None
    return intents.replace(given, f"[{', '.join([*items, new])}]")


def _with_definitions(given: ast.expr) -> list[ast.AST]:
    """An expression's nodes, and those of the values of the variables that it is made of."""
    nodes = list(ast.walk(given))
    for part in (given, *ast.iter_child_nodes(given)):
        if isinstance(part, ast.Starred):
            part = part.value
        if not isinstance(part, ast.Name):
            continue
        for value in scopes.values_of(part):
            if not syntax.calls(value, "Parameter"):
                nodes += ast.walk(value)
    return nodes


def add_group(optimizer: Stack, made: Stack, name: str, *, is_module: bool) -> Edits:
    """Adds a parameter group, as soon as the optimizer has a name and the parameter exists."""
    targets = naming.assigned(optimizer)
    if len(targets) != 1:
        return [None]
    built = syntax.statement(targets[0])
    body = syntax.block(built)
    needed = [built, *syntax.members_of(body, syntax.nodes_at(made))]
    root = name.partition(".")[0].partition("[")[0]
    for item in body:
        if root in flow.writes(item):
            needed.append(item)
            break
    parameters = _listing(name, is_module=is_module)
    line = f'{quote(targets[0])}.{new_call("add_param_group")}({{"params": {parameters}}})'
    return [intents.insert_after(max(needed, key=syntax.start), line)]


def load_in_place(made: Stack) -> Intent | None:
    """With assign=True, load_state_dict() replaces the parameters that an optimizer holds."""
    call = files.node_at(innermost(made))
    if not syntax.calls(call, "load_state_dict"):
        return None
    return intents.drop_keyword(call, "assign")
