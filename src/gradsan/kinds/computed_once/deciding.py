"""Whether a value that is computed once should follow the weights, or is meant as a constant."""

from enum import Enum, auto

from gradsan.kinds.common import losses
from gradsan.kinds.common.reuse.deciding import Reuse

_COMPARISONS = frozenset(
    {"Sub", "MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropy", "Dist", "Xlogy"}
)


class Role(Enum):
    CONSTANT = auto()
    LIKELY_CONSTANT = auto()
    """It is used as a target or a factor, but what it comes from is being trained."""
    TRAINED = auto()


def role(reuse: Reuse) -> Role:
    if not trained_sources(reuse) or reuse.is_left_over:
        return Role.CONSTANT
    if trained_only_through_it(reuse):
        return Role.TRAINED
    if _is_a_target(reuse) or _is_a_factor(reuse):
        return Role.LIKELY_CONSTANT
    return Role.TRAINED


def _is_a_target(reuse: Reuse) -> bool:
    """Whether the value is compared with a fresh result of the same weights, as a snapshot is."""
    graph = reuse.scene.graph
    frontier = set(reuse.frontier)
    derived = graph.above(
        reuse.frontier, lambda node: node in frontier or len(graph.inputs_of(node)) == 1
    )
    for node in derived:
        if node.op not in _COMPARISONS:
            continue
        if any(leaf.identity in reuse.source_ids for leaf in reuse.leaves_beside([node])):
            return True
    return False


def _is_a_factor(reuse: Reuse) -> bool:
    """Whether the value only scales what other weights give, as an advantage does in a policy."""
    graph = reuse.scene.graph
    frontier = set(reuse.frontier)
    users = []
    for node in frontier:
        users += [user for user in graph.consumers_of(node) if user not in frontier]
    if any(user.op != "Mul" for user in users):
        return False
    scaled = {leaf.identity for leaf in reuse.leaves_beside(users)}
    if not scaled or scaled & reuse.source_ids:
        return False
    layers = losses.users(graph, losses.is_weight)
    return layers.isdisjoint(graph.above(users))


def trained_sources(reuse: Reuse) -> set[int]:
    if not any(map(losses.is_trained, reuse.sources + reuse.other_leaves)):
        return reuse.source_ids  # nothing has been updated yet, so none can be ruled out
    # Once a whole step has gone by, an optimizer counts only if it took part in that.
    whole_step_seen = reuse.updated and reuse.earlier.stack == reuse.scene.call.stack
    trained = set()
    for leaf in reuse.sources:
        if whole_step_seen and leaf.optimizers and leaf.optimizers.isdisjoint(reuse.stepped):
            continue
        if losses.is_trained(leaf):
            trained.add(leaf.identity)
    return trained


def trained_only_through_it(reuse: Reuse) -> set[int]:
    return trained_sources(reuse) - reuse.other_ids
