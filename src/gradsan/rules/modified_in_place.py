"""modified-in-place: a tensor that the graph saved was overwritten before backward() needed it.

Many ops save an input or their result. PyTorch does not copy it, so a later write (`+=`, `x[i] = ...`,
a method ending in `_`, inplace=True, optimizer.step()) spoils it, also through a view or after detach().

The mistake:

    layer = nn.Linear(2, 2)
    hidden = layer(torch.randn(3, 2)).sigmoid()
    hidden += 1
    hidden.sum().backward()

The fix makes a new tensor, and leaves the gradients as they were meant:

    layer = nn.Linear(2, 2)
    hidden = layer(torch.randn(3, 2)).sigmoid()
    hidden = hidden + 1
    hidden.sum().backward()

If an optimizer wrote it, call every backward() before the first step(), or compute the second loss
after it. If the graph is one that retain_graph=True kept from an earlier step, that is the cause:
see carried-state and computed-once. Writing through .data hides the error and gives wrong gradients.

Not reported, because a linear layer does not save its result:

    layer = nn.Linear(2, 2)
    hidden = layer(torch.randn(3, 2))
    hidden += 1
    hidden.sum().backward()
"""

import ast
from dataclasses import dataclass, field

from gradsan.edits import calls, in_place, text
from gradsan.model.finding import Event, Finding, Fix
from gradsan.model.graph import VIEW_OPS, Node, Save
from gradsan.model.history import Call, Update
from gradsan.model.holder import Holder
from gradsan.model.scene import Scene
from gradsan.model.site import Site, Stack, innermost
from gradsan.model.words import dimensions, quoted
from gradsan.pictures import faults
from gradsan.rules import carried_state, computed_once, second_backward, shared_graph
from gradsan.rules.reuse import Reuse, call_event, reached_from
from gradsan.source import files, naming, syntax, writes
from gradsan.source.excerpts import event

KIND = "modified-in-place"
_DATA = "writing through .data: the error would go, and the gradient would be computed from the new values."


@dataclass
class Overwrite:
    scene: Scene
    saver: Node
    save: Save
    holders: list[Holder] = field(default_factory=list)
    """The variables that share the tensor's memory."""
    optimizers: frozenset[int] = frozenset()
    recorded_write: Stack = ()
    """The first write after the save that made a node, if a variable leads to it."""
    module_note: str = ""
    """Set if the tensor belongs to a layer that is known to write to it."""


def finding(found: Overwrite) -> Finding:
    scene, saver = found.scene, found.saver
    update = _update(found)
    write = None if update else _write(found)
    site = update.site if update else write
    node = files.node_at(write)
    names = _names(found, node)
    tensor = quoted(names, f"a tensor of shape {dimensions(found.save.shape)}")
    verb = "changed by an optimizer step" if update else "overwritten"
    result = Finding(KIND, f"{tensor} was {verb} after {saver.op} had saved it for backward", "error", names, site)
    result.trigger = innermost(scene.call.stack)
    result.events = [
        event("saved", saver.site, saver.step, f"{saver.op} saves {_role(found.save)}", point=True),
        _update_event(scene, update) if update else event("overwritten", site, point=True),
        call_event("failed", scene),
    ]
    result.why = "The graph keeps no copy of what it saves, and the gradient needs the values of the forward pass."
    result.avoid = _DATA
    result.picture = faults.at_node(
        scene, saver, f"saves {tensor}".replace("`", ""), "needs the old values, and FAILS", site
    )
    result.notes += [found.module_note] * bool(found.module_note)
    if found.save.is_parameter and not found.module_note:
        effect = "Each gradient is then taken at the weights that its loss was computed with."
        result.fixes = [
            Fix("reorder", "Call this backward() before the weights are updated.", effect),
            Fix("recompute", "Compute this loss after the update, so that it uses the new weights."),
        ]
    else:
        result.fixes = [_out_of_place(found, node)]
    if (earlier := _retaining_call(found)) and (found.save.is_parameter or earlier.step != scene.call.step):
        _blame_retained_graph(Reuse(scene, earlier, [saver]), result)
    return result


def _update_event(scene: Scene, update: Update) -> Event:
    """An update is known by its line alone, so one in a helper is placed by the call before it."""
    last = next((call for call in reversed(scene.history.calls) if call.index < update.before), None)
    way = last and reached_from(scene, last)
    return event("overwritten", update.site, update.step, f"after the {last.api} {way}" if last and way else "")


def _role(save: Save) -> str:
    return {"result": "its result", "weight": "its weight"}.get(save.name.rstrip("0123456789"), "it")


def unlocated(scene: Scene) -> Finding:
    """The node that failed does not show its saves."""
    result = Finding(KIND, "a saved tensor was overwritten, in a node whose saves cannot be looked at", "error")
    result.trigger, result.events, result.avoid = innermost(scene.call.stack), [call_event("failed", scene)], _DATA
    result.fixes = [Fix("out-of-place", "Look for two writes into slices of one tensor, and clone() it between them.")]
    return result


def _update(found: Overwrite) -> Update | None:
    own = (update for update in found.scene.history.updates if update.optimizer in found.optimizers)
    return next((update for update in own if update.sequence > found.saver.sequence), None)


def _maker(found: Overwrite) -> list[Node]:
    """The nodes whose output the saved tensor may be, with what that is a view of."""
    graph, saver = found.scene.graph, found.saver
    if found.save.name.startswith("result"):
        return graph.below([saver], lambda node: node.op in VIEW_OPS)
    alike = [node for node in graph.inputs_of(saver) if node.shape == found.save.shape and found.save.requires_grad]
    return graph.below(alike, lambda node: node.op in VIEW_OPS)


def _identifiers(found: Overwrite) -> set[str]:
    made = [target for node in _maker(found) if not node.leaf for target in naming.assigned(node.stack)]
    return {holder.identifier for holder in found.holders} | set(map(syntax.identifier, made))


def _write(found: Overwrite) -> Site | None:
    if found.recorded_write:
        return found.recorded_write[0]
    graph, saver = found.scene.graph, found.saver
    views = graph.above(_maker(found), lambda node: node.op in VIEW_OPS or node in _maker(found))
    later = sorted((n for n in views if n.sequence > saver.sequence and not n.leaf), key=lambda node: node.sequence)
    for node in later:
        code = files.node_at(node.site)
        if (
            node.op == "CopySlices"
            or (code and writes.written_by(code))
            or (found.module_note and node.op == "Embedding")
        ):
            return node.site
    # The write made no node of this graph, so only the source can tell.
    identifiers = _identifiers(found) or naming.read_at([saver.stack[:1]]) - {"self", "torch"}
    candidates = writes.writes_to(identifiers)
    if not candidates and found.save.is_parameter:
        candidates = writes.writes_to({"parameters", "params", *(holder.root for holder in found.holders)} - {"self"})
    use = files.node_at(saver.site)

    def distance(write: ast.AST) -> tuple[bool, bool, bool]:
        in_setup = getattr(syntax.scope(write), "name", "").startswith(("__init__", "reset_param", "init"))
        beside = use is not None and syntax.scope(write) is syntax.scope(use)
        return in_setup, not beside, use is not None and syntax.start(write) < syntax.start(use)

    if candidates and not distance(nearest := min(candidates, key=distance))[0]:
        return syntax.site_of(nearest)
    # A write hands the tensor a new node, so the last user of the old one is the writer: a layer with inplace=True.
    return later[-1].site if later and not found.save.is_parameter else None


def _names(found: Overwrite, write: ast.AST | None) -> list[str]:
    target = writes.written_by(write) if write else None
    stacks = [found.saver.stack, *([(syntax.site_of(write),)] if write else [])]
    held = [naming.as_written(holder, stacks) for holder in found.holders]
    written = writes.base(target) if target else None
    spelled = [naming.spelling(written)] if isinstance(written, ast.Name | ast.Attribute) else []
    made = [name for node in _maker(found) if not node.leaf for name in naming.assigned_names(node.stack)]
    return list(dict.fromkeys(held + spelled if found.save.is_parameter else spelled + held + made))[:5]


def _out_of_place(found: Overwrite, write: ast.AST | None) -> Fix:
    effect = "The values and the gradients are those that were meant; it costs one more tensor."
    is_write = write is not None and writes.written_by(write) is not None
    copied = [in_place.clone_at(files.node_at(found.saver.site), _identifiers(found))]
    made_anew = [in_place.out_of_place(write) if write and is_write else None]
    if is_write and None in made_anew and found.save.name.startswith("result"):
        return Fix("out-of-place", f"Call clone() on the result of {found.saver.op}, and write into the copy.", effect)
    if found.module_note or (is_write and (None in made_anew or not _maker(found))):
        return Fix("out-of-place", f"Give {found.saver.op} a copy of its own.", effect, text.patches(copied))
    summary = "Make a new tensor instead of writing into the old one."
    if write and not is_write:
        summary = "A layer in this call writes into its input: build it with inplace=False."
    return Fix("out-of-place", summary, effect, text.patches(made_anew))


def _retaining_call(found: Overwrite) -> Call | None:
    saver, scene = found.saver, found.scene
    if saver.ran_in is not None:
        return saver.ran_in if saver.ran_in.retains and not saver.ran_in.creates else None
    unwalked = (call for call in scene.history.calls if call.leaves is None and call is not scene.call)
    able = (call for call in unwalked if call.retains and not call.creates and call.step < scene.call.step)
    return next((call for call in able if call.index >= saver.born >= 0 and call.top_sequence >= saver.sequence), None)


def _blame_retained_graph(reuse: Reuse, result: Finding) -> None:
    cause = second_backward.cause(reuse)
    carried = cause == "carried-state"
    values, names = reuse.values(carried=carried), reuse.aliases(carried=carried)
    result.events.insert(1, call_event("retained", reuse.scene, reuse.earlier))
    if cause == "shared-graph":
        if cut := shared_graph.detach_one_loss(reuse, values):
            result.fixes.insert(0, cut)
            result.names = names + result.names
        return
    dropped = calls.drop_retain(calls.call_at(reuse.earlier.stack))
    result.fixes = (carried_state if carried else computed_once).fixes(reuse, values, [dropped] if dropped else None)
    for fix in result.fixes:
        fix.summary += " Then remove retain_graph=True."
    how = "carries the graph of one step into the next" if carried else "is computed once and used by every step"
    result.message = f"{quoted(names)} {how}, and {quoted(result.names, 'what it saved')} has changed since"
    result.names = names + result.names
    result.events.insert(0, event("made", reuse.frontier[0].site, point=True))
    result.why = f"retain_graph=True only turned one error into another. The cause is {cause}: an old graph runs again."
