"""What two calls that share a graph are for. The right fix depends on that."""

from enum import Enum, auto
from typing import NamedTuple

from gradsan.kinds.common import losses
from gradsan.kinds.common.reuse.deciding import Reuse
from gradsan.kinds.common.second_backward.deciding import trains_peers
from gradsan.model.events import Call, Cut
from gradsan.model.graph import Graph

Saved = dict[float, dict[int | None, int]]
"""By a node's sequence number, the size of each storage that it saved, other than weights."""


class Situation(Enum):
    OTHER_CELL = auto()
    """The first call was made by another cell of a notebook, or another run of this one."""
    REENTRANT_CHECKPOINT = auto()
    UPDATED_AFTER_GRAD = auto()
    """The first call is grad(), and a weight was then updated by hand."""
    GRADIENT_IN_LOSS = auto()
    """The second loss is built from the result of grad(), as a gradient penalty is."""
    GRADIENT_MAY_GO_INTO_LOSS = auto()
    GRADIENT_LOOKED_AT = auto()
    PEERS = auto()
    """A loop over networks, each with its own loss and optimizer."""
    UNTRAINED_VALUE = auto()
    """No optimizer holds what the shared value comes from."""
    FOREIGN_LOSS = auto()
    """One of the losses belongs to another optimizer than the shared part does."""
    COUNTED_TWICE = auto()
    ADVERSARIES = auto()
    """Each loss must leave the other's network alone, as in a GAN."""
    SHARED_TRUNK = auto()
    """Each loss has its own optimizer, and both of those hold the shared part."""
    UPDATED_BETWEEN = auto()
    SEPARATE_GRADIENTS = auto()
    """The two gradients are needed one at a time."""
    JOINT_LOSSES = auto()
    """Only the sum of the two gradients is needed."""


class Optimizers(NamedTuple):
    """The optimizers of the shared part, and of the rest of each graph."""

    shared: set[int]
    first: set[int]
    second: set[int]


def situation(reuse: Reuse) -> Situation:
    first = reuse.earlier
    second = reuse.scene.call
    if second.cell is not None and second.cell != first.cell:
        return Situation.OTHER_CELL
    if first.nested or second.nested:
        return Situation.REENTRANT_CHECKPOINT
    if not first.accumulates:
        return _after_grad(reuse)
    if first.stack == second.stack and trains_peers(reuse):
        return Situation.PEERS
    if is_untrained(reuse):
        return Situation.UNTRAINED_VALUE
    if foreign_call(reuse):
        return Situation.FOREIGN_LOSS
    if _is_counted_twice(reuse):
        return Situation.COUNTED_TWICE
    if has_shared_trunk(reuse):
        return Situation.SHARED_TRUNK
    if reuse.updated_by_hand or reuse.source_optimizers & reuse.stepped:
        return Situation.ADVERSARIES if _discards_gradients(reuse) else Situation.UPDATED_BETWEEN
    if _uses_gradients_between(reuse) or _cannot_be_added(reuse):
        return Situation.SEPARATE_GRADIENTS
    return Situation.JOINT_LOSSES


def _after_grad(reuse: Reuse) -> Situation:
    if reuse.updated_by_hand:
        return Situation.UPDATED_AFTER_GRAD
    graph = reuse.scene.graph
    joins = losses.joins_of(graph, reuse.earlier)
    if losses.as_term(graph, joins) or losses.as_quantity(graph, joins):
        return Situation.GRADIENT_IN_LOSS
    if _may_go_into_a_loss(reuse):
        return Situation.GRADIENT_MAY_GO_INTO_LOSS
    return Situation.GRADIENT_LOOKED_AT


def _may_go_into_a_loss(reuse: Reuse) -> bool:
    """Whether both calls take derivatives by the inputs of a network that is yet to be trained."""
    scene = reuse.scene
    if scene.call.accumulates:
        return False
    for node in scene.inputs or ():
        if node.leaf and losses.is_weight(node.leaf):
            return False
    if scene.call.creates:
        return True
    if reuse.earlier.inputs & scene.owners.keys():
        return False
    stepping = scene.history.stepping
    return any(leaf.optimizers and not leaf.optimizers & stepping for leaf in reuse.sources)


def _is_counted_twice(reuse: Reuse) -> bool:
    """Whether the first loss is a term of the second, or two callers backpropagate one loss."""
    first = reuse.earlier
    second = reuse.scene.call
    if not second.accumulates:
        return False
    if not any(term.sequence == first.top_sequence for term in losses.top(reuse.scene.graph)):
        return False
    if not reuse.root_is_spent or first.library or second.library:
        return True
    return first.stack[1:] != second.stack[1:]


def has_shared_trunk(reuse: Reuse) -> bool:
    """Whether a source belongs both to an optimizer that has stepped and to one that has not."""
    stepped = reuse.stepped
    return any(leaf.optimizers & stepped and leaf.optimizers - stepped for leaf in reuse.sources)


def _discards_gradients(reuse: Reuse) -> bool:
    """Whether the first loss reaches weights that are cleared, not stepped, before the second."""
    for leaf in reuse.sources:
        is_unstepped = leaf.optimizers and not leaf.optimizers & reuse.stepped
        if is_unstepped and leaf.identity in reuse.cleared:
            return True
    return False


def _uses_gradients_between(reuse: Reuse) -> bool:
    if reuse.cleared or reuse.stepped:
        return True
    reads = reuse.scene.history.traced(Cut, reuse.earlier.index + 1)
    return any(cut.call is reuse.earlier for cut in reads)


def _cannot_be_added(reuse: Reuse) -> bool:
    """Whether the two calls are not simply backward() on two scalars that exist side by side."""
    first = reuse.earlier
    second = reuse.scene.call
    graph = reuse.scene.graph
    if reuse.root_is_spent or not second.accumulates:
        return True
    first_roots = [node for node in graph.nodes if node.sequence == first.top_sequence]
    for root in graph.root_nodes + first_roots:
        if root.shape and set(root.shape) != {1}:
            return True
    if first.stack[:1] != second.stack[:1]:
        return False
    # A loop takes the rows of a tensor, or makes its losses one by one.
    return all(root.op == "Select" or root.born > first.index for root in graph.root_nodes)


def _optimizers(reuse: Reuse) -> Optimizers:
    optimizers = Optimizers(reuse.source_optimizers, set(), set())
    for identity in reuse.scene.history.leaves_of(reuse.earlier) - reuse.source_ids:
        optimizers.first.update(reuse.scene.owners.get(identity, ()))
    for leaf in reuse.other_leaves:
        if leaf.identity not in reuse.source_ids:
            optimizers.second.update(leaf.optimizers)
    return optimizers


def is_untrained(reuse: Reuse) -> bool:
    """Whether both losses train something, and nothing trains the shared part."""
    optimizers = _optimizers(reuse)
    if optimizers.shared or any(leaf.moved for leaf in reuse.sources):
        return False
    return bool(optimizers.first and optimizers.second)


def foreign_call(reuse: Reuse) -> Call | None:
    """The call whose loss is not meant to train the shared part, if the optimizers show that."""
    first = reuse.earlier
    second = reuse.scene.call
    optimizers = _optimizers(reuse)
    if not optimizers.shared:
        return None
    first_is_foreign = _are_others(optimizers.first, optimizers.shared)
    second_is_foreign = _are_others(optimizers.second, optimizers.shared)
    if reuse.stepped & optimizers.shared:
        return second if second_is_foreign else None
    if reuse.stepped:
        if not first_is_foreign:
            return None
        if not second_is_foreign or optimizers.first & optimizers.second:
            return first
        return None
    if first_is_foreign != second_is_foreign:
        foreign = first if first_is_foreign else second
        return None if _may_train_both(reuse, foreign) else foreign
    if first_is_foreign and optimizers.first == optimizers.second and _shares_a_network(reuse):
        return first
    return None


def _are_others(optimizers: set[int], shared: set[int]) -> bool:
    return bool(optimizers) and optimizers.isdisjoint(shared)


def second_may_train_both(reuse: Reuse) -> bool:
    """Whether a second network takes the shared value as input, so its loss may be for both."""
    second = reuse.scene.call
    return foreign_call(reuse) is second and _may_train_both(reuse, second)


def _may_train_both(reuse: Reuse, call: Call) -> bool:
    """Whether a loss of another optimizer may still be meant to train the shared part.

    An autoencoder may have two optimizers. It takes more to rule that out: the first gradient is
    cleared before the second call, or the second loss uses the value as a mere factor or target.
    """
    if call is reuse.earlier:
        return reuse.source_ids.isdisjoint(reuse.cleared)
    graph = reuse.scene.graph
    other_layers = losses.users(
        graph, lambda leaf: bool(leaf.optimizers) and leaf.identity not in reuse.source_ids
    )
    return not other_layers.isdisjoint(graph.above(reuse.frontier))


def _shares_a_network(reuse: Reuse) -> bool:
    """Whether both losses pass through one more network, like a GAN's discriminator."""
    unshared = reuse.other_ids - reuse.source_ids
    return bool(unshared & reuse.scene.history.leaves_of(reuse.earlier))


def saved_by(graph: Graph) -> Saved:
    saved: Saved = {}
    for node in graph.nodes:
        if node.saves:
            sizes = {save.storage: save.bytes for save in node.saves if not save.is_parameter}
            saved[node.sequence] = sizes
    return saved


def bytes_not_shared(reuse: Reuse, saved: Saved) -> int:
    """How much of what the first call's graph had saved the second call has no use for."""
    shared = {node.sequence for node in reuse.scene.graph.nodes}
    sizes: dict[int | None, int] = {}
    needed: set[int | None] = set()
    for sequence, storages in saved.items():
        sizes |= storages
        if sequence in shared:
            needed |= storages.keys()
    return sum(size for storage, size in sizes.items() if storage not in needed)
