"""Moving the statements that make a value to where each step runs them."""

import ast
from collections.abc import Iterable

from gradsan.fix.edits import contexts, intents
from gradsan.fix.edits.flow import making, reads, trains, writes
from gradsan.fix.edits.intents import INDENT, Edits, quote
from gradsan.model.site import Stack
from gradsan.source import naming, syntax


def candidates(
    made: list[Stack], used: Stack, backward: Stack, graph_stacks: Iterable[Stack]
) -> list[Edits]:
    """`graph_stacks` made the nodes of the value's graph: their statements have to run again too."""
    makers = {node for stack in graph_stacks for node in syntax.nodes_at(stack)}
    if None not in (narrowed := contexts.enter_in_each_step(backward, "cached")):
        return [narrowed]
    ways = [
        _uncache(made[0]),
        _unguard(made[0]),
        _never_return_early(made[0]),
        _move(made, used, backward, makers),
    ]
    ways += [_from_hook(made[0], used, makers), _as_property(made[0], makers)]
    return [intents.rerun(way) for way in ways]


def _uncache(made: Stack) -> Edits:
    for node in syntax.nodes_at(made):
        for decorator in getattr(syntax.scope(node), "decorator_list", ()):
            if syntax.identifier(decorator) == "cached_property":
                return [intents.replace(decorator, "property")]
            if syntax.identifier(decorator) in ("lru_cache", "cache"):
                return [intents.undecorate(decorator)]
    return [None]


def _unguard(made: Stack) -> Edits:
    """`if self.x is None: self.x = ...` loses its test."""
    for level, node in enumerate(syntax.nodes_at(made)):
        names = {
            syntax.identifier(target) for target in naming.assigned(made[level:], loosely=True)
        }
        guard = syntax.parent(syntax.statement(node))
        if isinstance(guard, ast.If) and not guard.orelse and not syntax.is_elif(guard):
            names |= {
                syntax.identifier(target) for item in guard.body for target in syntax.targets(item)
            }
            if any(name and name in syntax.text(guard.test) for name in names):
                return [intents.unwrap(guard)]
    return [None]


def _never_return_early(made: Stack) -> Edits:
    """`if self.x is not None: return self.x` goes, in a function that computes `self.x` below."""
    for node in syntax.nodes_at(made):
        function = syntax.scope(node)
        for guard in function.body if isinstance(function, syntax.Function) else ():
            match guard:
                case ast.If(
                    body=[ast.Return(value=ast.Attribute() | ast.Subscript() as kept)], orelse=[]
                ):
                    if syntax.end(guard) < syntax.start(node) and naming.spelling(kept) in writes(
                        function
                    ):
                        return [intents.delete(guard)]
    return [None]


def _move(
    made: list[Stack], used: Stack, backward: Stack, makers: set[ast.expr | ast.stmt]
) -> Edits:
    for level, origin in enumerate(syntax.nodes_at(made[0])):
        region = syntax.scope(origin)
        builds_an_object = any(site.function.endswith("__init__") for site in made[0][:level])
        if builds_an_object or (level == 0 and isinstance(syntax.parent(origin), ast.Expr)):
            break  # running it again would make new weights, or repeat what a library does to a module
        for use in syntax.nodes_at(used):
            anchor = _anchor(origin, use, backward) if syntax.contains(region, use) else None
            around = next(
                (a for a in syntax.ancestors(origin) if anchor and syntax.contains(a, anchor)), None
            )
            body: list[ast.stmt] = getattr(around, "body", [])
            origins = [
                node
                for stack in made
                for node in syntax.nodes_at(stack)
                if syntax.scope(node) is region
            ]
            last = [member for node in origins if (member := syntax.member_of(body, node))]
            home = anchor and syntax.member_of(body, anchor)
            if anchor and home and last and home not in last:
                if any(
                    map(trains, last)
                ):  # it is made in another training loop, which must stay where it is
                    own = syntax.statement(origin)
                    copied = making(syntax.block(own), [own], makers)
                    return [
                        None
                        if any(map(trains, copied))
                        else intents.insert_before(anchor, *map(quote, copied))
                    ]
                return _relocate(body, making(body, last, makers), anchor, home)
    return [None]


def _from_hook(made: Stack, used: Stack, makers: set[ast.expr | ast.stmt]) -> Edits:
    """From a method that a library calls now and then, into the one of the same class that it calls in each step."""
    hook = next(
        (syntax.scope(node) for node in syntax.nodes_at(made) if _is_hook(syntax.scope(node))), None
    )
    if not isinstance(hook, syntax.Function):
        return [None]
    use = next(
        (
            n
            for n in syntax.nodes_at(used)[::-1]
            if syntax.parent(syntax.scope(n)) is syntax.parent(hook)
        ),
        None,
    )
    last = next(
        filter(None, (syntax.member_of(hook.body, node) for node in syntax.nodes_at(made))), None
    )
    anchor = use and syntax.member_of(getattr(syntax.scope(use), "body", []), use)
    if not (last and anchor) or syntax.scope(anchor) is hook:
        return [None]
    moved = making(hook.body, [last], makers)
    others = [item for item in hook.body if item not in moved]
    is_needed = any(reads(item) & writes(one) for item in others for one in moved)
    removed = [] if is_needed else moved
    if not others:
        removed = [hook]  # nothing would be left of it but `pass`
    return [*map(intents.delete, removed), intents.insert_before(anchor, *map(quote, moved))]


def _is_hook(scope: ast.AST) -> bool:
    return isinstance(scope, syntax.Function) and scope.name.startswith(("on_", "setup"))


def _anchor(origin: ast.AST, use: ast.AST, backward: Stack) -> ast.stmt | None:
    """The statement before which the value is made again: the one that uses it, in the body that is a step."""
    for call in syntax.nodes_at(backward):
        if syntax.scope(call) is syntax.scope(use):
            both = [loop for loop in syntax.loops(call) if syntax.contains(loop, use)]
            step = both[0] if both else syntax.scope(use)
            if not syntax.contains(step, origin):
                return syntax.member_of(getattr(step, "body", []), use)
    return None


def _relocate(
    body: list[ast.stmt], moved: list[ast.stmt], anchor: ast.stmt, home: ast.stmt
) -> Edits:
    written = {name for item in moved for name in writes(item)}
    step = syntax.block(anchor)
    anchor = next(
        item for item in step if item is anchor or (reads(item) - writes(item)) & writes(moved[-1])
    )
    rebound = writes(home)
    if isinstance(home, syntax.Function):
        rebound |= {argument.arg for argument in home.args.args}
    if ({name for item in moved for name in reads(item)} - written) & rebound - _updated_in_place(
        home
    ):
        return [None]  # the loop gives another meaning to something that the statements read
    results = {name for name in writes(moved[-1]) if not _is_loop_variable(name, moved)}
    clashes = {name for name in (written - results) & rebound if name.isidentifier()}
    taken = reads(syntax.file_of(anchor).tree) | writes(syntax.file_of(anchor).tree)
    names = [node for item in moved for node in ast.walk(item) if isinstance(node, ast.Name)]
    renames = [
        intents.replace(node, _fresh(node.id, taken)) for node in names if node.id in clashes
    ]
    others = [
        item for item in body[body.index(moved[0]) :] if item not in moved and item is not home
    ]
    early = (
        others
        if isinstance(home, syntax.Function)
        else [i for i in others if syntax.start(i) < syntax.start(home)]
    )
    still_needed = any(
        (reads(item) - writes(item)) & written
        for item in early
        if not isinstance(item, syntax.Function)
    )
    removed = [] if still_needed else [intents.delete(item) for item in moved]
    return [*removed, intents.insert_before(anchor, *(quote(item, renames) for item in moved))]


def _updated_in_place(node: ast.AST) -> set[str]:
    return {
        naming.spelling(inner.target)
        for inner in ast.walk(node)
        if isinstance(inner, ast.AugAssign)
    }


def _is_loop_variable(name: str, statements: list[ast.stmt]) -> bool:
    loops = [node for item in statements for node in ast.walk(item) if isinstance(node, ast.For)]
    return any(syntax.stores_into(loop, name) for loop in loops)


def _fresh(name: str, taken: set[str]) -> str:
    options = [f"each_{name}", *(f"{name}_{i}" for i in range(2, 99))]
    return next(option for option in options if option not in taken)


def _as_property(made: Stack, makers: set[ast.expr | ast.stmt]) -> Edits:
    """An attribute that the constructor computes becomes a property."""
    for node in syntax.nodes_at(made):
        constructor, last = syntax.scope(node), syntax.statement(node)
        target = next(iter(syntax.targets(last)), None)
        if not (isinstance(constructor, syntax.Function) and constructor.name == "__init__"):
            continue
        if (
            not isinstance(target, ast.Attribute)
            or (member := syntax.member_of(constructor.body, last)) is None
        ):
            continue
        moved, attribute = making(constructor.body, [member], makers), syntax.text(target)
        if any(
            syntax.member_of(moved, store) is None
            for store in naming.stores(target.attr)
            if attribute in writes(store)
        ):
            continue
        kept = [item for item in constructor.body if item not in moved]
        local = {a.arg for a in ast.walk(constructor.args) if isinstance(a, ast.arg)} | {
            n for i in kept for n in writes(i)
        }
        remembered = {
            item.value.id: syntax.text(item.targets[0])
            for item in kept
            if isinstance(item, ast.Assign)
            and isinstance(item.value, ast.Name)
            and syntax.root_name(item.targets[0]) == "self"
        }
        names = [
            n
            for item in moved
            for n in ast.walk(item)
            if isinstance(n, ast.Name) and n.id in local - {"self"}
        ]
        missing = sorted({name.id for name in names} - set(remembered))
        renames = [
            intents.replace(name, remembered.get(name.id, f"self.{name.id}")) for name in names
        ]
        inner = [
            node for item in moved for node in ast.walk(item) if isinstance(node, ast.Attribute)
        ]
        renames += [
            intents.replace(node, target.attr) for node in inner if syntax.text(node) == attribute
        ]
        lines = [*(quote(item, renames) for item in moved), f"return {target.attr}"]
        if isinstance(member, ast.Assign):
            lines[-2:] = [f"return {quote(member.value, renames)}"]
        method = ["", "@property", f"def {target.attr}(self):", *(INDENT + line for line in lines)]
        saved = (
            [intents.insert_before(member, *(f"self.{name} = {name}" for name in missing))]
            if missing
            else []
        )
        return [*saved, *map(intents.delete, moved), intents.insert_after(constructor, *method)]
    return [None]
