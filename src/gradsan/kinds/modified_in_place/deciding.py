"""What overwrote a saved tensor, and whether the fault is the write or a graph kept too long."""

from dataclasses import dataclass

from gradsan.kinds.common.reuse.deciding import Reuse
from gradsan.model.events import Call, Update, Write
from gradsan.model.failures import Overwrite
from gradsan.model.graph import VIEW_OPS, Node, Save
from gradsan.model.scene import Scene
from gradsan.model.site import Site, innermost


@dataclass
class ModifiedSave:
    """A tensor that a node saved for backward, and that has been written to since."""

    scene: Scene
    failure: Overwrite
    saver: Node
    save: Save


@dataclass
class Writer:
    site: Site | None
    is_observed: bool
    """False if the site is a guess from the graph."""
    update: Update | None
    """Set if the write was an optimizer's step."""
    grad_mode: bool


def writer(modified: ModifiedSave) -> Writer:
    """The first write to the tensor after it was saved."""
    update = _first_update(modified)
    traced = _first_traced_write(modified)
    if update and traced and traced.sequence < update.sequence:
        update = None
    if update:
        site = update.site
    elif traced:
        site = innermost(traced.stack)
    else:
        site = innermost(modified.failure.recorded_write)
    grad_mode = traced is None or traced.grad_mode
    return Writer(site or _likely_write(modified), site is not None, update, grad_mode)


def _first_update(modified: ModifiedSave) -> Update | None:
    for update in modified.scene.history.updates:
        holds_tensor = update.optimizer in modified.failure.optimizers
        if holds_tensor and update.sequence > modified.saver.sequence:
            return update
    return None


def _first_traced_write(modified: ModifiedSave) -> Write | None:
    saver = modified.saver
    for write in modified.scene.history.traced(Write):
        if write.storage != modified.save.storage or write.sequence <= saver.sequence:
            continue
        if write.through_data:  # PyTorch does not notice such a write, so it is not the cause
            continue
        # An in-place op that saves its result, such as relu_(), does so after its own write.
        is_right_after = write.stack == saver.stack and write.sequence <= saver.sequence + 1
        if is_right_after and write.grad_mode:
            continue
        return write
    return None


def _likely_write(modified: ModifiedSave) -> Site | None:
    """A write gives the tensor a new node, so the last user of the old one may be the writer."""
    sources = makers(modified)
    users = modified.scene.graph.above(sources, lambda node: _is_view(node) or node in sources)
    later = [node for node in users if node.sequence > modified.saver.sequence and not node.leaf]
    later.sort(key=lambda node: node.sequence)
    for node in later:
        if node.op == "CopySlices":
            return node.site
        if node.op == "Embedding" and modified.failure.module_note:
            return node.site
    if later and not modified.save.is_parameter:
        return later[-1].site
    return None


def makers(modified: ModifiedSave) -> list[Node]:
    """The nodes whose output the saved tensor may be, and those that it is a view of."""
    graph = modified.scene.graph
    save = modified.save
    if save.name.startswith("result"):
        return graph.below([modified.saver], _is_view)
    if not save.requires_grad:
        return []
    operands = [node for node in graph.inputs_of(modified.saver) if node.shape == save.shape]
    return graph.below(operands, _is_view)


def _is_view(node: Node) -> bool:
    return node.op in VIEW_OPS


def is_early_update(modified: ModifiedSave) -> bool:
    """Whether a weight was changed too soon, other than by a layer that rewrites its own weight."""
    return modified.save.is_parameter and not modified.failure.module_note


def retained_graph(modified: ModifiedSave) -> Reuse | None:
    """Set if the real fault is that retain_graph=True lets an old graph run again."""
    earlier = _retaining_call(modified.saver, modified.scene)
    if earlier is None:
        return None
    if modified.save.is_parameter or earlier.step != modified.scene.call.step:
        return Reuse(modified.scene, earlier, [modified.saver])
    return None


def _retaining_call(saver: Node, scene: Scene) -> Call | None:
    """The earlier call that ran the node with retain_graph=True, or may have if it is unwalked."""
    if saver.ran_in is not None:
        return saver.ran_in if _only_retains(saver.ran_in) else None
    for call in scene.history.calls:
        if call.was_walked or call.step >= scene.call.step or not _only_retains(call):
            continue
        if 0 <= saver.born <= call.index and saver.sequence <= call.top_sequence:
            return call
    return None


def _only_retains(call: Call) -> bool:
    return call.retains and not call.creates
