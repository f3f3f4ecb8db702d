"""The words and edits for a loss that has no graph, and for an input that is not in it."""

import ast
from dataclasses import replace

from gradsan.fix.edits import contexts, inputs, intents, leaves, reset
from gradsan.kinds.common import cuts
from gradsan.kinds.common.story import call_event, untraced
from gradsan.kinds.no_graph import deciding
from gradsan.kinds.no_graph.deciding import AllFrozen, Cause, FilledCache, GradModeStillOff
from gradsan.model.events import Cut, GradModeOff, Zero
from gradsan.model.failures import Detached, UnusedInput
from gradsan.model.finding import Finding, Fix
from gradsan.model.picture import Picture
from gradsan.model.scene import Scene
from gradsan.model.site import Site, Stack, innermost
from gradsan.model.words import quoted
from gradsan.report.pictures import gaps
from gradsan.source import files, naming, syntax
from gradsan.source.excerpts import event

_CHECK_THE_LOSS = (
    "Check that the loss is computed from the model's output, and that its weights require grad."
)


def without_graph(scene: Scene, failure: Detached, cause: Cause) -> Finding:
    loss = naming.differentiated(scene.call.stack)
    names = [syntax.text(loss)] if isinstance(loss, ast.Name | ast.Attribute) else []
    problem = f"{quoted(names, 'the loss')} has no graph"
    match cause:
        case GradModeOff():
            result = _left_switched_off(scene, cause, problem, names)
        case GradModeStillOff():
            result = _inside_no_grad(scene, cause.cut, problem, names)
        case FilledCache():
            result = _from_cache(scene, cause, problem, names)
        case Zero():
            result = _from_zero(scene, cause, problem, names)
        case Cut():
            at_cut = cuts.names(cause)
            names = names + at_cut if cause.reason == "frozen" else at_cut + names
            result = _from_cut(scene, cause, problem, names)
            result.evidence = "observed" if cause in failure.cuts else "inferred"
        case AllFrozen():
            message = f"{problem}: no parameter of any optimizer requires grad"
            result = _finding(scene, message, names, _CHECK_THE_LOSS)
        case _:
            result = _unexplained(scene, failure, problem, names)
    result.avoid = (
        "requires_grad_() on the loss: the error would go, and no weight would be trained."
    )
    if result.origin is None or result.evidence == "inferred":
        result.notes += untraced(scene.call, "the place where the graph was lost")
    return result


def _left_switched_off(
    scene: Scene, switch: GradModeOff, problem: str, names: list[str]
) -> Finding:
    message = f"{problem}: grad mode was switched off, and still is"
    remedy = (
        "Switch it off only for the code that needs that, in a `with torch.no_grad():` block that"
        " ends before."
    )
    result = _finding(scene, message, names, remedy, "grad off", innermost(switch.stack))
    result.picture = _picture_of_gap(scene, switch.stack, "grad mode off")
    edits = contexts.switch_off_for_one_function(files.node_at(result.origin))
    result.fixes[0].patches = intents.patches(edits)
    return result


def _inside_no_grad(scene: Scene, cut: Cut | None, problem: str, names: list[str]) -> Finding:
    message = f"{problem}: it is computed with grad mode off"
    remedy = (
        "Move the forward pass and this call out of no_grad, or wrap them in"
        " `with torch.enable_grad():`."
    )
    if cut is None:
        return _finding(scene, message, names, remedy)
    result = _finding(scene, message, names, remedy, "grad off", innermost(cut.stack))
    result.picture = _picture_of_cut(scene, cut, "grad mode off")
    result.fixes[0].patches = cuts.reconnections(cut)
    return result


def _from_cache(scene: Scene, cache: FilledCache, problem: str, names: list[str]) -> Finding:
    cut = cache.cut
    holder = cache.value.holder
    name = naming.as_written(holder, [cache.value.made, cut.stack])
    filled = cache.value.made or cut.stack
    message = (
        f"{problem}: it is computed from `{name}`, which was filled with grad mode off and then"
        " kept"
    )
    remedy = f"Empty `{name}` before training goes on, or do not fill it while grad mode is off."
    result = _finding(scene, message, [name, *names], remedy, "filled", innermost(filled))
    if cut.switch and cut.switch.stack:
        result.events.insert(0, event("grad off", cut.switch.stack[0]))
    result.picture = _picture_of_cut(scene, replace(cut, stack=filled), name)
    fix = result.fixes[0]
    fix.kind = "reset"
    fix.effect = "The next step then computes it with a graph."
    fix.patches = intents.patches(reset.empty_cache(holder, cut.stack))
    return result


def _from_zero(scene: Scene, zero: Zero, problem: str, names: list[str]) -> Finding:
    message = f"{problem}: in this step a constant zero stands in for it"
    remedy = (
        "Skip the step when there is nothing to train on, or make the zero from the output:"
        " `output.sum() * 0`."
    )
    names = naming.assigned_names(zero.stack) + names
    result = _finding(scene, message, names, remedy, "made", innermost(zero.stack))
    result.evidence = "inferred"
    result.picture = _picture_of_gap(scene, zero.stack, "a constant zero")
    result.fixes[0].effect = "Such a step then adds nothing to the gradients."
    # Other ranks and a GradScaler would wait for gradients. In a first step, the edit could hide
    # another fault.
    if scene.history.replicas or scene.call.is_scaled or scene.call.step <= 1:
        return result
    summary = "If such a step is meant to train nothing, make this zero with requires_grad=True."
    effect = "backward() then fills no gradient in that step, and the other steps are as before."
    patches = intents.patches([leaves.zero_with_grad(files.node_at(result.origin))])
    result.fixes.append(Fix("reconnect", summary, effect, patches, changes="nothing"))
    return result


def _unexplained(scene: Scene, failure: Detached, problem: str, names: list[str]) -> Finding:
    message = f"{problem}: nothing that requires grad was seen to go into it"
    result = _finding(scene, message, names, _CHECK_THE_LOSS)
    for value in failure.kept:
        if value.made:
            result.notes.append(
                f"`{value.holder.variable}`, made at {value.made[0]}, had a graph in earlier steps"
                " and has none now. If it is a cache, an evaluation under no_grad may have filled"
                " it."
            )
            break
    return result


def unused_input(scene: Scene, failure: UnusedInput) -> Finding:
    names = _input_names(scene, failure)
    if failure.requires_grad:
        result = _input_outside_graph(scene, failure, names)
    else:
        result = _input_without_grad(scene, failure, names)
    result.fixes[0].effect = "The gradient then exists."
    if result.picture is None:
        name = result.names[0] if result.names else "the input"
        result.picture = gaps.unused_input(scene, name, result.origin, failure.leaves)
    result.avoid = (
        "allow_unused=True, unless it really has no part in the output: the gradient would be None."
    )
    if result.origin is None:
        result.notes += untraced(scene.call, "the place where the graph was lost")
    return result


def _input_names(scene: Scene, failure: UnusedInput) -> list[str]:
    stack = scene.call.stack
    if not failure.holders and not failure.made:  # it is made in the arguments of grad()
        arguments = getattr(files.node_at(innermost(stack)), "args", [])
        return list(map(syntax.text, arguments[1:2]))
    held = [naming.as_written(holder, [stack]) for holder in failure.holders]
    return naming.assigned_names(failure.made) + held


def _input_without_grad(scene: Scene, failure: UnusedInput, names: list[str]) -> Finding:
    name = quoted(names, "an input of grad()")
    problem = f"{name} does not require grad"
    remedy = f"Call requires_grad_() on {name} before the forward pass."
    if failure.cuts:
        result = _from_cut(scene, failure.cuts[0], problem, names)
        result.fixes[0].summary = remedy
    else:
        result = _finding(scene, problem, names, remedy, "made", _last_assignment(scene, failure))
        if result.origin:
            result.evidence = "inferred"
    result.fixes[0].patches = intents.patches([leaves.require_grad(files.node_at(result.origin))])
    return result


def _input_outside_graph(scene: Scene, failure: UnusedInput, names: list[str]) -> Finding:
    name = quoted(names, "an input of grad()")
    problem = f"the output does not depend on {name}"
    cut = deciding.cut_of_input(scene, failure)
    if cut:
        return _from_cut(scene, cut, problem, names[:1] + cuts.names(cut))
    if failure.made:
        message = f"{problem}, which was made beside or after it"
        remedy = (
            f"Make {name} first and compute the output from it, or differentiate with respect to"
            " the tensor that went into the forward pass and take the part that you need."
        )
        result = _finding(scene, message, names, remedy, "made", failure.made[0])
        edits = inputs.by_the_whole(scene.call.stack, files.node_at(result.origin))
    else:
        remedy = f"Compute the output from this very tensor, after {name} requires grad."
        site = deciding.where_grad_was_required(scene, failure)
        result = _finding(scene, problem, names, remedy, "made", site)
        edits = inputs.flag_first(files.node_at(site))
    result.fixes[0].patches = intents.patches(edits)
    return result


def _last_assignment(scene: Scene, failure: UnusedInput) -> Site | None:
    """Finds in the source where the input was set: a tensor without a graph leaves no event."""
    identifiers = {holder.identifier for holder in failure.holders}
    for call in reversed(syntax.nodes_at(scene.call.stack)):
        for store in _statements_before(call):
            if any(syntax.stores_into(store, identifier) for identifier in identifiers):
                return syntax.site_of(syntax.stored_value(store) or store)
    return None


def _statements_before(node: ast.AST) -> list[ast.AST]:
    """The statements that must have run before the node, the latest first."""
    statements: list[ast.AST] = []
    for around in (node, *syntax.enclosing(node)):
        if isinstance(around, ast.stmt):
            body = syntax.block(around)
            statements += reversed(body[: body.index(around)])
            statements.append(syntax.parent(around) or around)
    return statements


def _finding(
    scene: Scene,
    message: str,
    names: list[str],
    remedy: str,
    label: str = "",
    origin: Site | None = None,
) -> Finding:
    """`label` says what happened at `origin`."""
    names = list(dict.fromkeys(names))
    result = Finding("no-graph", message, "error", names, origin, innermost(scene.call.stack))
    if origin:
        result.events.append(event(label, origin, point=True))
    result.events.append(call_event("failed", scene))
    effect = "Gradient then flows from the loss back to the weights."
    result.fixes = [Fix("reconnect", remedy, effect, changes="gradients")]
    result.why = (
        "backward() and grad() follow the graph that the forward pass recorded, and it does not"
        " lead there."
    )
    return result


def _from_cut(scene: Scene, cut: Cut, problem: str, names: list[str]) -> Finding:
    result = _finding(scene, f"{problem}: {cuts.sentence(cut)}", names, cuts.remedy(cut))
    result.origin = innermost(cut.stack)
    result.events = cuts.events(cut) + result.events
    result.picture = _picture_of_cut(scene, cut, cuts.spelled(cut))
    result.fixes[0].patches = cuts.reconnections(cut)
    return result


def _picture_of_cut(scene: Scene, cut: Cut, label: str) -> Picture:
    return gaps.at_cut(scene, cut, label, "finds no way back, and FAILS", fails=True)


def _picture_of_gap(scene: Scene, stack: Stack, label: str) -> Picture | None:
    if not scene.owners:
        return None
    return gaps.without_graph(scene, innermost(stack), label)
