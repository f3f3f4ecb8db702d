"""Diagnoses a second backward pass through a graph when the first pass was not watched.

There is no history to go by, so the cause is inferred from the graph, the variables and the source.
"""

import ast
from typing import NamedTuple

from gradsan.fix.edits import scopes
from gradsan.kinds.common.story import call_event
from gradsan.model import plan
from gradsan.model.finding import Finding, Fix
from gradsan.model.graph import Graph, State
from gradsan.model.holder import Holder
from gradsan.model.scene import Scene
from gradsan.model.words import quoted
from gradsan.source import naming, order, syntax
from gradsan.source.excerpts import event

_MESSAGES = {
    "carried-state": "{name} carries the graph of one step into the next",
    "computed-once": "{name} is computed once, but every step sends gradient through its graph",
    "shared-graph": "an earlier call has already gone through the graph of {name}",
}
_FIXES = {
    "carried-state": [
        Fix("detach", "Detach it between steps.", "Gradients then stop at the start of each step.")
    ],
    "computed-once": [
        Fix("recompute", "If what it comes from is being trained, compute it in every step."),
        Fix(
            "detach",
            "If it is data or a target, detach it.",
            "No gradient then flows into what made it.",
        ),
    ],
    "shared-graph": [
        Fix("sum", "If both calls train the shared part, add the losses and call backward() once."),
        Fix(
            "retain",
            "If the gradients are needed one at a time, pass retain_graph=True to the first call.",
        ),
    ],
}


class Guess(NamedTuple):
    kind: str
    variable: str = ""
    origin: ast.AST | None = None
    """The expression that computed the variable."""


def second_backward(scene: Scene) -> Finding:
    earlier = _earlier_call(scene)
    guess = _held_from_before(scene, earlier) or _carried(scene) or _shared_loss(scene)
    names = [guess.variable] if guess.variable else []
    message = _MESSAGES[guess.kind].format(name=quoted(names))
    finding = Finding(guess.kind, message, "error", names, fixes=list(_FIXES[guess.kind]))
    if guess.origin:
        finding.origin = syntax.site_of(guess.origin)
        finding.evidence = "inferred"
    if earlier:
        if guess.kind == "shared-graph":
            finding.trigger = syntax.site_of(earlier)
    elif order.loops_of(scene.call.stack):  # the same line freed the graph in the round before
        finding.trigger = scene.call.stack[0]
    failed = call_event("failed", scene)
    failed.step = None
    finding.events = [
        event("made", finding.origin, point=True),
        event("freed", finding.trigger),
        failed,
    ]
    finding.notes.append(
        "The first call was not watched, so this is inferred from the source. For a certain answer,"
        " run the program with `gradsan run`, or all of it inside `gradsan.watch()`."
    )
    return finding


def _earlier_call(scene: Scene) -> ast.Call | None:
    """The last backward() or grad() that frees its graph and is written above the failing one."""
    callers = syntax.nodes_at(scene.call.stack)
    if not callers:
        return None
    failing = callers[0]
    loops = list(syntax.loops(failing))
    step = loops[0] if loops else syntax.scope(failing)
    candidates = []
    for node in syntax.own_nodes(step):
        if not isinstance(node, ast.Call) or not naming.output_of(node):
            continue
        keywords = {keyword.arg for keyword in node.keywords}
        frees = keywords.isdisjoint({"retain_graph", "create_graph"})
        if frees and syntax.end(node) <= syntax.start(failing):
            candidates.append(node)
    return max(candidates, key=syntax.start, default=None)


def _held_from_before(scene: Scene, earlier: ast.Call | None) -> Guess | None:
    """A variable in the freed graph that no loop sets, or that was set before the earlier call."""
    loops = order.loops_of(scene.call.stack)
    in_first_loss = _variables_in_loss(earlier) if earlier else set()
    holders = _holders_of_freed_graph(scene.graph)
    holders.sort(key=lambda holder: holder.identifier not in in_first_loss)
    for holder in holders:
        stores = naming.stores(holder.identifier)
        if not stores:
            continue
        origin = syntax.stored_value(stores[-1])
        if loops and not any(_is_repeated(store, loops[0]) for store in stores):
            return Guess("computed-once", holder.variable, origin)
        if earlier and syntax.end(stores[0]) <= syntax.start(earlier):
            return Guess("shared-graph", holder.variable, origin)
    return None


def _holders_of_freed_graph(graph: Graph) -> list[Holder]:
    """The variables whose gradient would pass a freed node, in the order of the backward pass."""
    freed = [node for node in graph.nodes if node.has(State.FREED)]
    above_freed = set(graph.above(freed))
    holders: list[Holder] = []
    for node in plan.order(graph):
        if node in above_freed and not node.leaf:
            holders += node.holders
    return holders


def _variables_in_loss(call: ast.Call) -> set[str]:
    """The variables that the source reads to compute the loss of a backward call."""
    loss = naming.output_of(call)
    if not loss:
        return set()
    names: set[str] = set()
    for code in [loss, *naming.stores(syntax.identifier(loss))]:
        names.update(map(syntax.identifier, syntax.variables(code)))
    return names


def _is_repeated(store: ast.stmt, loop: ast.AST) -> bool:
    """Whether the store is in the loop, or in a function that the loop may call."""
    if syntax.contains(loop, store):
        return True
    function = syntax.scope(store)
    if function is syntax.scope(loop):
        return False
    return getattr(function, "name", "__init__") != "__init__"


def _carried(scene: Scene) -> Guess | None:
    """A variable with a graph that the step reads before it gives the variable its next value."""
    loops = order.loops_of(scene.call.stack)
    if not loops:
        return None
    names = []
    for node in scene.graph.nodes:
        if not node.leaf:
            names += [holder.identifier for holder in node.holders]
    names += sorted(scene.attached)
    for name in dict.fromkeys(names):
        stores = [store for store in naming.stores(name) if _is_repeated(store, loops[0])]
        if not stores or isinstance(stores[0], ast.For):
            continue
        read = _read_before(stores[0], name, loops[0])
        if read:
            return Guess("carried-state", syntax.text(read), syntax.stored_value(stores[0]))
    return None


def _read_before(store: ast.stmt, name: str, loop: ast.AST) -> ast.AST | None:
    region = loop if syntax.contains(loop, store) else syntax.scope(store)
    for read in syntax.variables(region):
        if isinstance(read, ast.Name) and scopes.home(name, read) == "parameter":
            continue
        if syntax.identifier(read) == name and syntax.start(read) < syntax.end(store):
            return read
    return None


def _shared_loss(scene: Scene) -> Guess:
    loss = naming.differentiated(scene.call.stack)
    if isinstance(loss, ast.Name | ast.Attribute):
        return Guess("shared-graph", syntax.text(loss))
    return Guess("shared-graph")
