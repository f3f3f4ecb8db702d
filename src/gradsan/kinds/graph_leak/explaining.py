"""The words, figures, picture and edits of a leak."""

import ast
from itertools import accumulate

from gradsan.fix.edits import calls, contexts, detach, fills, intents, release, stores
from gradsan.fix.edits.intents import Edits
from gradsan.fix.edits.values import Value, as_containers
from gradsan.kinds.common.reuse.edits import detach_at_stores
from gradsan.kinds.graph_leak.deciding.piles import Leak
from gradsan.kinds.graph_leak.rounds import nodes_by_round, sizes
from gradsan.model.events import Call, Write
from gradsan.model.finding import Finding, Fix
from gradsan.model.graph import Node
from gradsan.model.held import HeldGraphs
from gradsan.model.history import History
from gradsan.model.holder import Holder
from gradsan.model.picture import Picture
from gradsan.model.site import Site, innermost
from gradsan.model.words import count, quoted, size
from gradsan.report.pictures import piles
from gradsan.source import naming, syntax
from gradsan.source.excerpts import event

_MOST_PLOTTED_POINTS = 60
_BYTES_WORTH_A_NOTE = 1024
_NO_CHANGE = "No gradient changes."


def finding(leak: Leak, history: History) -> Finding:
    if leak.kept_by == "variable":
        return _in_variable(max(leak.piles, key=_likelihood), history, leak.call)
    if leak.kept_by == "gradient" and leak.call:
        return _in_gradients(leak.piles[0], history, leak.call)
    if leak.kept_by == "context":
        return _in_context(leak.piles[0])
    return _unheld(leak.piles[0])


def _likelihood(pile: HeldGraphs) -> tuple[bool, bool, int]:
    """Ranks the variables that hold the same graphs. The best feeds its own next value."""
    holder = pile.holders[0]
    lines = [user.stack for user in _users_of_previous_value(pile)]
    carried = naming.read_at(lines) - naming.set_earlier_in_loop(lines[-1] if lines else ())
    is_attribute = holder.depth > 0
    return holder.identifier in carried, is_attribute, len(pile.links)


def _users_of_previous_value(pile: HeldGraphs) -> list[Node]:
    if len(pile.links) < 2:
        return []
    return pile.graph.consumers_of(pile.links[1])


def _unit(pile: HeldGraphs) -> str:
    return "round" if pile.unused else "step"


def _finding(
    pile: HeldGraphs, message: str, names: list[str], origin: Site | None, fix: Fix
) -> Finding:
    result = Finding("graph-leak", message, "warning", names, origin, fixes=[fix])
    made = pile.newest.site
    if made is not None and str(made) != str(origin):
        result.events.append(event("made", made, point=True))
    result.events.append(event("kept", origin, point=True))

    unit = _unit(pile)
    rounds = nodes_by_round(pile)
    added = sizes(rounds)
    total = sum(added.values())
    nodes_per_round = round(total / len(rounds))
    result.figures = {
        "steps": len(rounds),
        "nodes_per_step": nodes_per_round,
        "bytes_per_step": pile.all_bytes_per_round,
        "bytes_per_step_if_detached": pile.own_bytes_per_round,
    }
    result.why = _why(pile, len(rounds), nodes_per_round)
    worth_a_note = max(pile.all_bytes_per_round / 2, _BYTES_WORTH_A_NOTE)
    if pile.is_collection and pile.own_bytes_per_round > worth_a_note:
        result.notes.append(
            f"detach() will not stop the growth: {size(pile.own_bytes_per_round)} a {unit} is in"
            " the stored tensors themselves. Store less, such as a mean, or empty the collection"
            " now and then."
        )
    holder_name = names[0] if names else "its holder"
    result.picture = piles.pile(pile.graph, rounds, unit, holder_name, origin)
    _add_undescribed_nodes(result.picture, total - len(pile.inner_nodes))
    result.growth = _growth(added)
    result.growth_unit = unit
    return result


def _why(pile: HeldGraphs, rounds: int, nodes_per_round: int) -> str:
    added = count(nodes_per_round, "node")
    if pile.all_bytes_per_round:
        added += f" and {size(pile.all_bytes_per_round)} of tensors"
    if pile.unused:
        added += ", and no backward() has used them"
    duration = count(rounds, _unit(pile))
    return f"A tensor holds its whole graph. Over {duration}, each has added {added}."


def _add_undescribed_nodes(picture: Picture, nodes: int) -> None:
    """The nodes that the snapshot left out go in the largest box, that of the middle rounds."""
    if nodes > 0:
        box = max(picture.boxes, key=lambda box: box.nodes)
        box.saved_bytes += round(box.saved_bytes * nodes / box.nodes)
        box.nodes += nodes


def _growth(added: dict[int, int]) -> list[tuple[int, int]]:
    points = list(zip(added, accumulate(added.values()), strict=True))
    stride = len(points) // _MOST_PLOTTED_POINTS + 1
    return [*points[:-1:stride], points[-1]]


def _in_variable(pile: HeldGraphs, history: History, last_call: Call | None) -> Finding:
    collection = pile.holders[0].collection() if pile.is_collection else None
    holder = collection or pile.holders[0]
    value = _value(pile, holder)
    seen_store = history.stores.get(collection.variable) if collection else None
    if seen_store:
        origin, edits = _observed_store(pile, value, seen_store)
    else:
        origin, edits = _inferred_store(pile, value)
    value.name = naming.as_written(holder, [(origin,)] if origin else [])

    no_grad_fix = _update_without_grad(pile, value)
    if not pile.is_collection and pile.is_in_loss and last_call:
        fix = _detach_between_steps(value, last_call)
    else:
        fix = no_grad_fix or _store_detached(pile, value, origin, edits)
    message = f"`{value.name}` keeps the graph of every {_unit(pile)}"
    names = list(dict.fromkeys([value.name, holder.variable]))
    result = _finding(pile, message, names, origin, fix)
    if collection and not seen_store:
        result.evidence = "inferred"
    if no_grad_fix:
        result.avoid = (
            "detach() on the tensor that is written to: the next write gives it a graph again."
        )
    elif pile.unused:
        summary = "Compute them under torch.no_grad()."
        result.fixes.append(Fix("release", summary, "No graph is then built at all."))
        result.avoid = (
            "model.eval() alone: it changes dropout and batch norm, and does not switch autograd"
            " off."
        )
    else:
        result.avoid = "clone(), cpu() or empty_cache(): a copy has the same graph."
    return result


def _value(pile: HeldGraphs, holder: Holder) -> Value:
    """The leaking variable, as the edits need it. It is named once its store is known."""
    items = as_containers(pile.holders[0].parts[holder.depth :])
    variable = Holder(holder.root, holder.parts[: holder.depth] + items, holder.frame)
    value = Value("", holder.identifier, pile.newest.stack, holders=[variable])
    users = [] if pile.is_collection else _users_of_previous_value(pile)
    if users:
        value.used = max(users, key=lambda node: node.sequence).stack
    return value


def _inferred_store(pile: HeldGraphs, value: Value) -> tuple[Site | None, Edits]:
    """The line that made the tensors, and the edits that detach them at every store."""
    edits = detach_at_stores([value])
    making = {syntax.statement(node) for node in syntax.nodes_at(value.made)}
    for store in stores.stores_of(value):
        if store in making:
            return syntax.site_of(store), edits
    return pile.newest.site, edits


def _observed_store(pile: HeldGraphs, value: Value, site: Site) -> tuple[Site | None, Edits]:
    """The line that was seen to store the tensors, and the edits that detach them there."""
    store = fills.store_at(site)
    if store is None:
        return site, []
    layouts = []
    for holder in pile.holders:
        collection = holder.collection()
        if collection:
            layouts.append(as_containers(holder.parts[len(collection.parts) :]))
    if store in stores.stores_of(value):
        is_record_built_here = isinstance(syntax.stored_value(store), ast.Call) and layouts[0]
        if is_record_built_here:
            return syntax.site_of(store), stores.in_store(store, value)
    return syntax.site_of(store), fills.detach_items(store, layouts)


def _is_in_a_loss(pile: HeldGraphs) -> bool:
    line = pile.newest.stack
    return any(node.ran_in for node in pile.inner_nodes if node.stack == line)


def _detach_between_steps(value: Value, call: Call) -> Fix:
    drop_retain = calls.drop_retain(calls.call_at(call.stack))
    alternatives = detach.between_steps([value], call.stack)
    summary = f"Detach `{value.name}` between steps."
    if drop_retain:
        summary = f"Detach `{value.name}` between steps, and remove retain_graph=True."
        with_drop: list[Edits] = [[*edits, drop_retain] for edits in alternatives]
        alternatives = [*with_drop, *alternatives]
    effect = "Gradients then stop at the start of each step."
    return Fix("detach", summary, effect, intents.patches(*alternatives), changes="later-steps")


def _update_without_grad(pile: HeldGraphs, value: Value) -> Fix | None:
    if pile.is_collection or _is_in_a_loss(pile):
        return None
    patches = intents.patches(contexts.no_grad_around_update(pile.newest.stack))
    if not patches:
        return None
    summary = f"Update `{value.name}` under torch.no_grad()."
    return Fix("detach", summary, _NO_CHANGE, patches, changes="nothing")


def _store_detached(pile: HeldGraphs, value: Value, origin: Site | None, at_store: Edits) -> Fix:
    names = naming.assigned_names(pile.newest.stack)
    alternatives = fills.for_mixed_callers(origin, names)
    if fills.has_other_callers(origin, names):
        alternatives.append(at_store)  # last: another caller may pass a number, with no detach()
    else:
        alternatives.insert(0, at_store)
    if not _is_in_a_loss(pile):
        alternatives.append(detach.where_made(value))
    summary = f"Store the values in `{value.name}` without their graph."
    return Fix("detach", summary, _NO_CHANGE, intents.patches(*alternatives), changes="nothing")


def _in_gradients(pile: HeldGraphs, history: History, call: Call) -> Finding:
    zeroings = []
    for write in history.traced(Write):
        if write.op == "zero_" and write.stack:
            zeroings.append(write.stack[0])
    clearing = release.gradient_clearing(zeroings)
    names = [syntax.text(gradient) for _, gradient in clearing]
    names = list(dict.fromkeys([*names, ".grad"]))
    summary = "Set .grad to None after each step."
    effect = (
        "Each step then starts from no gradient, and a derivative of .grad no longer includes"
        " earlier steps."
    )
    fix = Fix("release", summary, effect, release.gradients(clearing), changes="later-steps")
    message = f"`{names[0]}` keeps the graph of every backward(create_graph=True)"
    result = _finding(pile, message, names, innermost(call.stack), fix)
    result.avoid = "zero_() on .grad or its .data: the values go, and the history stays."
    return result


def _in_context(pile: HeldGraphs) -> Finding:
    """For a custom Function that stores its own outputs on ctx."""
    forward = release.forward_at(pile.function) if pile.function else None
    summary = "Save outputs with ctx.save_for_backward()."
    fix = Fix("release", summary, _NO_CHANGE, changes="nothing")
    store = None
    if forward:
        store = release.context_store(forward, pile.on_context)
        fix.patches = release.save_for_backward(forward, pile.on_context)
    names = [f"{release.context_name(forward)}.{name}" for name in pile.on_context]
    message = (
        f"`{names[0]}` is an output of its own Function, a cycle that keeps each graph past its"
        " step"
    )
    origin = syntax.site_of(store) if store else pile.newest.site
    result = _finding(pile, message, names, origin, fix)
    if store:
        result.evidence = "inferred"
    return result


def _unheld(pile: HeldGraphs) -> Finding:
    if pile.has_hook:
        summary = (
            "Keep the hook from referring to its own tensor, or remove it with the handle that it"
            " returned."
        )
        fix = Fix("release", summary, _NO_CHANGE)
    else:
        fix = Fix("detach", "Detach it wherever it is handed on to be stored.", _NO_CHANGE)
    names = naming.assigned_names(pile.newest.stack)
    message = f"{quoted(names)} of every step stays alive, with its graph"
    result = _finding(pile, message, names, pile.newest.site, fix)
    result.notes.append(
        "No variable of yours was found to lead to it: a library, a hook or a cycle may hold it."
    )
    return result
