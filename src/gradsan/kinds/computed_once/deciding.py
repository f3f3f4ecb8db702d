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
    if not trained_only_through_it(reuse) and (_is_a_target(reuse) or _is_a_factor(reuse)):
        return Role.LIKELY_CONSTANT
    return Role.TRAINED


def _is_a_target(reuse: Reuse) -> bool:
    """Whether it is compared with a fresh result of the same weights, as a snapshot is."""
    graph, frontier = reuse.scene.graph, set(reuse.frontier)
    sources = {leaf.identity for leaf in reuse.sources}
    for user in graph.above(
        reuse.frontier, lambda node: node in frontier or len(graph.inputs_of(node)) == 1
    ):
        if user.op in _COMPARISONS and user not in frontier:
            fresh = graph.leaves([user], lambda node: node not in frontier)
            if sources & {leaf.identity for leaf in fresh}:
                return True
    return False


def _is_a_factor(reuse: Reuse) -> bool:
    """Whether it only weighs what other weights give, as an advantage weighs a policy's probabilities."""
    graph, frontier = reuse.scene.graph, set(reuse.frontier)
    sources = {leaf.identity for leaf in reuse.sources}
    users = [user for node in frontier for user in graph.consumers_of(node) if user not in frontier]
    others = {leaf.identity for leaf in graph.leaves(users, lambda node: node not in frontier)}
    is_an_input = not losses.users(graph, losses.is_weight).isdisjoint(graph.above(users))
    return (
        all(user.op == "Mul" for user in users)
        and bool(others)
        and not others & sources
        and not is_an_input
    )


def trained_sources(reuse: Reuse) -> set[int]:
    if not any(leaf.optimizers or leaf.moved for leaf in reuse.sources + reuse.other_leaves):
        return {
            leaf.identity for leaf in reuse.sources
        }  # nothing has been updated yet, so nothing rules one out
    if (
        reuse.updated and reuse.earlier.stack == reuse.scene.call.stack
    ):  # a whole step has shown who takes part
        by_hand = {leaf.identity for leaf in reuse.sources if leaf.moved and not leaf.optimizers}
        return by_hand | {
            leaf.identity for leaf in reuse.sources if leaf.optimizers & reuse.stepped
        }
    return {leaf.identity for leaf in reuse.sources if leaf.optimizers or leaf.moved}


def trained_only_through_it(reuse: Reuse) -> set[int]:
    return trained_sources(reuse) - {leaf.identity for leaf in reuse.other_leaves}
