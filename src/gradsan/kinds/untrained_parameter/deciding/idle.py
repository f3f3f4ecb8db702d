"""Leaves that get gradients and never change. That may be intended, unless a model hides them."""

from gradsan.kinds.common import losses
from gradsan.kinds.untrained_parameter.deciding.inventory import Fault, Group, Inventory
from gradsan.model.graph import Graph
from gradsan.model.history import History

_SETTLING_STEPS = 3
_MATRIX_PRODUCTS = frozenset({"Mm", "Addmm"})


class RoleInLoss:
    """Where a loss uses a group's leaves, beside the leaves that train."""

    def __init__(self, graph: Graph, group: set[int], trained: set[int]) -> None:
        self._graph = graph
        self._leaves = [node for node in graph.nodes if node.leaf and node.leaf.identity in group]
        users = losses.users(graph, lambda leaf: leaf.identity in group)
        self.users = sorted(users, key=lambda node: node.sequence)
        self._trained_layers = losses.users(graph, lambda leaf: leaf.identity in trained)
        self._after_trained = set(graph.above(self._trained_layers))

    @property
    def follows_trained(self) -> bool:
        return not self._after_trained.isdisjoint(self.users)

    @property
    def also_scores_a_target(self) -> bool:
        """Whether the same ops are applied to a prediction and to something that is not one."""
        on_predictions = set()
        on_others = set()
        for user in self.users:
            if user in self._after_trained:
                on_predictions.add(user.op)
            else:
                on_others.add(user.op)
        return not on_predictions.isdisjoint(on_others)

    @property
    def only_gives_a_target(self) -> bool:
        """Whether its result is only compared with that of the trained layers."""
        if self.follows_trained:
            return False
        after_group = set(self._graph.above(self.users))
        if after_group & self._trained_layers:
            return False
        return (after_group - self._after_trained).isdisjoint(losses.top(self._graph))

    @property
    def has_its_own_term(self) -> bool:
        """Whether it meets what is trained only where the terms are added up, as a critic does."""
        after_group = set(self._graph.above(self.users))
        top = set(losses.top(self._graph))
        if not after_group & self._after_trained <= top:
            return False
        return any(map(losses.is_scalar, (after_group - self._after_trained) & top))

    @property
    def only_starts_a_sum(self) -> bool:
        """Whether it is a number that is only added to the loss, like the start of a total."""
        if not self.users or not all(map(losses.is_scalar, self._leaves + self.users)):
            return False
        top = set(losses.top(self._graph))
        return all(user in top and user.op == "Add" for user in self.users)

    @property
    def is_used_as_a_weight(self) -> bool:
        """False for data: the input of a layer, or a target with the shape of the prediction."""
        if not self._trained_layers.isdisjoint(self.users):
            return False
        for user in self.users:
            results = [node for node in self._graph.inputs_of(user) if node in self._after_trained]
            if not results:
                continue
            if user.op in _MATRIX_PRODUCTS:
                return True
            leaf = self._leaves[0]
            if losses.is_scalar(leaf) or results[0].shape != leaf.shape:
                return True
        return False


def judge(
    group: Group, inventory: Inventory, graph: Graph, detached_into_loss: set[int]
) -> Fault | None:
    if group.place.in_eval_mode:
        return None
    if group.leaves[0].optimizers:  # an optimizer that never steps is reported by step-order
        return None
    update = inventory.history.out_of_place_updates.get(group.leaves[0].identity)
    if update and not inventory.trained and not group.has_trained:
        return Fault(group, "not in place", update)
    role = RoleInLoss(graph, group.identities, inventory.trained)
    if role.only_starts_a_sum:
        return None
    fault = Fault(group, "idle", role.users[0].stack if role.users else ())
    replaces_orphans = inventory.has_orphans and not group.has_trained
    if group.is_hidden or replaces_orphans:
        return fault
    if _may_be_intended(group, inventory, role, detached_into_loss):
        return None
    return fault


def _may_be_intended(
    group: Group, inventory: Inventory, role: RoleInLoss, detached_into_loss: set[int]
) -> bool:
    if inventory.history.ledger.last("inspected", group.identities):
        return True  # the program wants the gradient itself
    if not group.leaves[0].is_parameter:
        return not role.is_used_as_a_weight
    if group.modules and not inventory.trains_modules:
        return True  # the network only serves to optimise its input
    if group.beside_trained:
        return _may_be_a_fixed_layer(group, inventory, role)
    if inventory.duplicate_optimizers:
        return False
    return _may_be_a_fixed_network(group, role, detached_into_loss)


def _may_be_a_fixed_network(group: Group, role: RoleInLoss, detached_into_loss: set[int]) -> bool:
    """For a model in which nothing trains: it may be a teacher, or part of the loss."""
    if group.is_copy:
        return True
    if not group.modules:
        return False
    if role.only_gives_a_target or role.also_scores_a_target:
        return True
    return role.follows_trained and not detached_into_loss.isdisjoint(group.identities)


def _may_be_a_fixed_layer(group: Group, inventory: Inventory, role: RoleInLoss) -> bool:
    """For a part of a model whose other parts train: it may be a backbone."""
    if _was_added_after_optimizers(group, inventory.history):
        return False
    if _was_unfrozen_late(group, inventory.history):
        return False
    if role.has_its_own_term and not group.is_copy:
        return False  # that term trains nothing
    if role.only_gives_a_target:
        return True
    if 2 * inventory.trained_size <= inventory.total_size:
        return True
    return not role.follows_trained and not group.is_declared_by_user


def _was_added_after_optimizers(group: Group, history: History) -> bool:
    made = history.parameters.get(group.leaves[0].identity)
    stepping = history.stepping & history.optimizers.keys()
    if made is None or made.is_copy or not stepping:
        return False
    return all(made.number >= history.optimizers[number].parameters_made for number in stepping)


def _was_unfrozen_late(group: Group, history: History) -> bool:
    """Whether it came into the graph well after the optimizers that are at work had been built."""
    first_step = group.leaves[0].first_step or 0
    stepping = history.stepped_since(first_step) & history.optimizers.keys()
    if group.has_trained or not stepping:
        return False
    last_built = max(history.optimizers[number].step for number in stepping)
    return first_step > last_built + _SETTLING_STEPS
