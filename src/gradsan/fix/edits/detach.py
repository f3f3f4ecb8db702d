"""Where a `detach` goes, so that the step which makes a value still trains through it."""

import ast
from collections.abc import Iterable

from gradsan.fix.edits import intents, scopes
from gradsan.fix.edits.intents import INDENT, Edits, quote
from gradsan.fix.edits.values import Value, detached, rebinding, rebound
from gradsan.model.intent import TORCH, new_call
from gradsan.model.site import Stack
from gradsan.source import files, naming, order, syntax


def _runs_once(stack: Stack, backward: Stack) -> bool:
    """Whether only loops that also repeat the backward call repeat this place."""
    around = order.loops_of(backward)
    return all(loop in around or _yields(loop) for loop in order.loops_of(stack))


def _yields(loop: ast.AST) -> bool:
    return any(isinstance(node, ast.Yield) for node in ast.walk(loop))


def _read_later(store: ast.stmt, target: ast.expr, backward: Stack, *, elsewhere: bool) -> bool:
    name, region = syntax.identifier(target), syntax.scope(store)
    is_local = (
        syntax.root_name(target) == name and syntax.file_of(store).text.count(f"global {name}") == 0
    )
    calls = [syntax.end(node) for node in syntax.nodes_at(backward) if syntax.scope(node) is region]
    source, (first, last) = syntax.file_of(store), (syntax.start(store)[0], syntax.end(region)[0])
    near = (
        source.on_lines(range(first, (last or len(source.lines)) + 1))
        if is_local
        else source.with_word(f".{name}")
    )
    for read in (one for one in near if isinstance(getattr(one, "ctx", None), ast.Load)):
        if syntax.identifier(read) == name and type(read) is (
            ast.Name if is_local else ast.Attribute
        ):
            if syntax.scope(read) is not region:
                if not is_local and elsewhere:
                    return True
            elif syntax.start(read) >= syntax.end(store) and not (
                calls and calls[0] <= syntax.start(read)
            ):
                return True
    return False


def stores_of(value: Value) -> list[ast.stmt]:
    """The statements that put the tensor into the variable."""
    on_the_way = [syntax.statement(node) for node in syntax.nodes_at(value.made)]
    if direct := [store for store in on_the_way if syntax.stores_into(store, value.identifier)]:
        return direct[:1]
    sources = {
        syntax.identifier(t)
        for i in range(len(value.made))
        for t in naming.assigned(value.made[i:])
    }
    sources |= {holder.identifier for holder in value.holders}
    found = [(store, syntax.stored_value(store)) for store in naming.stores(value.identifier)]
    stores = [
        store
        for store, stored in found
        if stored
        and not isinstance(store, ast.For)
        and _mentions(stored, sources - {value.identifier})
    ] or _additions(value.identifier)
    return [
        store
        for store in stores
        if not is_namesake(syntax.stores_into(store, value.identifier), value)
    ]


def is_namesake(use: ast.expr | None, value: Value) -> bool:
    """Whether it is another function's variable, which only has the same name."""
    name = value.identifier
    if (
        use is None
        or syntax.root_name(use) != name
        or (home := scopes.home(name, use)) == "parameter"
    ):
        return False
    holders = [holder for holder in value.holders if holder.identifier == name]
    places = [
        holder.frame and files.node_at(holder.frame) for holder in holders if not holder.depth
    ]
    if not holders or None in places:
        return False
    homes = {scopes.home(name, place) for place in places if place}
    if "parameter" in homes:  # any caller may have passed its own
        homes |= {scopes.home(name, caller) for caller in syntax.nodes_at(value.made)}
    return home not in homes


def _additions(identifier: str) -> list[ast.stmt]:
    """Those that add something other than a constant."""
    stores = [
        node
        for node in files.mentioning(identifier)
        if isinstance(node, ast.Expr | ast.AugAssign | ast.Assign)
        for target in syntax.targets(node)
        if not isinstance(node, ast.Assign) or isinstance(target, ast.Subscript)
        if identifier in map(syntax.identifier, syntax.variables(target))
    ]
    return [
        store
        for store in stores
        if (value := syntax.stored_value(store)) and syntax.variables(value)
    ]


def _mentions(expression: ast.AST, names: set[str]) -> list[ast.expr]:
    return [read for read in syntax.variables(expression) if syntax.identifier(read) in names]


def _subscripts(target: ast.expr) -> int:
    return 1 + _subscripts(target.value) if isinstance(target, ast.Subscript) else 0


def _is_packed_unseen(value: Value) -> bool:
    """Whether a helper returns the tensor inside a container of unknown layout, which has no detach()."""
    if value.holders:
        return False
    for node in syntax.nodes_at(value.made):
        returned = syntax.statement(node)
        if not isinstance(returned, ast.Return):
            continue
        if isinstance(returned.value, ast.List | ast.Dict | syntax.Comprehension):
            return True
        is_record = (
            isinstance(returned.value, ast.Call) and syntax.identifier(returned.value)[:1].isupper()
        )
        if is_record and returned.value is not node:
            return True
    return False


def in_store(store: ast.stmt, value: Value) -> Edits:
    """Detaches what the statement stores."""
    stored, target = syntax.stored_value(store), syntax.stores_into(store, value.identifier)
    if stored is None or target is None or isinstance(store, ast.For):
        return [None]
    if target not in syntax.targets(store):  # one of several unpacked values
        whole = syntax.targets(store)[0]
        if not (
            isinstance(stored, ast.Tuple) and isinstance(whole, ast.Tuple) and target in whole.elts
        ):
            return [intents.insert_after(store, rebound(value, syntax.text(target), value.layout))]
        stored = stored.elts[whole.elts.index(target)]
    into_container = isinstance(store, ast.Expr) or isinstance(target, ast.Subscript)
    appends = isinstance(store, ast.Expr) and not syntax.calls(store.value, "extend", "update")
    layout = value.layout[appends + _subscripts(target) :]
    if isinstance(stored, ast.DictComp | ast.ListComp) and layout:
        stored, layout = (
            stored.value if isinstance(stored, ast.DictComp) else stored.elt,
            layout[1:],
        )
    is_record = isinstance(stored, ast.Call) and syntax.identifier(stored)[:1].isupper()
    if isinstance(stored, ast.Tuple | ast.List | ast.Dict) or is_record:
        made = [
            node
            for node in syntax.nodes_at(value.made)
            if syntax.contains(stored, node) and node is not stored
        ]
        names = {
            syntax.identifier(t)
            for i in range(len(value.made))
            for t in naming.assigned(value.made[i:])
        }
        if parts := made[:1] or _mentions(stored, names):
            return [intents.replace(part, detached(quote(part), layout[1:])) for part in parts]
    if _is_packed_unseen(value):
        return [None]
    if layout and not isinstance(stored, ast.Name | ast.Attribute) and not into_container:
        return [intents.insert_after(store, rebinding(syntax.text(target), layout))]
    return [intents.replace(stored, detached(quote(stored), layout))]


def where_stored(value: Value, backward: Stack) -> Edits:
    """At the store, if nothing in the step needs the graph through this variable afterwards."""
    edits: Edits = []
    for store in stores_of(value):
        target = syntax.stores_into(store, value.identifier)
        assert target is not None
        after_backward = order.trails((syntax.site_of(store), *backward[1:]), backward, backward)
        once = after_backward or (_runs_once(value.made, backward) and not value.made_repeatedly)
        needed = value.in_own_loss and _read_later(
            store, target, backward, elsewhere=not value.unread_while_fresh
        )
        if (
            (isinstance(store, ast.AugAssign) and not after_backward)
            or needed
            or not (once or isinstance(store, ast.Expr))
        ):
            return [None]
        edits += in_store(store, value)
    return edits or [None]


def at_step_end(value: Value, backward: Stack) -> Edits:
    for site, node in zip(backward, syntax.nodes_at(backward), strict=False):
        here = [
            h
            for h in value.holders
            if h.frame and (h.frame.file, h.frame.function) == (site.file, site.function)
        ]
        loop = next((loop for loop in syntax.loops(node) if isinstance(loop, syntax.Loop)), None)
        if here and not any(part.access != "attribute" for part in here[0].parts[: here[0].depth]):
            if loop and here[0].variable not in _names(loop):
                last = _branch_with_all_uses(loop.body, value.identifier)[-1]
                return [
                    intents.insert_after(last, rebound(value, here[0].variable, here[0].inside))
                ]
            if not loop and here[0].depth and isinstance(syntax.scope(node), syntax.Function):
                return [
                    intents.insert_after(
                        syntax.statement(node), rebound(value, here[0].variable, here[0].inside)
                    )
                ]
    return [None]


def _branch_with_all_uses(block: list[ast.stmt], identifier: str) -> list[ast.stmt]:
    """Outside that branch, the variable may not exist in the program's other modes."""

    def uses(nodes: Iterable[ast.AST]) -> list[ast.AST]:
        return [
            node
            for node in nodes
            if any(syntax.identifier(part) == identifier for part in ast.walk(node))
        ]

    match uses(block):
        case [ast.If(test, body, orelse)] if not uses([test]) and bool(uses(body)) != bool(
            uses(orelse)
        ):
            branch = body if uses(body) else orelse
            if any(
                syntax.stores_into(item, identifier)
                for item in ast.walk(uses(block)[0])
                if isinstance(item, ast.stmt)
            ):
                return _branch_with_all_uses(branch, identifier)
    return block


def _names(loop: ast.AST) -> list[str]:
    return [syntax.text(target) for target in syntax.flatten(syntax.targets(loop))]


def first_use(value: Value, backward: Stack) -> tuple[ast.stmt, ast.expr] | None:
    """The statement before which the variable still holds last step's value, and that runs once a step."""
    around = order.loops_of(backward)
    for level, node in enumerate(syntax.nodes_at(value.used)):
        anchor = syntax.statement(node)
        reads = _mentions(syntax.header(anchor), {value.identifier})
        reads += [
            target
            for target in syntax.targets(anchor)
            if syntax.identifier(target) == value.identifier
        ]
        if reads and _runs_once(value.used[level + 1 :], backward):
            inner = [
                loop for loop in syntax.loops(anchor) if loop not in around and not _yields(loop)
            ]
            read = reads[0]
            while isinstance(read, ast.Subscript):
                read = read.value
            return (syntax.statement(inner[-1]) if inner else anchor), read
    return None


def before_use(value: Value, backward: Stack, suffix: str = "") -> Edits:
    if (use := first_use(value, backward)) is None:
        return [None]
    anchor, variable = use[0], syntax.text(use[1])
    lines = [rebound(value, variable, value.layout, suffix)]
    assignments = [
        store for store in naming.stores(value.identifier) if isinstance(store, ast.Assign)
    ]
    stored = [
        syntax.value_for(target)
        for one in assignments
        if (target := syntax.stores_into(one, value.identifier))
    ]
    constants = [first.value for first in stored if isinstance(first, ast.Constant)]
    if any(constant is not None for constant in constants) and not value.layout:
        lines = [f"if {TORCH}.is_tensor({variable}):", INDENT + lines[0]]
    elif constants and not any(
        f"{variable} is" in ast.unparse(a.test)
        for a in syntax.enclosing(anchor)
        if isinstance(a, ast.If)
    ):
        lines = [f"if {variable} is not None:", INDENT + lines[0]]
    return [intents.insert_before(anchor, *lines)]


def between_steps(values: list[Value], backward: Stack) -> list[Edits]:
    """The ways to detach values that each step hands to the next, best first."""

    def best(value: Value) -> Edits:
        ways = [where_stored, at_step_end, before_use]
        if "." not in value.name and len(value.made) > len(
            backward
        ):  # the model's other callers may want its history
            ways.insert(0, at_step_end)
        return next((edits for way in ways if None not in (edits := way(value, backward))), [None])

    return [
        [edit for value in values for edit in best(value)],
        [edit for value in values for edit in at_step_end(value, backward)],
        [edit for value in values for edit in before_use(value, backward)],
        [
            edit
            for value in values
            for edit in before_use(value, backward, f".{new_call('requires_grad_')}()")
        ],
    ]


def where_made(value: Value) -> Edits:
    """For a value that no loss is meant to train through."""
    node = files.node_at(value.made[0]) if value.made else None
    if (
        isinstance(node, ast.Call)
        and isinstance(syntax.parent(node), ast.Expr)
        and isinstance(node.func, ast.Attribute)
    ):
        written = node.func.value
        while isinstance(written, ast.Call) and isinstance(written.func, ast.Attribute):
            if not written.func.attr.endswith("_"):
                break
            written = (
                written.func.value
            )  # after `x.mul_(a).add_(b)`, the edit must not multiply again
        return [
            intents.insert_after(
                syntax.statement(node), f"{syntax.text(written)}.{new_call('detach_')}()"
            )
        ]
    return [
        intents.replace(node, detached(quote(node), ())) if isinstance(node, ast.expr) else None
    ]


def before_loop(value: Value) -> Edits:
    """Once, ahead of the loops that use the value and do not make it."""
    if _is_packed_unseen(value):
        return [None]
    around = order.loops_of(value.made)
    loops = [
        loop
        for loop in order.loops_of(value.used)
        if loop not in around and isinstance(loop, syntax.Loop)
    ]
    return [
        intents.insert_before(loops[-1], rebinding(value.name, value.layout)) if loops else None
    ]


def in_loss(value: Value, users: Iterable[Stack], spared: Iterable[Stack] = ()) -> Edits:
    """At the lines that were seen to use the value for one loss, unless they also served the `spared` one."""
    common = {stack[i:] for stack in spared for i in range(len(stack))}
    common_lines = {stack[0] for stack in common}
    edits: Edits = []
    for stack in dict.fromkeys(users):
        own = [
            site
            for i, site in enumerate(stack)
            if stack[i:] not in common and site not in common_lines
        ]
        reads = (
            [
                read
                for read in syntax.variables(node)
                if syntax.text(read) == value.name and not _is_detached(read)
            ]
            for node in syntax.nodes_at(tuple(own))
        )
        edits += [
            intents.replace(read, detached(value.name, value.layout))
            for read in next(filter(None, reads), [])
        ]
    return edits or [None]


def _is_detached(read: ast.expr) -> bool:
    above = syntax.parent(read)
    return isinstance(above, ast.Attribute) and above.attr in (
        "detach",
        "data",
        "item",
        "shape",
        "size",
    )
