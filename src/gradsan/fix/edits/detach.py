"""Where a `detach` goes, so that the step which makes a value still trains through it."""

import ast
from collections.abc import Iterable
from typing import NamedTuple

from gradsan.fix.edits import intents
from gradsan.fix.edits.intents import INDENT, Edits, quote
from gradsan.fix.edits.stores import in_store, is_packed_unseen, stores_of
from gradsan.fix.edits.values import Value, detached, rebinding, rebound
from gradsan.model.holder import Holder
from gradsan.model.intent import TORCH, new_call
from gradsan.model.site import Site, Stack
from gradsan.source import files, naming, order, syntax

_WITHOUT_GRAPH = ("detach", "data", "item", "shape", "size")


class Use(NamedTuple):
    statement: ast.stmt
    variable: ast.expr


def between_steps(values: list[Value], backward: Stack) -> list[Edits]:
    """The ways to detach values that each step hands to the next, best first."""
    best: Edits = []
    at_end: Edits = []
    at_start: Edits = []
    as_leaves: Edits = []
    for value in values:
        best += _at_best_place(value, backward)
        at_end += at_step_end(value, backward)
        at_start += before_use(value, backward)
        as_leaves += before_use(value, backward, f".{new_call('requires_grad_')}()")
    return [best, at_end, at_start, as_leaves]


def _at_best_place(value: Value, backward: Stack) -> Edits:
    strategies = [where_stored, at_step_end, before_use]
    if "." not in value.name and len(value.made) > len(backward):
        # The value is made inside the model, whose other callers may want its history.
        strategies.insert(0, at_step_end)
    for strategy in strategies:
        edits = strategy(value, backward)
        if None not in edits:
            return edits
    return [None]


def where_stored(value: Value, backward: Stack) -> Edits:
    """Detaches at the store, if the rest of the step needs no graph through this variable."""
    edits: Edits = []
    for store in stores_of(value):
        if not _can_detach_at(store, value, backward):
            return [None]
        edits += in_store(store, value)
    return edits or [None]


def _can_detach_at(store: ast.stmt, value: Value, backward: Stack) -> bool:
    if value.in_own_loss and _is_read_later(store, value, backward):
        return False
    if order.trails((syntax.site_of(store), *backward[1:]), backward, backward):
        return True  # the step's backward call is over
    if isinstance(store, ast.AugAssign):
        return False
    if isinstance(store, ast.Expr):
        return True
    return _runs_once(value.made, backward) and not value.made_repeatedly


def _inner_loops(loops: list[ast.AST], backward: Stack) -> list[ast.AST]:
    """Those of the loops that repeat within one step. A generator's loop only feeds the steps."""
    step_loops = order.loops_of(backward)
    return [loop for loop in loops if loop not in step_loops and not syntax.has_yield(loop)]


def _runs_once(stack: Stack, backward: Stack) -> bool:
    """Whether the code at a stack runs once for each backward call."""
    return not _inner_loops(order.loops_of(stack), backward)


def _is_read_later(store: ast.stmt, value: Value, backward: Stack) -> bool:
    """Whether the variable may be read between the store and the step's backward call."""
    target = syntax.stores_into(store, value.identifier)
    assert target is not None
    name = value.identifier
    source = syntax.file_of(store)
    region = syntax.scope(store)
    is_local = syntax.root_name(target) == name and f"global {name}" not in source.text
    if is_local:
        last_line = syntax.end(region)[0] or len(source.lines)
        nodes = source.on_lines(range(store.lineno, last_line + 1))
    else:
        nodes = source.with_word(f".{name}")

    call = syntax.node_in_scope(backward, region)
    read_type = ast.Name if is_local else ast.Attribute
    for read in nodes:
        if type(read) is not read_type or syntax.identifier(read) != name:
            continue
        if not isinstance(getattr(read, "ctx", None), ast.Load):
            continue
        if syntax.scope(read) is not region:
            if not is_local and not value.unread_while_fresh:
                return True
            continue
        is_after_backward = call is not None and syntax.start(read) >= syntax.end(call)
        if syntax.start(read) >= syntax.end(store) and not is_after_backward:
            return True
    return False


def at_step_end(value: Value, backward: Stack) -> Edits:
    """Detaches at the end of the training loop's body, or else just after the backward call."""
    for site, node in zip(backward, syntax.nodes_at(backward), strict=False):
        holder = _holder_in_frame(value, site)
        if holder is None:
            continue
        if any(part.access != "attribute" for part in holder.parts[: holder.depth]):
            continue
        loops = [loop for loop in syntax.loops(node) if isinstance(loop, syntax.Loop)]
        if loops:
            loop_variables = syntax.flatten(syntax.targets(loops[0]))
            if holder.variable in map(syntax.text, loop_variables):
                continue
            last = _branch_with_all_uses(loops[0].body, value.identifier)[-1]
        elif holder.depth and isinstance(syntax.scope(node), syntax.Function):
            last = syntax.statement(node)
        else:
            continue
        return [intents.insert_after(last, rebound(value, holder.variable, holder.inside))]
    return [None]


def _holder_in_frame(value: Value, site: Site) -> Holder | None:
    for holder in value.holders:
        frame = holder.frame
        if frame and (frame.file, frame.function) == (site.file, site.function):
            return holder
    return None


def _branch_with_all_uses(block: list[ast.stmt], identifier: str) -> list[ast.stmt]:
    """The innermost branch that alone sets and uses a variable, which may not exist outside it."""

    def uses(node: ast.AST) -> bool:
        return identifier in map(syntax.identifier, ast.walk(node))

    users = [item for item in block if uses(item)]
    if len(users) != 1 or not isinstance(users[0], ast.If):
        return block
    choice = users[0]
    branches = [branch for branch in (choice.body, choice.orelse) if any(map(uses, branch))]
    if uses(choice.test) or len(branches) != 1:
        return block
    if any(syntax.stores_into(item, identifier) for item in syntax.find_all(choice, ast.stmt)):
        return _branch_with_all_uses(branches[0], identifier)
    return block


def first_use(value: Value, backward: Stack) -> Use | None:
    """The statement that runs once a step, and before which the variable has last step's value."""
    for level, node in enumerate(syntax.nodes_at(value.used)):
        anchor = syntax.statement(node)
        mentions = syntax.reads_of(syntax.header(anchor), {value.identifier})
        for target in syntax.targets(anchor):
            if syntax.identifier(target) == value.identifier:
                mentions.append(target)
        if not mentions or not _runs_once(value.used[level + 1 :], backward):
            continue
        if inner_loops := _inner_loops(syntax.loops(anchor), backward):
            anchor = syntax.statement(inner_loops[-1])
        variable = mentions[0]
        while isinstance(variable, ast.Subscript):
            variable = variable.value
        return Use(anchor, variable)
    return None


def before_use(value: Value, backward: Stack, suffix: str = "") -> Edits:
    """Detaches before the next step's first use, with a guard if the first value is no tensor."""
    use = first_use(value, backward)
    if use is None:
        return [None]
    variable = syntax.text(use.variable)
    line = rebound(value, variable, value.layout, suffix)
    assigned = naming.assigned_values(value.identifier)
    constants = [node.value for node in assigned if isinstance(node, ast.Constant)]
    if any(constant is not None for constant in constants) and not value.layout:
        guard = f"if {TORCH}.is_tensor({variable}):"
    elif constants and not _is_tested_for_none(variable, use.statement):
        guard = f"if {variable} is not None:"
    else:
        return [intents.insert_before(use.statement, line)]
    return [intents.insert_before(use.statement, guard, INDENT + line)]


def _is_tested_for_none(variable: str, statement: ast.stmt) -> bool:
    for above in syntax.enclosing(statement):
        if isinstance(above, ast.If) and f"{variable} is" in ast.unparse(above.test):
            return True
    return False


def where_made(value: Value) -> Edits:
    """Detaches a value as soon as it is made. No loss must be meant to train through it."""
    node = files.innermost_node(value.made)
    if not isinstance(node, ast.expr):
        return [None]
    written = syntax.receiver(node)
    if written is None or not isinstance(syntax.parent(node), ast.Expr):
        return [intents.replace(node, detached(quote(node), ()))]
    # After `x.mul_(a).add_(b)`, the edit must name `x` and not multiply again.
    while (inner := syntax.receiver(written)) and syntax.identifier(written).endswith("_"):
        written = inner
    line = f"{syntax.text(written)}.{new_call('detach_')}()"
    return [intents.insert_after(syntax.statement(node), line)]


def before_loop(value: Value) -> Edits:
    """Detaches once, ahead of the loops that use the value and do not make it."""
    if is_packed_unseen(value):
        return [None]
    making_loops = order.loops_of(value.made)
    for loop in reversed(order.loops_of(value.used)):
        if loop not in making_loops and isinstance(loop, syntax.Loop):
            return [intents.insert_before(loop, rebinding(value.name, value.layout))]
    return [None]


def in_loss(value: Value, users: Iterable[Stack], spared: Iterable[Stack] = ()) -> Edits:
    """Detaches where one loss uses the value, except on lines that serve the `spared` loss too."""
    spared_sites: set[Site] = set()
    for stack in spared:
        spared_sites.update(stack)
    edits: Edits = []
    for stack in dict.fromkeys(users):
        sites = tuple(site for site in stack if site not in spared_sites)
        for read in _innermost_reads(sites, value.name):
            edits.append(intents.replace(read, detached(value.name, value.layout)))
    return edits or [None]


def _innermost_reads(stack: Stack, variable: str) -> list[ast.expr]:
    """The reads that take the variable with its graph, in the innermost frame that has any."""
    reads: list[ast.expr] = []
    for node in syntax.nodes_at(stack):
        for read in syntax.variables(node):
            if syntax.text(read) == variable and not _is_detached(read):
                reads.append(read)
        if reads:
            break
    return reads


def _is_detached(read: ast.expr) -> bool:
    above = syntax.parent(read)
    return isinstance(above, ast.Attribute) and above.attr in _WITHOUT_GRAPH
