"""The words and edits for a saved tensor that was overwritten."""

import ast

from gradsan.fix.edits import calls, in_place, intents, updates
from gradsan.fix.edits.intents import Edits
from gradsan.kinds.carried_state import explaining as carried_state
from gradsan.kinds.common.reuse.explaining import NamedReuse
from gradsan.kinds.common.second_backward import deciding as second_backward
from gradsan.kinds.common.story import call_event, reached_from, untraced
from gradsan.kinds.computed_once import explaining as computed_once
from gradsan.kinds.modified_in_place import deciding
from gradsan.kinds.modified_in_place.deciding import Spoiled
from gradsan.kinds.shared_graph import deciding as purposes
from gradsan.kinds.shared_graph import explaining as shared_graph
from gradsan.model.events import Update
from gradsan.model.finding import Event, Finding, Fix
from gradsan.model.graph import Save
from gradsan.model.scene import Scene
from gradsan.model.site import Stack, innermost
from gradsan.model.words import dimensions, quoted
from gradsan.report.pictures import faults
from gradsan.source import effects, files, naming, syntax
from gradsan.source.excerpts import event

KIND = "modified-in-place"
_ONE_MORE = "The values and the gradients are those that were meant; it costs one more tensor."
_DATA = "writing through .data: the error would go, and the gradient would be computed from the new values."


def finding(found: Spoiled) -> Finding:
    scene, saver, note = found.scene, found.saver, found.failure.module_note
    update, traced = deciding.writers(found)
    seen = (
        update.site
        if update
        else innermost(traced.stack if traced else found.failure.recorded_write)
    )
    site = seen or deciding.likely_write(found)
    node = None if update else files.node_at(site)
    names = _names(found, node)
    tensor = quoted(names, f"a tensor of shape {dimensions(found.save.shape)}")
    verb = "changed by an optimizer step" if update else "overwritten"
    result = Finding(
        KIND,
        f"{tensor} was {verb} after {saver.op} had saved it for backward",
        "error",
        names,
        site,
    )
    result.trigger, result.evidence = (
        innermost(scene.call.stack),
        site and ("observed" if seen else "inferred"),
    )
    remark = "with grad mode off" if traced and not traced.grad_mode else ""
    result.events = [
        event("saved", saver.site, saver.step, f"{saver.op} saves {_role(found.save)}", point=True),
        _update_event(scene, update)
        if update
        else event("overwritten", site, remark=remark, point=True),
        call_event("failed", scene),
    ]
    result.why = "The graph keeps no copy of what it saves, and the gradient needs the values of the forward pass."
    result.avoid = _DATA
    result.picture = faults.overwritten(scene, saver, tensor.replace("`", ""), site)
    if note:
        result.notes.append(note)
    if not seen:
        result.notes += untraced(scene.call, "the write")
    if deciding.is_early_update(found):
        effect = "Each gradient is then taken at the weights that its loss was computed with."
        summary = "Compute this loss after the update, so that it uses the new weights."
        later = updates.step_after(site, _call_before(scene, update), scene.call.stack)
        again = updates.compute_after(
            saver.stack, _way_to(scene, update) if update else (site,) if site else ()
        )
        result.fixes = [
            Fix(
                "reorder",
                "Call this backward() before the weights are updated.",
                effect,
                intents.patches(later),
                changes="nothing",
            ),
            Fix(
                "recompute",
                summary,
                "Its gradient is then taken at those.",
                intents.patches(again),
                True,
                "gradients",
            ),
        ]
    else:
        result.fixes = [_out_of_place(found, node, grad_mode=traced is None or traced.grad_mode)]
        # A tensor without a graph may be a buffer, whose other users count on the write.
        if (
            not deciding.maker(found)
            and (copying := _copying(found)).patches
            and copying not in result.fixes
        ):
            result.fixes.append(copying)
    if reuse := deciding.retained_graph(found):
        _blame_retained_graph(NamedReuse(reuse), result)
    return result


def _call_before(scene: Scene, update: Update | None) -> Stack:
    earlier = [call for call in scene.history.calls if update and call.index < update.before]
    return earlier[-1].stack if earlier else ()


def _way_to(scene: Scene, update: Update) -> Stack:
    """Its line, and the callers of the backward call before it, which a helper shares with it."""
    return (*([update.site] if update.site else []), *_call_before(scene, update)[1:])


def _update_event(scene: Scene, update: Update) -> Event:
    """An update is known by its line alone, so one in a helper is placed by the call before it."""
    last = next(
        (call for call in reversed(scene.history.calls) if call.index < update.before), None
    )
    way = last and reached_from(scene, last)
    return event(
        "overwritten",
        update.site,
        update.step,
        f"after the {last.api} {way}" if last and way else "",
    )


def _role(save: Save) -> str:
    return {"result": "its result", "weight": "its weight"}.get(
        save.name.rstrip("0123456789"), "it"
    )


def unlocated(scene: Scene) -> Finding:
    """The node that failed does not show its saves."""
    result = Finding(
        KIND, "a saved tensor was overwritten, in a node whose saves cannot be looked at", "error"
    )
    result.trigger, result.events, result.avoid = (
        innermost(scene.call.stack),
        [call_event("failed", scene)],
        _DATA,
    )
    result.fixes = [
        Fix(
            "out-of-place",
            "Look for two writes into slices of one tensor, and clone() it between them.",
        )
    ]
    return result


def _identifiers(found: Spoiled) -> set[str]:
    made = [
        target
        for node in deciding.maker(found)
        if not node.leaf
        for target in naming.assigned(node.stack)
    ]
    return {holder.identifier for holder in found.failure.holders} | set(
        map(syntax.identifier, made)
    )


def _names(found: Spoiled, write: ast.AST | None) -> list[str]:
    target = effects.written_by(write) if write else None
    stacks = [found.saver.stack, *([(syntax.site_of(write),)] if write else [])]
    held = [naming.as_written(holder, stacks) for holder in found.failure.holders]
    written = effects.base(target) if target else None
    spelled = [naming.spelling(written)] if isinstance(written, ast.Name | ast.Attribute) else []
    made = [
        name
        for node in deciding.maker(found)
        if not node.leaf
        for name in naming.assigned_names(node.stack)
    ]
    return list(
        dict.fromkeys(held + spelled if found.save.is_parameter else spelled + held + made)
    )[:5]


def _copying(found: Spoiled) -> Fix:
    patches = intents.patches(
        [in_place.clone_at(files.node_at(found.saver.site), _identifiers(found))]
    )
    return Fix(
        "out-of-place",
        f"Give {found.saver.op} a copy of its own.",
        _ONE_MORE,
        patches,
        changes="nothing",
    )


def _out_of_place(found: Spoiled, write: ast.AST | None, *, grad_mode: bool) -> Fix:
    is_write = write is not None and effects.written_by(write) is not None
    made_anew = [in_place.out_of_place(write, grad_mode=grad_mode) if write and is_write else None]
    if is_write and None in made_anew and found.save.name.startswith("result"):
        return Fix(
            "out-of-place",
            f"Call clone() on the result of {found.saver.op}, and write into the copy.",
            _ONE_MORE,
            intents.patches([in_place.clone_result(files.node_at(found.saver.site))]),
            changes="nothing",
        )
    if found.failure.module_note or (is_write and None in made_anew):
        return _copying(found)
    summary = "Make a new tensor instead of writing into the old one."
    if write and not is_write:
        summary = "A layer in this call writes into its input: build it with inplace=False."
        patches = intents.patches(*in_place.layers_out_of_place())
        return Fix("out-of-place", summary, _ONE_MORE, patches, changes="nothing")
    return Fix("out-of-place", summary, _ONE_MORE, intents.patches(made_anew), changes="nothing")


def _blame_retained_graph(reuse: NamedReuse, result: Finding) -> None:
    cause = second_backward.cause(reuse.observed)
    carried = cause == "carried-state"
    values, names = reuse.values(carried=carried), reuse.aliases(carried=carried)
    result.events.insert(1, call_event("retained", reuse.scene, reuse.earlier))
    dropped = calls.drop_retain(calls.call_at(reuse.earlier.stack))
    if cause == "shared-graph":
        _mend_shared_graph(reuse, result, [dropped] if dropped else None)
        return
    result.fixes = (carried_state if carried else computed_once).fixes(
        reuse, values, [dropped] if dropped else None
    )
    for fix in result.fixes:
        fix.summary += " Then remove retain_graph=True."
    how = (
        "carries the graph of one step into the next"
        if carried
        else "is computed once and used by every step"
    )
    result.message = (
        f"{quoted(names)} {how}, and {quoted(result.names, 'what it saved')} has changed since"
    )
    result.names = names + result.names
    result.events.insert(0, event("made", reuse.frontier[0].site, point=True))
    result.why = f"retain_graph=True only turned one error into another. The cause is {cause}: an old graph runs again."


def _mend_shared_graph(reuse: NamedReuse, result: Finding, also: Edits | None) -> None:
    values, names = reuse.values(carried=False), reuse.aliases(carried=False)
    if purposes.has_shared_trunk(reuse.observed):
        # Each optimizer clears the trunk's gradients, so a step that was moved would follow the wrong loss.
        result.fixes = [shared_graph.recomputing(reuse, quoted(names, "the shared value"), also)]
        return
    detaching = shared_graph.detaching(reuse, values)
    if not detaching:
        return
    result.names = names + result.names
    reorder = result.fixes[0]
    if reorder.kind == "reorder" and purposes.second_may_train_both(reuse.observed):
        # retain_graph=True asks for the second gradient to pass through the first network.
        reorder.summary = "Move this step below the second backward()."
        reorder.effect += " The step then follows both losses."
        reorder.changes = "updates"
        for fix in detaching:
            fix.rival = True
        result.fixes[1:1] = detaching
    else:
        result.fixes = detaching + result.fixes
