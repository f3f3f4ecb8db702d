"""A second backward whose first was not seen: what the graph, the variables and the source tell by themselves."""

import ast

from gradsan.fix.edits import scopes
from gradsan.kinds.common.story import call_event
from gradsan.model import plan
from gradsan.model.finding import Finding, Fix
from gradsan.model.graph import Node, State
from gradsan.model.scene import Scene
from gradsan.model.words import quoted
from gradsan.source import naming, order, syntax
from gradsan.source.excerpts import event

_WORDING = {
    "carried-state": (
        "{name} carries the graph of one step into the next",
        [
            Fix(
                "detach",
                "Detach it between steps.",
                "Gradients then stop at the start of each step.",
            )
        ],
    ),
    "computed-once": (
        "{name} is computed once, but every step sends gradient through its graph",
        [
            Fix("recompute", "If what it comes from is being trained, compute it in every step."),
            Fix(
                "detach",
                "If it is data or a target, detach it.",
                "No gradient then flows into what made it.",
            ),
        ],
    ),
    "shared-graph": (
        "an earlier call has already gone through the graph of {name}",
        [
            Fix(
                "sum",
                "If both calls train the shared part, add the losses and call backward() once.",
            ),
            Fix(
                "retain",
                "If the gradients are needed one at a time, pass retain_graph=True to the first call.",
            ),
        ],
    ),
}


def second_backward(scene: Scene) -> Finding:
    earlier = _earlier_call(scene)
    kind, name, origin = _held_from_before(scene, earlier) or _carried(scene) or _otherwise(scene)
    message, fixes = _WORDING[kind]
    names = [name] if name else []
    finding = Finding(kind, message.format(name=quoted(names)), "error", names, fixes=list(fixes))
    finding.origin, finding.evidence = (
        (syntax.site_of(origin), "inferred") if origin else (None, None)
    )
    loops = order.loops_of(scene.call.stack)
    if kind == "shared-graph" and earlier:
        finding.trigger = syntax.site_of(earlier)
    elif loops and not earlier:
        finding.trigger = scene.call.stack[0]
    failed = call_event("failed", scene)
    failed.step = None
    finding.events = [
        event("made", finding.origin, point=True),
        event("freed", finding.trigger),
        failed,
    ]
    finding.notes.append(
        "The first call was not watched, so this is inferred from the source. For a certain answer, run the program"
        " with `gradsan run`, or all of it inside `gradsan.watch()`."
    )
    return finding


def _earlier_call(scene: Scene) -> ast.Call | None:
    """The backward() or grad() that is written before the failing one, in the same step."""
    for here in syntax.nodes_at(scene.call.stack)[:1]:
        region = next(iter(syntax.loops(here)), syntax.scope(here))
        found = [
            node
            for node in syntax.own_nodes(region)
            if isinstance(node, ast.Call)
            and naming.output_of(node)
            and syntax.end(node) <= syntax.start(here)
        ]
        frees = [
            call
            for call in found
            if not {"retain_graph", "create_graph"} & {k.arg for k in call.keywords}
        ]
        return max(frees, key=syntax.start, default=None)
    return None


def _held_from_before(
    scene: Scene, earlier: ast.Call | None
) -> tuple[str, str, ast.AST | None] | None:
    """A variable in the freed graph that was set before the earlier call, or that the loop never sets."""
    graph, loops = scene.graph, order.loops_of(scene.call.stack)
    leading = set(graph.above(node for node in graph.nodes if node.has(State.FREED)))
    held: list[Node] = [
        node for node in plan.order(graph) if node in leading and node.holders and not node.leaf
    ]
    first_loss = naming.output_of(earlier) if earlier else None
    makers = [first_loss, *naming.stores(syntax.identifier(first_loss))] if first_loss else []
    in_first = {syntax.identifier(read) for maker in makers for read in syntax.variables(maker)}
    for holder in sorted(
        (h for node in held for h in node.holders), key=lambda h: h.identifier not in in_first
    ):
        stores = naming.stores(holder.identifier)
        origin = syntax.stored_value(stores[-1]) if stores else None
        if loops and stores and not any(_is_repeated(store, loops[0]) for store in stores):
            return "computed-once", holder.variable, origin
        if earlier and stores and syntax.end(stores[0]) <= syntax.start(earlier):
            return "shared-graph", holder.variable, origin
    return None


def _is_repeated(store: ast.stmt, loop: ast.AST) -> bool:
    function = syntax.scope(store)
    elsewhere = (
        function is not syntax.scope(loop) and getattr(function, "name", "__init__") != "__init__"
    )
    return elsewhere or syntax.contains(loop, store)


def _carried(scene: Scene) -> tuple[str, str, ast.AST | None] | None:
    """A variable with a graph that a statement of the step reads, and then gives its next value."""
    loops = order.loops_of(scene.call.stack)
    in_graph = [
        holder.identifier for node in scene.graph.nodes if not node.leaf for holder in node.holders
    ]
    for name in dict.fromkeys([*in_graph, *sorted(scene.attached)] if loops else ()):
        stores = [store for store in naming.stores(name) if _is_repeated(store, loops[0])]
        if not stores or isinstance(stores[0], ast.For):
            continue
        region = loops[0] if syntax.contains(loops[0], stores[0]) else syntax.scope(stores[0])
        for read in syntax.variables(region):
            is_argument = isinstance(read, ast.Name) and scopes.home(name, read) == "parameter"
            if (
                syntax.identifier(read) == name
                and not is_argument
                and syntax.start(read) < syntax.end(stores[0])
            ):
                return "carried-state", syntax.text(read), syntax.stored_value(stores[0])
    return None


def _otherwise(scene: Scene) -> tuple[str, str, ast.AST | None]:
    loss = naming.differentiated(scene.call.stack)
    return (
        "shared-graph",
        syntax.text(loss) if isinstance(loss, ast.Name | ast.Attribute) else "",
        None,
    )
