"""The words and edits for a loss that has no graph, and for an input that is not in it."""

import ast
from dataclasses import replace

from gradsan.fix.edits import contexts, inputs, intents, leaves, reset
from gradsan.kinds.common import cuts
from gradsan.kinds.common.story import call_event, untraced
from gradsan.kinds.no_graph import deciding
from gradsan.kinds.no_graph.deciding import AllFrozen, Cause, FilledCache, GradModeStillOff
from gradsan.model.events import Cut, GradModeOff, RequiresGrad, Zero
from gradsan.model.failures import Detached, UnusedInput
from gradsan.model.finding import Finding, Fix, Patch
from gradsan.model.picture import Picture
from gradsan.model.scene import Scene
from gradsan.model.site import Site, Stack, innermost
from gradsan.model.words import quoted
from gradsan.report.pictures import gaps
from gradsan.source import files, naming, syntax
from gradsan.source.excerpts import event


def without_graph(scene: Scene, failure: Detached, cause: Cause) -> Finding:
    result = _without_graph(scene, failure, cause)
    result.avoid = (
        "requires_grad_() on the loss: the error would go, and no weight would be trained."
    )
    if result.origin is None or result.evidence == "inferred":
        result.notes += untraced(scene.call, "the place where the graph was lost")
    return result


def unused_input(scene: Scene, failure: UnusedInput) -> Finding:
    result = _unused_input(scene, failure)
    result.fixes[0].effect = "The gradient then exists."
    name = next(iter(result.names), "the input")
    result.picture = result.picture or gaps.unused_input(scene, name, result.origin, failure.leaves)
    result.avoid = (
        "allow_unused=True, unless it really has no part in the output: the gradient would be None."
    )
    if result.origin is None:
        result.notes += untraced(scene.call, "the place where the graph was lost")
    return result


def _finding(
    scene: Scene,
    message: str,
    names: list[str],
    remedy: str,
    label: str = "",
    site: Site | None = None,
) -> Finding:
    result = Finding(
        "no-graph", message, "error", list(dict.fromkeys(names)), site, innermost(scene.call.stack)
    )
    result.events = [
        *([event(label, site, point=True)] if site else []),
        call_event("failed", scene),
    ]
    result.fixes = [
        Fix(
            "reconnect",
            remedy,
            "Gradient then flows from the loss back to the weights.",
            changes="gradients",
        )
    ]
    result.why = "backward() and grad() follow the graph that the forward pass recorded, and it does not lead there."
    return result


def _from_cut(scene: Scene, cut: Cut, lost: str, names: list[str]) -> Finding:
    result = _finding(
        scene, f"{lost}: {cuts.sentence(cut)}", names, cuts.remedy(cut), "cut", innermost(cut.stack)
    )
    result.events[:-1] = cuts.events(cut)
    result.picture = gaps.at_cut(
        scene, cut, cuts.spelled(cut), "finds no way back, and FAILS", fails=True
    )
    return _edited(result, cuts.reconnections(cut))


def _edited(finding: Finding, patches: list[Patch]) -> Finding:
    finding.fixes[0].patches = patches
    return finding


def _without_graph(scene: Scene, failure: Detached, cause: Cause) -> Finding:
    loss = naming.differentiated(scene.call.stack)
    names = [syntax.text(loss)] if isinstance(loss, ast.Name | ast.Attribute) else []
    lost = f"{quoted(names, 'the loss')} has no graph"
    if isinstance(cause, GradModeOff):
        remedy = "Switch it off only for the code that needs that, in a `with torch.no_grad():` block that ends before."
        message = f"{lost}: grad mode was switched off, and still is"
        result = _finding(scene, message, names, remedy, "grad off", innermost(cause.stack))
        result.picture = _gap_at(scene, cause.stack, "grad mode off")
        return _edited(
            result,
            intents.patches(contexts.switch_off_for_one_function(files.node_at(result.origin))),
        )
    if isinstance(cause, GradModeStillOff):
        return _with_grad_mode_off(scene, cause.cut, lost, names)
    if isinstance(cause, FilledCache):
        return _from_cache(scene, cause, lost, names)
    if isinstance(cause, Zero):
        return _from_zero(scene, cause, lost, names)
    if isinstance(cause, Cut):
        own = cuts.names(cause)
        result = _from_cut(
            scene, cause, lost, names + own if cause.reason == "frozen" else own + names
        )
        result.evidence = "observed" if cause in failure.cuts else "inferred"
        return result
    remedy = "Check that the loss is computed from the model's output, and that its weights require grad."
    if isinstance(cause, AllFrozen):
        return _finding(
            scene, f"{lost}: no parameter of any optimizer requires grad", names, remedy
        )
    result = _finding(
        scene, f"{lost}: nothing that requires grad was seen to go into it", names, remedy
    )
    if value := next((value for value in failure.kept if value.made), None):
        result.notes.append(
            f"`{value.holder.variable}`, made at {value.made[0]}, had a graph in earlier steps and has none now. If it"
            " is a cache, an evaluation under no_grad may have filled it."
        )
    return result


def _with_grad_mode_off(scene: Scene, cut: Cut | None, lost: str, names: list[str]) -> Finding:
    remedy = "Move the forward pass and this call out of no_grad, or wrap them in `with torch.enable_grad():`."
    site = innermost(cut.stack) if cut else None
    result = _finding(
        scene, f"{lost}: it is computed with grad mode off", names, remedy, "grad off", site
    )
    if cut:
        result.picture = gaps.at_cut(
            scene, cut, "grad mode off", "finds no way back, and FAILS", fails=True
        )
        result.fixes[0].patches = cuts.reconnections(cut)
    return result


def _from_cache(scene: Scene, cache: FilledCache, lost: str, names: list[str]) -> Finding:
    cut, made = cache.cut, cache.value.made
    name = naming.as_written(cache.value.holder, [made, cut.stack])
    switch = innermost(cut.switch.stack) if cut.switch else None
    filled = innermost(made or cut.stack)
    message = (
        f"{lost}: it is computed from `{name}`, which was filled with grad mode off and then kept"
    )
    result = _finding(scene, message, [name, *names], "", "filled", filled)
    if switch:
        result.events.insert(0, event("grad off", switch))
    at_the_cache = replace(cut, stack=made or cut.stack)
    result.picture = gaps.at_cut(
        scene, at_the_cache, name, "finds no way back, and FAILS", fails=True
    )
    summary = f"Empty `{name}` before training goes on, or do not fill it while grad mode is off."
    patches = intents.patches(reset.empty_cache(cache.value.holder, cut.stack))
    result.fixes = [
        Fix(
            "reset",
            summary,
            "The next step then computes it with a graph.",
            patches,
            changes="gradients",
        )
    ]
    return result


def _from_zero(scene: Scene, zero: Zero, lost: str, names: list[str]) -> Finding:
    remedy = "Skip the step when there is nothing to train on, or make the zero from the output: `output.sum() * 0`."
    message = f"{lost}: in this step a constant zero stands in for it"
    names = naming.assigned_names(zero.stack) + names
    result = _finding(scene, message, names, remedy, "made", innermost(zero.stack))
    result.fixes[0].effect = "Such a step then adds nothing to the gradients."
    # Other ranks would wait for gradients, and so would a scaler. In a first step the edit could hide another fault.
    if scene.call.step > 1 and not (scene.history.replicas or scene.call.is_scaled):
        summary = (
            "If such a step is meant to train nothing, make this zero with requires_grad=True."
        )
        patches = intents.patches([leaves.zero_with_grad(files.node_at(innermost(zero.stack)))])
        effect = (
            "backward() then fills no gradient in that step, and the other steps are as before."
        )
        result.fixes.append(Fix("reconnect", summary, effect, patches, changes="nothing"))
    result.evidence, result.picture = "inferred", _gap_at(scene, zero.stack, "a constant zero")
    return result


def _gap_at(scene: Scene, stack: Stack, what: str) -> Picture | None:
    if not scene.owners:
        return None
    return gaps.without_graph(scene, innermost(stack), what)


def _unused_input(scene: Scene, given: UnusedInput) -> Finding:
    stack, history = scene.call.stack, scene.history
    call = files.node_at(innermost(stack))
    asked = (
        [] if given.holders or given.made else getattr(call, "args", [])[1:2]
    )  # it is made in the call
    names = naming.assigned_names(given.made) + [
        naming.as_written(holder, [stack]) for holder in given.holders
    ]
    names += map(syntax.text, asked)
    name = quoted(names, "an input of grad()")
    lost = f"the output does not depend on {name}"
    flags = [flag for flag in history.traced(RequiresGrad) if flag.identity == given.identity]
    flag = (
        flags[-1] if flags and flags[-1].enabled == given.requires_grad and not given.made else None
    )
    if not given.requires_grad:
        remedy, lost = (
            f"Call requires_grad_() on {name} before the forward pass.",
            f"{name} does not require grad",
        )
        if given.cuts:
            result = _from_cut(scene, given.cuts[0], lost, names)
            result.fixes[0].summary = remedy
            return _edited(
                result, intents.patches([leaves.require_grad(files.node_at(result.origin))])
            )
        result = _finding(scene, lost, names, remedy, "made", _last_assignment(scene, given))
        result.evidence = result.origin and "inferred"
        return _edited(result, intents.patches([leaves.require_grad(files.node_at(result.origin))]))
    if cut := deciding.cut_of_input(scene, given):
        return _from_cut(scene, cut, lost, names[:1] + cuts.names(cut))
    if given.made:
        remedy = (
            f"Make {name} first and compute the output from it, or differentiate with respect to the tensor that"
            " went into the forward pass and take the part that you need."
        )
        result = _finding(
            scene,
            f"{lost}, which was made beside or after it",
            names,
            remedy,
            "made",
            given.made[0],
        )
        return _edited(
            result, intents.patches(inputs.by_the_whole(stack, files.node_at(result.origin)))
        )
    remedy = f"Compute the output from this very tensor, after {name} requires grad."
    result = _finding(scene, lost, names, remedy, "made", innermost(flag.stack) if flag else None)
    return _edited(result, intents.patches(inputs.flag_first(files.node_at(result.origin))))


def _last_assignment(scene: Scene, given: UnusedInput) -> Site | None:
    """Making a tensor without a graph leaves no event, so this is the last statement that must have set its name."""
    identifiers = {holder.identifier for holder in given.holders}
    for node in reversed(syntax.nodes_at(scene.call.stack)):
        for around in (one for one in (node, *syntax.enclosing(node)) if isinstance(one, ast.stmt)):
            body = syntax.block(around)
            for store in [*reversed(body[: body.index(around)]), syntax.parent(around) or around]:
                if any(syntax.stores_into(store, identifier) for identifier in identifiers):
                    return syntax.site_of(syntax.stored_value(store) or store)
    return None
