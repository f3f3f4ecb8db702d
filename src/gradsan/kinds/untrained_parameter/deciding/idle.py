"""Leaves that get gradients and never change. Unless a model hides them, that may be meant."""

from gradsan.kinds.common import losses
from gradsan.kinds.untrained_parameter.deciding.census import Census, Fault, Group
from gradsan.model.graph import Graph, Node
from gradsan.model.history import History

_SETTLING_STEPS = 3
_MATRIX_PRODUCTS = frozenset({"Mm", "Addmm"})


class Position:
    """Where a group's leaves are used in a loss, beside the leaves that train."""

    def __init__(self, graph: Graph, group: set[int], trained: set[int]) -> None:
        self.graph = graph
        self.users = sorted(
            losses.users(graph, lambda leaf: leaf.identity in group), key=lambda node: node.sequence
        )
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
        if (
            self.follows_trained
            or not self.layers
            or not self.layers.isdisjoint(self.graph.above(self.users))
        ):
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
    def only_starts_a_sum(self) -> bool:
        """Whether it is a single number that is just added to the loss, where training it could only run away."""
        top = set(losses.top(self.graph))
        is_one_number = all(node.shape in ((), (1,)) for node in self._own)
        sums = [
            user
            for user in self.users
            if user in top and user.op == "Add" and user.shape in ((), (1,))
        ]
        return is_one_number and bool(sums) and sums == self.users

    @property
    def is_used_as_a_weight(self) -> bool:
        """Data is a layer's input, or has the shape of the result that it is compared with."""

        def meets_a_result(user: Node) -> bool:
            results = [node for node in self.graph.inputs_of(user) if node in self.after_trained]
            if not results:
                return False
            shape = self._own[0].shape
            return user.op in _MATRIX_PRODUCTS or shape in ((), (1,)) or results[0].shape != shape

        return self.layers.isdisjoint(self.users) and any(map(meets_a_result, self.users))


def judge(group: Group, census: Census, graph: Graph, cut_into_loss: set[int]) -> Fault | None:
    if (
        group.place.in_eval_mode or group.leaves[0].optimizers
    ):  # an optimizer that never steps is for step-order
        return None
    descent = census.history.out_of_place_updates.get(group.leaves[0].identity)
    if descent and not (census.trained or group.has_trained):
        return Fault(group, "not in place", descent)
    position = Position(graph, group.identities, census.trained)
    if position.only_starts_a_sum:
        return None
    is_plain_fault = group.is_hidden or (census.has_orphans and not group.has_trained)
    if not is_plain_fault and _may_be_meant(group, census, position, cut_into_loss):
        return None
    return Fault(group, "idle", position.users[0].stack if position.users else ())


def _joined_late(group: Group, history: History) -> bool:
    """Whether it came into the graph only after the optimizers that are at work had been built and used."""
    first = group.leaves[0].first_step or 0
    built = [
        history.optimizers[number].step
        for number in history.stepped_since(first) & history.optimizers.keys()
    ]
    return bool(built) and first > max(built) + _SETTLING_STEPS and not group.has_trained


def _may_be_meant(
    group: Group, census: Census, position: Position, cut_into_loss: set[int]
) -> bool:
    leaf, history = group.leaves[0], census.history
    if history.ledger.last("inspected", group.identities):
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
    built = [
        history.optimizers[number].parameters_made
        for number in history.stepping
        if number in history.optimizers
    ]
    if made and built and made.number >= max(built) and not made.is_copy:
        return False  # it was added after the optimizer was built
    if _joined_late(group, history):
        return False  # it was unfrozen, and the optimizer was not told
    is_declared_alone = group.depth == len(group.place.owners) - 1 and group.place.holder.parts[
        -1
    ].label not in (
        "weight",
        "bias",
    )
    trains_most = 2 * census.size(census.trained) > census.total
    if position.has_its_own_term and not group.is_copy:
        return False  # that term trains nothing
    return position.only_gives_a_target or not (
        trains_most and (position.follows_trained or is_declared_alone)
    )
