"""The words, figures, picture and edits of a leak."""

import ast
from itertools import accumulate

from gradsan.fix.edits import calls, contexts, detach, fills, intents, release
from gradsan.fix.edits.intents import Edits
from gradsan.fix.edits.values import Value, as_containers
from gradsan.kinds.graph_leak.deciding import Leak
from gradsan.kinds.graph_leak.rounds import nodes_by_round, sizes
from gradsan.model.events import Call, Write
from gradsan.model.finding import Finding, Fix
from gradsan.model.held import HeldGraphs
from gradsan.model.history import History
from gradsan.model.holder import Holder
from gradsan.model.picture import Picture
from gradsan.model.site import Site, innermost
from gradsan.model.words import count, quoted, size
from gradsan.report.pictures import piles
from gradsan.source import naming, syntax
from gradsan.source.excerpts import event

_MOST_POINTS, _WORTH_SAYING = 60, 1024


def finding(leak: Leak, history: History) -> Finding:
    if leak.kept_by == "variable":
        return _in_variable(min(leak.piles, key=_doubt), history, leak.call)
    if leak.kept_by == "gradient" and leak.call:
        return _in_gradients(leak.piles[0], history, leak.call)
    if leak.kept_by == "context":
        return _in_context(leak.piles[0])
    return _unheld(leak.piles[0])


def _doubt(pile: HeldGraphs) -> tuple[bool, bool, int]:
    """Lowest for the variable that is read to compute its own next value."""
    holder, links = pile.holders[0], pile.links
    users = [user.stack for link in links[1:2] for user in pile.graph.consumers_of(link)]
    feeds_itself = holder.identifier in naming.read_at(users) - naming.set_earlier_in_loop(
        users[-1] if users else ()
    )
    return not feeds_itself, not holder.depth, -len(links)


def _finding(
    pile: HeldGraphs, message: str, names: list[str], origin: Site | None, fix: Fix
) -> Finding:
    result = Finding("graph-leak", message, "warning", names, origin, fixes=[fix])
    made = pile.newest.site
    if made is not None and str(made) != str(origin):
        result.events.append(event("made", made, point=True))
    result.events.append(event("kept", origin, point=True))
    rounds = nodes_by_round(pile)
    added = sizes(rounds)
    total = sum(added.values())
    nodes, held = round(total / len(rounds)), pile.all_bytes_per_round
    result.figures = {"steps": len(rounds), "nodes_per_step": nodes, "bytes_per_step": held}
    result.figures["bytes_per_step_if_detached"] = pile.own_bytes_per_round
    unit = "round" if pile.unused else "step"
    result.why = (
        f"A tensor holds its whole graph. Over {count(len(rounds), unit)}, each has added {count(nodes, 'node')}"
        + (f" and {size(held)} of tensors" if held else "")
        + (", and no backward() has used them." if pile.unused else ".")
    )
    if pile.is_collection and pile.own_bytes_per_round > max(held / 2, _WORTH_SAYING):
        result.notes.append(
            f"detach() will not stop the growth: {size(pile.own_bytes_per_round)} a {unit} is in the stored tensors"
            " themselves. Store less, such as a mean, or empty the collection now and then."
        )
    result.picture = piles.pile(
        pile.graph, rounds, unit, names[0] if names else "its holder", origin
    )
    _add_left_out(result.picture, total - len(pile.inner_nodes))
    result.growth, result.growth_unit = _growth(added), unit
    return result


def _add_left_out(picture: Picture, nodes: int) -> None:
    """They belong to the box of the rounds between the oldest and the newest."""
    if nodes > 0:
        box = max(picture.boxes, key=lambda box: box.nodes)
        box.saved_bytes += round(box.saved_bytes * nodes / box.nodes)
        box.nodes += nodes


def _growth(added: dict[int, int]) -> list[tuple[int, int]]:
    points = list(zip(added, accumulate(added.values()), strict=True))
    return [*points[: -1 : len(points) // _MOST_POINTS + 1], points[-1]]


def _in_variable(pile: HeldGraphs, history: History, last_call: Call | None) -> Finding:
    newest, whole = pile.newest, pile.holders[0].collection() if pile.is_collection else None
    holder = whole or pile.holders[0]
    layout = pile.holders[0].parts[holder.depth :]
    links = [] if pile.is_collection else pile.links
    users = [user for link in links[1:2] for user in pile.graph.consumers_of(link)]
    used = max(users, key=lambda node: node.sequence).stack if users else ()
    variable = Holder(
        holder.root, holder.parts[: holder.depth] + as_containers(layout), holder.frame
    )
    value = Value("", holder.identifier, newest.stack, used, [variable])
    origin, edits = _store(pile, value, history.stores.get(whole.variable) if whole else None)
    value.name = naming.as_written(holder, [(origin,)] if origin else [])
    names = list(dict.fromkeys([value.name, holder.variable]))

    updating = _updating_without_grad(pile, value)
    if links and pile.is_in_loss and last_call:
        dropped = calls.drop_retain(calls.call_at(last_call.stack))
        ways = detach.between_steps([value], last_call.stack)
        patches = intents.patches(*([[*way, dropped] for way in ways] if dropped else []), *ways)
        summary = f"Detach `{value.name}` between steps" + (
            ", and remove retain_graph=True." if dropped else "."
        )
        fix = Fix(
            "detach",
            summary,
            "Gradients then stop at the start of each step.",
            patches,
            changes="later-steps",
        )
    else:
        fix = updating or _storing_detached(pile, value, origin, edits)
    result = _finding(
        pile,
        f"`{value.name}` keeps the graph of every {'round' if pile.unused else 'step'}",
        names,
        origin,
        fix,
    )
    if whole and whole.variable not in history.stores:
        result.evidence = "inferred"
    if updating:
        result.avoid = (
            "detach() on the tensor that is written to: the next write gives it a graph again."
        )
    elif pile.unused:
        result.fixes.append(
            Fix("release", "Compute them under torch.no_grad().", "No graph is then built at all.")
        )
        result.avoid = "model.eval() alone: it changes dropout and batch norm, and does not switch autograd off."
    else:
        result.avoid = "clone(), cpu() or empty_cache(): a copy has the same graph."
    return result


def _is_in_a_loss(pile: HeldGraphs) -> bool:
    return any(
        node.ran_in
        for node in pile.graph.nodes
        if node.stack == pile.newest.stack and not node.leaf
    )


def _updating_without_grad(pile: HeldGraphs, value: Value) -> Fix | None:
    if pile.is_collection or _is_in_a_loss(pile):
        return None
    patches = intents.patches(contexts.round_update(pile.newest.stack))
    if not patches:
        return None
    summary = f"Update `{value.name}` under torch.no_grad()."
    return Fix("detach", summary, "No gradient changes.", patches, changes="nothing")


def _storing_detached(pile: HeldGraphs, value: Value, origin: Site | None, edits: Edits) -> Fix:
    names = naming.assigned_names(pile.newest.stack)
    ways = fills.for_mixed_callers(origin, names)
    # Another caller may pass a number, on which a detach() at the store would raise.
    ways.insert(len(ways) if fills.has_other_callers(origin, names) else 0, edits)
    if not _is_in_a_loss(pile):
        ways.append(detach.where_made(value))
    summary = f"Store the values in `{value.name}` without their graph."
    return Fix("detach", summary, "No gradient changes.", intents.patches(*ways), changes="nothing")


def _store(pile: HeldGraphs, value: Value, seen: Site | None) -> tuple[Site | None, Edits]:
    """The line that was seen to store the tensors, or else the one that made them; and the edits that detach them."""
    stores = detach.stores_of(value)
    if seen is None:
        making = {syntax.statement(node) for node in syntax.nodes_at(value.made)}
        origin = next(
            (syntax.site_of(store) for store in stores if store in making), pile.newest.site
        )
        return origin, [edit for store in stores for edit in detach.in_store(store, value)]
    if (store := fills.store_at(seen)) is None:
        return seen, []
    wholes = [(holder, holder.collection()) for holder in pile.holders]
    layouts = [as_containers(holder.parts[len(whole.parts) :]) for holder, whole in wholes if whole]
    edits = fills.detach_items(store, layouts)
    if store in stores and (isinstance(syntax.stored_value(store), ast.Call) and layouts[0]):
        edits = detach.in_store(
            store, value
        )  # it knows how to reach into a record that is built on the spot
    return syntax.site_of(store), edits


def _in_gradients(pile: HeldGraphs, history: History, call: Call) -> Finding:
    zeroings = [
        write.stack[0] for write in history.traced(Write) if write.op == "zero_" and write.stack
    ]
    clearing = release.gradient_clearing(zeroings)
    names = [*(syntax.text(gradient) for _, gradient in clearing), ".grad"]
    effect = "Each step then starts from no gradient, and a derivative of .grad no longer includes earlier steps."
    fix = Fix(
        "release",
        "Set .grad to None after each step.",
        effect,
        release.gradients(clearing),
        changes="later-steps",
    )
    message = f"`{names[0]}` keeps the graph of every backward(create_graph=True)"
    result = _finding(pile, message, list(dict.fromkeys(names)), innermost(call.stack), fix)
    result.avoid = "zero_() on .grad or its .data: the values go, and the history stays."
    return result


def _in_context(pile: HeldGraphs) -> Finding:
    """For a custom Function that stores its own outputs on ctx."""
    function, attributes = pile.function, pile.on_context
    forward = release.forward_at(function) if function else None
    store = forward and release.context_store(forward, attributes)
    names = [f"{release.context_name(forward)}.{name}" for name in attributes]
    patches = release.save_for_backward(forward, attributes) if forward else []
    fix = Fix(
        "release",
        "Save outputs with ctx.save_for_backward().",
        "No gradient changes.",
        patches,
        changes="nothing",
    )
    message = f"`{names[0]}` is an output of its own Function, a cycle that keeps each graph past its step"
    result = _finding(
        pile, message, names, syntax.site_of(store) if store else pile.newest.site, fix
    )
    result.evidence = "inferred" if store else None
    return result


def _unheld(pile: HeldGraphs) -> Finding:
    names = naming.assigned_names(pile.newest.stack)
    if pile.has_hook:
        summary = "Keep the hook from referring to its own tensor, or remove it with the handle that it returned."
        fix = Fix("release", summary, "No gradient changes.")
    else:
        fix = Fix(
            "detach", "Detach it wherever it is handed on to be stored.", "No gradient changes."
        )
    result = _finding(
        pile,
        f"{quoted(names)} of every step stays alive, with its graph",
        names,
        pile.newest.site,
        fix,
    )
    result.notes.append(
        "No variable of yours was found to lead to it: a library, a hook or a cycle may hold it."
    )
    return result
