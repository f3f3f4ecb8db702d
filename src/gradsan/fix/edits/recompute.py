"""Moving the statements that make a value to where each step runs them."""

import ast
from collections.abc import Iterable

from gradsan.fix.edits import contexts, intents
from gradsan.fix.edits.flow import augmented, making, reads, trains, writes
from gradsan.fix.edits.intents import Edits, quote
from gradsan.fix.edits.properties import as_property
from gradsan.model.site import Stack
from gradsan.source import naming, syntax

_Makers = list[ast.expr | ast.stmt]
"""The code that made the nodes of a value's graph."""


def candidates(
    made: list[Stack], used: Stack, backward: Stack, graph_stacks: Iterable[Stack]
) -> list[Edits]:
    """`graph_stacks` made the nodes of the value's graph: their statements must run again too."""
    narrowed = contexts.enter_in_each_step(backward, "cached")
    if None not in narrowed:
        return [narrowed]
    makers = list(dict.fromkeys(syntax.nodes_at_all(graph_stacks)))
    alternatives = [
        _uncache(made[0]),
        _unguard(made[0]),
        _never_return_early(made[0]),
        _move(made, used, backward, makers),
        _from_hook(made[0], used, makers),
        as_property(made[0], makers),
    ]
    return [intents.rerun(edits) for edits in alternatives]


def _uncache(made: Stack) -> Edits:
    for node in syntax.nodes_at(made):
        for decorator in syntax.decorators(syntax.scope(node)):
            if syntax.identifier(decorator) == "cached_property":
                return [intents.replace(decorator, "property")]
            if syntax.identifier(decorator) in ("lru_cache", "cache"):
                return [intents.undecorate(decorator)]
    return [None]


def _unguard(made: Stack) -> Edits:
    """`if self.x is None: self.x = ...` loses its test."""
    for level, statement in enumerate(syntax.statements_at(made)):
        guard = syntax.parent(statement)
        if not isinstance(guard, ast.If) or guard.orelse or syntax.is_elif(guard):
            continue
        targets = naming.assigned(made[level:], loosely=True)
        for item in guard.body:
            targets += syntax.targets(item)
        for name in map(syntax.identifier, targets):
            if name and name in syntax.text(guard.test):
                return [intents.unwrap(guard)]
    return [None]


def _never_return_early(made: Stack) -> Edits:
    """`if self.x is not None: return self.x` goes, in a function that computes `self.x` below."""
    for node in syntax.nodes_at(made):
        function = syntax.scope(node)
        if not isinstance(function, syntax.Function):
            continue
        for guard in function.body:
            if syntax.end(guard) >= syntax.start(node):
                break
            match guard:
                case ast.If(
                    body=[ast.Return(ast.Attribute() | ast.Subscript() as kept)], orelse=[]
                ):
                    if naming.spelling(kept) in writes(function):
                        return [intents.delete(guard)]
    return [None]


def _move(made: list[Stack], used: Stack, backward: Stack, makers: _Makers) -> Edits:
    """Moves the statements into the loop or the function that is a step."""
    for level, origin in enumerate(syntax.nodes_at(made[0])):
        if any(site.function.endswith("__init__") for site in made[0][:level]):
            break  # running a constructor again would make new weights
        if level == 0 and isinstance(syntax.parent(origin), ast.Expr):
            break  # a call that is made for its effect, such as what a library does to a module
        region = syntax.scope(origin)
        origins = [node for node in syntax.nodes_at_all(made) if syntax.scope(node) is region]
        for use in syntax.nodes_at(used):
            if not syntax.contains(region, use):
                continue
            anchor = _anchor(origin, use, backward)
            if anchor is None:
                continue
            body = _common_body(origin, anchor)
            last = syntax.members_of(body, origins)
            step = syntax.member_of(body, anchor)
            if step is None or not last or step in last:
                continue
            if any(map(trains, last)):  # it is made in another training loop, which must stay
                return _copy(syntax.statement(origin), anchor, makers)
            return _relocate(body, making(body, last, makers), anchor, step)
    return [None]


def _anchor(origin: ast.AST, use: ast.AST, backward: Stack) -> ast.stmt | None:
    """The statement of the step's body that uses the value. It is made again before that."""
    for call in syntax.nodes_at(backward):
        if syntax.scope(call) is not syntax.scope(use):
            continue
        step = syntax.scope(use)
        for loop in syntax.loops(call):
            if syntax.contains(loop, use):
                step = loop
                break
        if not syntax.contains(step, origin):
            return syntax.member_of(syntax.body_of(step), use)
    return None


def _common_body(first: ast.AST, second: ast.AST) -> list[ast.stmt]:
    for above in syntax.ancestors(first):
        if syntax.contains(above, second):
            return syntax.body_of(above)
    return []


def _copy(last: ast.stmt, anchor: ast.stmt, makers: _Makers) -> Edits:
    copied = making(syntax.block(last), [last], makers)
    if any(map(trains, copied)):
        return [None]
    return [intents.insert_before(anchor, *map(quote, copied))]


def _relocate(
    body: list[ast.stmt], moved: list[ast.stmt], anchor: ast.stmt, step: ast.stmt
) -> Edits:
    """Moves statements of `body` into `step`, a loop or function there, ahead of the anchor."""
    for item in syntax.block(anchor):
        if item is anchor or (reads(item) - writes(item)) & writes(moved[-1]):
            anchor = item
            break
    set_by_step = writes(step)
    if isinstance(step, syntax.Function):
        set_by_step.update(argument.arg for argument in step.args.args)
    inputs = reads(*moved) - writes(*moved)
    if inputs & (set_by_step - augmented(step)):
        return [None]  # the loop gives another meaning to something that the statements read

    edits: Edits = []
    if not _are_needed_in_place(body, moved, step):
        edits += map(intents.delete, moved)
    renames = _rename_clashes(moved, set_by_step)
    lines = [quote(item, renames) for item in moved]
    return [*edits, intents.insert_before(anchor, *lines)]


def _are_needed_in_place(body: list[ast.stmt], moved: list[ast.stmt], step: ast.stmt) -> bool:
    """Whether a statement that may run before the first step reads what the moved ones write."""
    written = writes(*moved)
    for item in body[body.index(moved[0]) :]:
        if item in moved or isinstance(item, syntax.Function):
            continue
        may_run_first = isinstance(step, syntax.Function) or syntax.start(item) < syntax.start(step)
        if may_run_first and (reads(item) - writes(item)) & written:
            return True
    return False


def _rename_clashes(moved: list[ast.stmt], set_by_step: set[str]) -> Edits:
    """Renames the temporaries of the moved statements whose names the step uses too."""
    results = {name for name in writes(moved[-1]) if not _is_loop_variable(name, moved)}
    clashes = (writes(*moved) - results) & set_by_step
    module = syntax.file_of(moved[0]).tree
    taken = reads(module) | writes(module)
    renames: Edits = []
    for item in moved:
        for name in syntax.find_all(item, ast.Name):
            if name.id in clashes:
                renames.append(intents.replace(name, _fresh(name.id, taken)))
    return renames


def _is_loop_variable(name: str, statements: list[ast.stmt]) -> bool:
    for statement in statements:
        for loop in syntax.find_all(statement, ast.For):
            if syntax.stores_into(loop, name):
                return True
    return False


def _fresh(name: str, taken: set[str]) -> str:
    fresh = f"each_{name}"
    number = 2
    while fresh in taken:
        fresh = f"{name}_{number}"
        number += 1
    return fresh


def _from_hook(made: Stack, used: Stack, makers: _Makers) -> Edits:
    """Moves the statements from a hook such as `on_fit_start` into the method that uses them."""
    hook = _hook_on(made)
    if hook is None:
        return [None]
    anchor = None
    for use in reversed(syntax.nodes_at(used)):
        method = syntax.scope(use)
        if syntax.parent(method) is syntax.parent(hook):
            anchor = syntax.member_of(syntax.body_of(method), use)
            break
    last = syntax.members_of(hook.body, syntax.nodes_at(made))[:1]
    if not last or anchor is None or syntax.scope(anchor) is hook:
        return [None]

    moved = making(hook.body, last, makers)
    others = [item for item in hook.body if item not in moved]
    edits: Edits = []
    if not others:
        edits.append(intents.delete(hook))  # nothing would be left of it but `pass`
    elif not reads(*others) & writes(*moved):
        edits += map(intents.delete, moved)
    return [*edits, intents.insert_before(anchor, *map(quote, moved))]


def _hook_on(stack: Stack) -> syntax.Function | None:
    for function in map(syntax.scope, syntax.nodes_at(stack)):
        if isinstance(function, syntax.Function) and function.name.startswith(("on_", "setup")):
            return function
    return None
