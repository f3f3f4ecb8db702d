"""What two calls that share a graph are for, which says how to mend them."""

from enum import Enum, auto

from gradsan.kinds.common import losses
from gradsan.kinds.common.reuse.deciding import Reuse
from gradsan.kinds.common.second_backward.deciding import trains_peers
from gradsan.model.events import Call, Cut
from gradsan.model.graph import Graph

Saved = dict[float, dict[int | None, int]]
"""For each node of a call, by sequence number: the size of each storage that it had saved, other than weights."""


class Situation(Enum):
    OTHER_CELL = auto()
    REENTRANT_CHECKPOINT = auto()
    UPDATED_AFTER_GRAD = auto()
    GRADIENT_IN_LOSS = auto()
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
    SHARED_TRUNK = auto()
    """Each loss has its own optimizer, and both of those hold the shared part."""
    UPDATED_BETWEEN = auto()
    SEPARATE_GRADIENTS = auto()
    JOINT_LOSSES = auto()


def situation(reuse: Reuse) -> Situation:
    first, second = reuse.earlier, reuse.scene.call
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
    if reuse.updated_by_hand or any(leaf.optimizers & reuse.stepped for leaf in reuse.sources):
        return Situation.ADVERSARIES if _discards_gradients(reuse) else Situation.UPDATED_BETWEEN
    if (
        reuse.root_is_spent
        or not second.accumulates
        or _uses_gradients_between(reuse)
        or _cannot_be_added(reuse)
    ):
        return Situation.SEPARATE_GRADIENTS
    return Situation.JOINT_LOSSES


def saved_by(graph: Graph) -> Saved:
    saved: Saved = {}
    for node in graph.nodes:
        if node.saves:
            saved[node.sequence] = {
                save.storage: save.bytes for save in node.saves if not save.is_parameter
            }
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


def has_shared_trunk(reuse: Reuse) -> bool:
    return any(
        leaf.optimizers & reuse.stepped and leaf.optimizers - reuse.stepped
        for leaf in reuse.sources
    )


def second_may_train_both(reuse: Reuse) -> bool:
    """Whether a second network takes the shared value as its input, so that its loss may be meant for both."""
    second = reuse.scene.call
    return foreign_call(reuse) is second and _may_train_both(reuse, second)


def _after_grad(reuse: Reuse) -> Situation:
    if reuse.updated_by_hand:
        return Situation.UPDATED_AFTER_GRAD
    graph = reuse.scene.graph
    joins = losses.joins_of(graph, reuse.earlier)
    if losses.as_term(graph, joins) or losses.as_quantity(graph, joins):
        return Situation.GRADIENT_IN_LOSS
    return (
        Situation.GRADIENT_MAY_GO_INTO_LOSS
        if _may_go_into_a_loss(reuse)
        else Situation.GRADIENT_LOOKED_AT
    )


def _is_counted_twice(reuse: Reuse) -> bool:
    """Whether the first loss is a term of the second, or two parts of the program each call backward() on one loss."""
    first, second = reuse.earlier, reuse.scene.call
    terms = losses.top(reuse.scene.graph)
    if not second.accumulates or not any(node.sequence == first.top_sequence for node in terms):
        return False
    return (
        bool(second.library or first.library)
        or first.stack[1:] != second.stack[1:]
        or not reuse.root_is_spent
    )


def _cannot_be_added(reuse: Reuse) -> bool:
    """Whether a call starts from more than one number, or a loop takes rows or makes its losses one by one."""
    first, graph = reuse.earlier, reuse.scene.graph
    starts = graph.root_nodes + [
        node for node in graph.nodes if node.sequence == first.top_sequence
    ]
    if any(size != 1 for node in starts for size in node.shape or ()):
        return True
    if first.stack[:1] != reuse.scene.call.stack[:1]:
        return False
    return all(root.op == "Select" or root.born > first.index for root in graph.root_nodes)


def _discards_gradients(reuse: Reuse) -> bool:
    """Whether the first loss reaches weights that are cleared, and not stepped, before the second: adversaries."""
    unstepped = [
        leaf for leaf in reuse.sources if leaf.optimizers and not leaf.optimizers & reuse.stepped
    ]
    return any(leaf.identity in reuse.cleared for leaf in unstepped)


def _uses_gradients_between(reuse: Reuse) -> bool:
    reads = reuse.scene.history.traced(Cut, reuse.earlier.index + 1)
    return bool(reuse.cleared or reuse.stepped) or any(cut.call is reuse.earlier for cut in reads)


def _may_go_into_a_loss(reuse: Reuse) -> bool:
    """Whether both calls take derivatives by the inputs of a network that is about to be trained."""
    first, second, scene = reuse.earlier, reuse.scene.call, reuse.scene
    if second.accumulates or any(
        node.leaf and losses.is_weight(node.leaf) for node in scene.inputs or ()
    ):
        return False
    untrained = [
        leaf
        for leaf in reuse.sources
        if leaf.optimizers and not leaf.optimizers & scene.history.stepping
    ]
    return second.creates or (bool(untrained) and not first.inputs & scene.owners.keys())


def _optimizers(reuse: Reuse) -> tuple[set[int], set[int], set[int]]:
    """Those of the shared part, those of the rest of the first graph, and those of the rest of the second."""
    scene = reuse.scene
    shared = {leaf.identity for leaf in reuse.sources}
    only_first = scene.history.leaves_of(reuse.earlier) - shared
    only_second = [leaf for leaf in reuse.other_leaves if leaf.identity not in shared]
    return (
        {number for leaf in reuse.sources for number in leaf.optimizers},
        {number for leaf in only_first for number in scene.owners.get(leaf, ())},
        {number for leaf in only_second for number in leaf.optimizers},
    )


def is_untrained(reuse: Reuse) -> bool:
    """Whether both losses train something, and nothing trains the shared part."""
    owners, of_first, of_second = _optimizers(reuse)
    return (
        not owners
        and bool(of_first and of_second)
        and not any(leaf.moved for leaf in reuse.sources)
    )


def foreign_call(reuse: Reuse) -> Call | None:
    """The one whose loss is not meant to train the shared part, where the optimizers show that."""
    first, second, stepped = reuse.earlier, reuse.scene.call, reuse.stepped
    owners, of_first, of_second = _optimizers(reuse)
    if not owners:
        return None
    first_is_foreign = bool(of_first) and not of_first & owners
    second_is_foreign = bool(of_second) and not of_second & owners
    if stepped & owners:
        return second if second_is_foreign else None
    if stepped and first_is_foreign and (of_first & of_second or not second_is_foreign):
        return first
    if first_is_foreign != second_is_foreign and not stepped:
        foreign = first if first_is_foreign else second
        return None if _may_train_both(reuse, foreign) else foreign
    return first if first_is_foreign and of_first == of_second and _shares_leaves(reuse) else None


def _may_train_both(reuse: Reuse, call: Call) -> bool:
    """Two optimizers alone do not say that a loss must leave the shared part alone: an autoencoder may have two.

    It is said by clearing the first gradient before the second call, or by using the value as a mere factor or target.
    """
    if call is reuse.earlier:
        return not any(leaf.identity in reuse.cleared for leaf in reuse.sources)
    graph, shared = reuse.scene.graph, {leaf.identity for leaf in reuse.sources}
    layers = losses.users(graph, lambda leaf: bool(leaf.optimizers) and leaf.identity not in shared)
    return not layers.isdisjoint(graph.above(reuse.frontier))


def _shares_leaves(reuse: Reuse) -> bool:
    """Whether both losses pass through one more network, as both of a GAN's do through the discriminator."""
    others = {leaf.identity for leaf in reuse.other_leaves} - {
        leaf.identity for leaf in reuse.sources
    }
    return bool(others & reuse.scene.history.leaves_of(reuse.earlier))
