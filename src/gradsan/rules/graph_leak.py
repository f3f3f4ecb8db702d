"""graph-leak: graphs pile up, because something keeps a tensor from every step.

A tensor holds its whole graph: every node, and all that they saved and no backward() has freed. A
list of losses, a running total or a running mean therefore grows by one graph in each step.

The mistake:

    layer, history = nn.Linear(2, 1), []
    for x in torch.randn(60, 4, 2):
        loss = layer(x).pow(2).mean()
        loss.backward()
        history.append(loss)

The fix stores the value without its graph. No gradient changes:

    layer, history = nn.Linear(2, 1), []
    for x in torch.randn(60, 4, 2):
        loss = layer(x).pow(2).mean()
        loss.backward()
        history.append(loss.detach())

Graphs that backward() has been through are reported once 48 steps' worth are held. Graphs that none
has used, as in a validation loop without no_grad, are reported when they are dropped or the run ends,
and at once if they are large and the model is in eval mode or the program has no backward() at all.
A buffer of bounded length is no leak. Two causes need `release`: an output stored on a Function's
ctx, and a .grad that backward(create_graph=True) keeps adding to.

Not reported, because one backward() then uses them all:

    layer, terms = nn.Linear(2, 1), []
    for x in torch.randn(60, 4, 2):
        terms.append(layer(x).pow(2).mean())
    torch.stack(terms).sum().backward()
"""

import ast
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from gradsan.edits import calls, detach, fills, release, text
from gradsan.edits.detach import Value
from gradsan.model.finding import Finding, Fix
from gradsan.model.graph import Graph, Node
from gradsan.model.history import Call
from gradsan.model.holder import Holder
from gradsan.model.site import Site, innermost
from gradsan.model.words import count, quoted, size
from gradsan.pictures import faults
from gradsan.source import files, naming, syntax
from gradsan.source.excerpts import event

_MOST_POINTS = 60


@dataclass
class Pile:
    """The graphs that one variable holds. The graph's roots are the nodes of its tensors."""

    graph: Graph
    holders: list[Holder]
    rounds: int
    bytes_per_round: int
    """Of the tensors that the graphs keep alive."""
    unused: bool = False

    @property
    def newest(self) -> Node:
        return max(self.graph.root_nodes, key=lambda node: node.sequence)

    @property
    def is_collection(self) -> bool:
        return len(self.graph.roots) > self.rounds // 2

    @property
    def is_in_loss(self) -> bool:
        return any(link.ran_in for link in self.links)

    @cached_property
    def links(self) -> list[Node]:
        """The nodes that the variable has held in turn, if each is computed from the one before."""
        newest = self.newest
        return [node for node in self.graph.below([newest]) if node.stack == newest.stack and node.name == newest.name]


def doubt(pile: Pile) -> tuple[bool, bool, int]:
    """Lowest for the variable that is read to compute its own next value."""
    holder, links = pile.holders[0], pile.links
    users = [user.stack for link in links[1:2] for user in pile.graph.consumers_of(link)]
    feeds_itself = holder.identifier in naming.read_at(users) - naming.set_earlier_in_loop(users[-1] if users else ())
    return not feeds_itself, not holder.depth, -len(links)


def is_bounded(holder: Holder) -> bool:
    """Whether the collection has a greatest length, or the source drops its old entries."""
    if any(part.bounded for part in holder.parts):
        return True
    whole = holder.collection()
    if (
        whole
        and whole.parts[-1].size > 8
        and any(part.container == "module" for part in holder.parts[len(whole.parts) :])
    ):
        return True  # many models, each with its own last graph
    name = (whole or holder).identifier
    for node in files.mentioning(name):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr.startswith("pop"):
            dropped: list[ast.expr] = [node.func.value]
        elif isinstance(node, ast.Assign):
            sliced = isinstance(node.value, ast.Subscript) and syntax.identifier(node.value) == name
            dropped = node.targets if sliced else []
        else:
            dropped = node.targets if isinstance(node, ast.Delete) and "[" in syntax.text(node) else []
        if name in map(syntax.identifier, dropped):
            return True
    return False


def _finding(pile: Pile, message: str, names: list[str], origin: Site | None, fix: Fix) -> Finding:
    result = Finding("graph-leak", message, "warning", names, origin, fixes=[fix])
    made = pile.newest.site
    result.events = [event("made", made, point=True)] * (made is not None and str(made) != str(origin))
    result.events.append(event("kept", origin, point=True))
    inner = [node for node in pile.graph.nodes if not node.leaf]
    nodes, held = round(len(inner) / pile.rounds), pile.bytes_per_round
    result.figures = {"steps": pile.rounds, "nodes_per_step": nodes, "bytes_per_step": held}
    unit = "round" if pile.unused else "step"
    result.why = (
        f"A tensor holds its whole graph. Over {count(pile.rounds, unit)}, each has added {count(nodes, 'node')}"
        + (f" and {size(held)} of tensors" if held else ", whose saved tensors are freed")
        + (", and no backward() has used them." if pile.unused else ".")
    )
    result.picture = faults.pile(pile.graph, names[0] if names else "its holder", origin, pile.rounds)
    result.growth = _growth(pile, inner)
    return result


def _growth(pile: Pile, inner: list[Node]) -> list[tuple[int, int]]:
    gained = Counter(node.step for node in inner if node.step is not None)
    if len(gained) < pile.rounds // 2:  # no backward calls to count steps by
        ordered = sorted(inner, key=lambda node: node.sequence)
        marker = Counter(node.stack for node in inner).most_common(1)[0][0]
        marks = [i + 1 for i, node in enumerate(ordered) if node.stack == marker]
        points = list(enumerate(marks[:: max(len(marks) // pile.rounds, 1)], 1))
    else:
        steps = sorted(gained)
        points = list(zip(steps, accumulate(gained[step] for step in steps), strict=True))
    return points[::-1][:: len(points) // _MOST_POINTS + 1][::-1]


def held(pile: Pile, last_call: Call | None) -> Finding:
    """For a pile that a variable holds."""
    newest, whole = pile.newest, pile.holders[0].collection() if pile.is_collection else None
    holder = whole or pile.holders[0]
    layout = pile.holders[0].parts[holder.depth :]
    links = [] if pile.is_collection else pile.links
    users = [user for link in links[1:2] for user in pile.graph.consumers_of(link)]
    used = max(users, key=lambda node: node.sequence).stack if users else ()
    variable = Holder(holder.root, holder.parts[: holder.depth] + detach.as_containers(layout), holder.frame)
    value = Value("", holder.identifier, newest.stack, used, [variable])
    stores = {store: detach.in_store(store, value) for store in detach.stores_of(value)}
    own = [store for store in stores if not detach.is_namesake(syntax.stores_into(store, value.identifier), value)]
    if whole and all(None in stores[store] for store in own):
        layouts = [detach.as_containers(each.parts[holder.depth :]) for each in pile.holders]
        stores = fills.edits_by_store(value, layouts) or stores
    origin = syntax.site_of(next(iter(stores))) if stores else newest.site
    value.name = naming.as_written(holder, [(origin,)] if origin else [])
    names = list(dict.fromkeys([value.name, holder.variable]))

    if links and pile.is_in_loss and last_call:
        dropped = calls.drop_retain(calls.call_at(last_call.stack))
        ways = detach.between_steps([value], last_call.stack)
        patches = text.patches(*([[*way, dropped] for way in ways] if dropped else []), *ways)
        summary = f"Detach `{value.name}` between steps" + (", and remove retain_graph=True." if dropped else ".")
        fix = Fix("detach", summary, "Gradients then stop at the start of each step.", patches)
    else:
        ways = [[edit for edits in stores.values() for edit in edits]]
        in_a_loss = any(node.ran_in for node in pile.graph.nodes if node.stack == newest.stack and not node.leaf)
        patches = text.patches(*ways, *([] if in_a_loss else [detach.where_made(value)]))
        fix = Fix("detach", f"Store the values in `{value.name}` without their graph.", "No gradient changes.", patches)
    result = _finding(
        pile, f"`{value.name}` keeps the graph of every {'round' if pile.unused else 'step'}", names, origin, fix
    )
    if pile.unused:
        result.fixes.append(Fix("release", "Compute them under torch.no_grad().", "No graph is then built at all."))
        result.avoid = "model.eval() alone: it changes dropout and batch norm, and does not switch autograd off."
    else:
        result.avoid = "clone(), cpu() or empty_cache(): a copy has the same graph."
    return result


def in_gradients(pile: Pile, call: Call) -> Finding:
    clearing = release.gradient_clearing()
    names = [*(syntax.text(gradient) for _, gradient in clearing), ".grad"]
    effect = "Each step then starts from no gradient and no history; the values are the same."
    fix = Fix("release", "Set .grad to None after each step.", effect, release.gradients(clearing))
    message = f"`{names[0]}` keeps the graph of every backward(create_graph=True)"
    result = _finding(pile, message, list(dict.fromkeys(names)), innermost(call.stack), fix)
    result.avoid = "zero_() on .grad or its .data: the values go, and the history stays."
    return result


def in_context(pile: Pile, function: Site | None, attributes: list[str]) -> Finding:
    """For a custom Function that stores its own outputs on ctx."""
    forward = release.forward_at(function) if function else None
    store = forward and release.context_store(forward, attributes)
    names = [f"{release.context_name(forward)}.{name}" for name in attributes]
    patches = release.save_for_backward(forward, attributes) if forward else []
    fix = Fix("release", "Save outputs with ctx.save_for_backward().", "No gradient changes.", patches)
    message = f"`{names[0]}` is an output of its own Function, a cycle that keeps the graph of every step"
    return _finding(pile, message, names, syntax.site_of(store) if store else pile.newest.site, fix)


def unheld(pile: Pile, *, hooked: bool) -> Finding:
    names = naming.assigned_names(pile.newest.stack)
    if hooked:
        summary = "Keep the hook from referring to its own tensor, or remove it with the handle that it returned."
        fix = Fix("release", summary, "No gradient changes.")
    else:
        fix = Fix("detach", "Detach it wherever it is handed on to be stored.", "No gradient changes.")
    result = _finding(pile, f"{quoted(names)} of every step stays alive, with its graph", names, pile.newest.site, fix)
    result.notes.append("No variable of yours leads to it: a library, a hook or a cycle of references holds it.")
    return result
