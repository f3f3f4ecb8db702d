"""What overwrote a saved tensor, and whether the fault is the write or a graph that was kept too long."""

from dataclasses import dataclass

from gradsan.kinds.common.reuse.deciding import Reuse
from gradsan.model.events import Call, Update, Write
from gradsan.model.failures import Overwrite
from gradsan.model.graph import VIEW_OPS, Node, Save
from gradsan.model.scene import Scene
from gradsan.model.site import Site


@dataclass
class Spoiled:
    scene: Scene
    failure: Overwrite
    saver: Node
    save: Save


def writers(found: Spoiled) -> tuple[Update | None, Write | None]:
    """The optimizer step that changed the tensor, unless another write came first; and the first traced write."""
    update, traced = _update(found), _traced_write(found)
    if update and traced and traced.sequence < update.sequence:
        return None, traced
    return update, traced


def is_early_update(found: Spoiled) -> bool:
    """Whether a weight was changed too soon. A layer that rewrites its own weight needs a copy instead."""
    return found.save.is_parameter and not found.failure.module_note


def retained_graph(found: Spoiled) -> Reuse | None:
    """Set if the real fault is that retain_graph=True lets an old graph run again."""
    earlier = _retaining_call(found)
    if earlier and (found.save.is_parameter or earlier.step != found.scene.call.step):
        return Reuse(found.scene, earlier, [found.saver])
    return None


def _update(found: Spoiled) -> Update | None:
    own = (
        update
        for update in found.scene.history.updates
        if update.optimizer in found.failure.optimizers
    )
    return next((update for update in own if update.sequence > found.saver.sequence), None)


def maker(found: Spoiled) -> list[Node]:
    """The nodes whose output the saved tensor may be, with what that is a view of."""
    graph, saver = found.scene.graph, found.saver
    if found.save.name.startswith("result"):
        return graph.below([saver], lambda node: node.op in VIEW_OPS)
    alike = [
        node
        for node in graph.inputs_of(saver)
        if node.shape == found.save.shape and found.save.requires_grad
    ]
    return graph.below(alike, lambda node: node.op in VIEW_OPS)


def _traced_write(found: Spoiled) -> Write | None:
    """PyTorch does not notice writes through .data, so none of those is the cause."""
    writes = [
        write for write in found.scene.history.traced(Write) if write.storage == found.save.storage
    ]
    later = [write for write in writes if write.sequence > found.saver.sequence]
    # An op that writes in place and saves its result has not spoiled that itself.
    later = [
        w
        for w in later
        if w.stack != found.saver.stack or w.sequence > found.saver.sequence + 1 or not w.grad_mode
    ]
    return next((write for write in later if not write.through_data), None)


def likely_write(found: Spoiled) -> Site | None:
    """A write hands the tensor a new node, so the last user of the old one may be the writer."""
    graph, saver, makers = found.scene.graph, found.saver, maker(found)
    views = graph.above(makers, lambda node: node.op in VIEW_OPS or node in makers)
    later = sorted(
        (n for n in views if n.sequence > saver.sequence and not n.leaf),
        key=lambda node: node.sequence,
    )
    writers = [
        n
        for n in later
        if n.op == "CopySlices" or (found.failure.module_note and n.op == "Embedding")
    ]
    return (
        writers[0].site
        if writers
        else later[-1].site
        if later and not found.save.is_parameter
        else None
    )


def _retaining_call(found: Spoiled) -> Call | None:
    saver, scene = found.saver, found.scene
    if saver.ran_in is not None:
        return saver.ran_in if saver.ran_in.retains and not saver.ran_in.creates else None
    unwalked = (
        call for call in scene.history.calls if call.leaves is None and call is not scene.call
    )
    able = (
        call
        for call in unwalked
        if call.retains and not call.creates and call.step < scene.call.step
    )
    return next(
        (
            call
            for call in able
            if call.index >= saver.born >= 0 and call.top_sequence >= saver.sequence
        ),
        None,
    )
