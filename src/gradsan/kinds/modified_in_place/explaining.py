"""The words and edits for a saved tensor that was overwritten."""

import ast

from gradsan.fix.edits import in_place, intents, updates
from gradsan.kinds.common.reuse.explaining import NamedReuse
from gradsan.kinds.common.story import MOST_NAMES, call_event, reached_from, untraced
from gradsan.kinds.modified_in_place import deciding, retained
from gradsan.kinds.modified_in_place.deciding import ModifiedSave, Writer
from gradsan.model.events import Call, Update
from gradsan.model.finding import Event, Finding, Fix, Patch
from gradsan.model.graph import Save
from gradsan.model.scene import Scene
from gradsan.model.site import Stack, innermost
from gradsan.model.words import dimensions, quoted
from gradsan.report.pictures import faults
from gradsan.source import effects, files, naming, syntax
from gradsan.source.excerpts import event

_KIND = "modified-in-place"
_AVOID_DATA = (
    "writing through .data: the error would go, and the gradient would be computed from the new"
    " values."
)


def finding(modified: ModifiedSave) -> Finding:
    scene = modified.scene
    saver = modified.saver
    writer = deciding.writer(modified)
    write = None if writer.update else files.node_at(writer.site)
    names = _names(modified, write)
    tensor = quoted(names, f"a tensor of shape {dimensions(modified.save.shape)}")
    verb = "changed by an optimizer step" if writer.update else "overwritten"
    message = f"{tensor} was {verb} after {saver.op} had saved it for backward"
    result = Finding(_KIND, message, "error", names, writer.site, innermost(scene.call.stack))
    if writer.site:
        result.evidence = "observed" if writer.is_observed else "inferred"
    saves = f"{saver.op} saves {_role(modified.save)}"
    result.events = [
        event("saved", saver.site, saver.step, saves, point=True),
        _write_event(scene, writer),
        call_event("failed", scene),
    ]
    result.why = (
        "The graph keeps no copy of what it saves, and the gradient needs the values of the forward"
        " pass."
    )
    result.avoid = _AVOID_DATA
    result.picture = faults.overwritten(scene, saver, tensor.replace("`", ""), writer.site)
    if modified.failure.module_note:
        result.notes.append(modified.failure.module_note)
    if not writer.is_observed:
        result.notes += untraced(scene.call, "the write")
    if deciding.is_early_update(modified):
        result.fixes = _reordering_fixes(modified, writer)
    else:
        result.fixes = _out_of_place_fixes(modified, write, writer)
    reuse = deciding.retained_graph(modified)
    if reuse:
        retained.reword(result, NamedReuse(reuse))
    return result


def unlocated(scene: Scene) -> Finding:
    """For a failed node that does not show its saves."""
    message = "a saved tensor was overwritten, in a node whose saves cannot be looked at"
    result = Finding(_KIND, message, "error", trigger=innermost(scene.call.stack))
    result.events = [call_event("failed", scene)]
    result.avoid = _AVOID_DATA
    summary = "Look for two writes into slices of one tensor, and clone() it between them."
    result.fixes = [Fix("out-of-place", summary)]
    return result


def _role(save: Save) -> str:
    name = save.name.rstrip("0123456789")
    return f"its {name}" if name in ("result", "weight") else "it"


def _write_event(scene: Scene, writer: Writer) -> Event:
    update = writer.update
    if update is None:
        remark = "" if writer.grad_mode else "with grad mode off"
        return event("overwritten", writer.site, remark=remark, point=True)
    # An update is known by its line alone, so one in a helper is placed by the call before it.
    remark = ""
    call = _call_before(scene, update)
    if call and reached_from(scene, call):
        remark = f"after the {call.api} {reached_from(scene, call)}"
    return event("overwritten", update.site, update.step, remark)


def _call_before(scene: Scene, update: Update) -> Call | None:
    for call in reversed(scene.history.calls):
        if call.index < update.before:
            return call
    return None


def _names(modified: ModifiedSave, write: ast.AST | None) -> list[str]:
    lines = [modified.saver.stack]
    at_write = []
    if write:
        lines.append((syntax.site_of(write),))
        target = effects.written_by(write)
        variable = effects.base(target) if target else None
        if isinstance(variable, ast.Name | ast.Attribute):
            at_write.append(naming.spelling(variable))
    held = [naming.as_written(holder, lines) for holder in modified.failure.holders]
    if modified.save.is_parameter:
        names = held + at_write
    else:
        names = at_write + held + list(map(naming.spelling, _assigned_to(modified)))
    return list(dict.fromkeys(names))[:MOST_NAMES]


def _assigned_to(modified: ModifiedSave) -> list[ast.expr]:
    """The targets of the statements that may have made the saved tensor."""
    targets = []
    for node in deciding.makers(modified):
        if not node.leaf:
            targets += naming.assigned(node.stack)
    return targets


def _reordering_fixes(modified: ModifiedSave, writer: Writer) -> list[Fix]:
    """For a weight that was updated between the forward pass and its backward call."""
    scene = modified.scene
    call_before = _call_before(scene, writer.update) if writer.update else None
    earlier_backward = call_before.stack if call_before else ()
    step_later = updates.step_after(writer.site, earlier_backward, scene.call.stack)

    # An update has no stack of its own. In a helper it shares the callers of the call before it.
    update_site = writer.update.site if writer.update else writer.site
    update_stack: Stack = earlier_backward[1:]
    if update_site:
        update_stack = (update_site, *update_stack)
    compute_later = updates.compute_after(modified.saver.stack, update_stack)

    reorder = Fix(
        "reorder",
        "Call this backward() before the weights are updated.",
        "Each gradient is then taken at the weights that its loss was computed with.",
        intents.patches(step_later),
        changes="nothing",
    )
    recompute = Fix(
        "recompute",
        "Compute this loss after the update, so that it uses the new weights.",
        "Its gradient is then taken at those.",
        intents.patches(compute_later),
        rival=True,
        changes="gradients",
    )
    return [reorder, recompute]


def _out_of_place_fixes(modified: ModifiedSave, write: ast.AST | None, writer: Writer) -> list[Fix]:
    fixes = [_out_of_place(modified, write, grad_mode=writer.grad_mode)]
    if not deciding.makers(modified):
        # A tensor without a graph may be a buffer, whose other users count on the write.
        copy = _copy_for_saver(modified)
        if copy.patches and copy not in fixes:
            fixes.append(copy)
    return fixes


def _out_of_place(modified: ModifiedSave, write: ast.AST | None, *, grad_mode: bool) -> Fix:
    is_in_place_op = write is not None and effects.written_by(write) is not None
    rewritten = None
    if write and is_in_place_op:
        rewritten = in_place.out_of_place(write, grad_mode=grad_mode)
        if rewritten is None:
            if modified.save.name.startswith("result"):
                return _clone_result(modified)
            return _copy_for_saver(modified)
    if modified.failure.module_note:
        return _copy_for_saver(modified)
    if write and not is_in_place_op:
        summary = "A layer in this call writes into its input: build it with inplace=False."
        return _one_more_tensor(summary, intents.patches(*in_place.layers_out_of_place()))
    summary = "Make a new tensor instead of writing into the old one."
    return _one_more_tensor(summary, intents.patches([rewritten]))


def _clone_result(modified: ModifiedSave) -> Fix:
    saver = modified.saver
    summary = f"Call clone() on the result of {saver.op}, and write into the copy."
    edit = in_place.clone_result(files.node_at(saver.site))
    return _one_more_tensor(summary, intents.patches([edit]))


def _copy_for_saver(modified: ModifiedSave) -> Fix:
    saver = modified.saver
    identifiers = {holder.identifier for holder in modified.failure.holders}
    identifiers.update(map(syntax.identifier, _assigned_to(modified)))
    edit = in_place.clone_at(files.node_at(saver.site), identifiers)
    return _one_more_tensor(f"Give {saver.op} a copy of its own.", intents.patches([edit]))


def _one_more_tensor(summary: str, patches: list[Patch]) -> Fix:
    effect = "The values and the gradients are those that were meant; it costs one more tensor."
    return Fix("out-of-place", summary, effect, patches, changes="nothing")
