"""Leaves that get gradients and never change. Unless a model hides them, that may be meant."""

from gradsan.kinds.common import losses
from gradsan.kinds.interface import Context
from gradsan.kinds.untrained_parameter import wording
from gradsan.kinds.untrained_parameter.census import Census, Group
from gradsan.model.finding import Finding
from gradsan.model.graph import Graph, Node


class Position:
    """Where a group's leaves are used in a loss, beside the leaves that train."""

    def __init__(self, graph: Graph, group: set[int], trained: set[int]) -> None:
        self.graph = graph
        self.users = sorted(losses.users(graph, lambda leaf: leaf.identity in group), key=lambda node: node.sequence)
        self.layers = losses.users(graph, lambda leaf: leaf.identity in trained)
        self.after_trained = set(graph.above(self.layers))
        self._own = [node for node in graph.nodes if node.leaf and node.leaf.identity in group]

    @property
    def follows_trained(self) -> bool:
        return not self.after_trained.isdisjoint(self.users)

    @property
    def also_scores_a_target(self) -> bool:
        """Whether the same ops with the same leaves are applied to a prediction and to something that is not one."""
        after = {user.op for user in self.users if user in self.after_trained}
        return any(user.op in after for user in self.users if user not in self.after_trained)

    @property
    def only_gives_a_target(self) -> bool:
        """Whether its result is compared with that of trained layers, and has no term of its own."""
        if self.follows_trained or not self.layers or not self.layers.isdisjoint(self.graph.above(self.users)):
            return False
        alone = set(self.graph.above(self.users)) - self.after_trained
        return alone.isdisjoint(losses.top(self.graph))

    @property
    def has_its_own_term(self) -> bool:
        """Whether it meets what is trained only where the terms of the loss are added up, as a critic does."""
        above, top = set(self.graph.above(self.users)), set(losses.top(self.graph))
        alone = (above - self.after_trained) & top
        return above & self.after_trained <= top and any(node.shape in ((), (1,)) for node in alone)

    @property
    def is_used_as_a_weight(self) -> bool:
        """Data is a layer's input, or has the shape of the result that it is compared with."""

        def meets_a_result(user: Node) -> bool:
            results = [node for node in self.graph.inputs_of(user) if node in self.after_trained]
            return bool(results) and (self._own[0].shape in ((), (1,)) or results[0].shape != self._own[0].shape)

        return bool(self.users) and all(map(meets_a_result, self.users))


def judge(group: Group, census: Census, seen: Context, cut_into_loss: set[int]) -> Finding | None:
    if group.in_eval_mode or group.leaves[0].optimizers:  # an optimizer that never steps is for step-order
        return None
    if not census.trained and (descent := census.history.descents.get(group.leaves[0].identity)):
        return wording.not_in_place(group, census, descent)
    position = Position(seen.scene(named=False).graph, group.identities, census.trained)
    is_plain_fault = group.is_hidden or census.has_orphans
    if not is_plain_fault and _may_be_meant(group, census, position, cut_into_loss):
        return None
    return wording.idle(group, census, position.users[0].stack if position.users else ())


def _may_be_meant(group: Group, census: Census, position: Position, cut_into_loss: set[int]) -> bool:
    leaf, history = group.leaves[0], census.history
    if not history.grad_reads.isdisjoint(group.identities):
        return True  # the program wants the gradient itself
    if not leaf.is_parameter:
        return not position.is_used_as_a_weight
    if group.modules and not census.trains_modules:
        return True  # the network only serves to optimise its input
    if census.doubled and not group.beside_trained:
        return False
    if not group.beside_trained:
        is_judge = position.also_scores_a_target or (
            position.follows_trained and not cut_into_loss.isdisjoint(group.identities)
        )
        return group.is_copy or (bool(group.modules) and (position.only_gives_a_target or is_judge))
    made = history.parameters.get(leaf.identity)
    built = [history.optimizers[number].parameters_made for number in history.stepping if number in history.optimizers]
    if made and built and made.number >= max(built) and not made.is_copy:
        return False  # it was added after the optimizer was built
    is_declared_alone = group.depth == len(group.place.owners) - 1 and group.place.holder.parts[-1].label not in (
        "weight",
        "bias",
    )
    trains_most = 2 * census.size(census.trained) > census.total
    if position.has_its_own_term and not group.is_copy:
        return False  # that term trains nothing
    return position.only_gives_a_target or not (trains_most and (position.follows_trained or is_declared_alone))
