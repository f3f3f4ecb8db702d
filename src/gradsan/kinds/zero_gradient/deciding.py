"""Which weights get a gradient only through a flat op: one whose derivative is zero everywhere."""

from collections.abc import Iterator
from dataclasses import dataclass

from gradsan.kinds.common import losses
from gradsan.kinds.interface import Context
from gradsan.model import tables
from gradsan.model.events import Call, Cut
from gradsan.model.graph import Node
from gradsan.model.history import History
from gradsan.model.leaves import LeafState, Reply
from gradsan.model.site import Stack

ENOUGH_STEPS = 3


@dataclass
class FlatOp:
    op: Node | Cut
    """A node such as Round, or a cut such as a comparison, which makes no node."""
    lost: set[int]
    reached: set[int]
    """The leaves that some call has reached past no flat op. The set grows as the run goes on."""
    has_gradient: Reply
    """Whether the lost leaves have a gradient all the same, as a hook may give them."""
    awaits_turn: bool
    """Their optimizer has yet to step, so their own loss may be still to come."""

    def is_disproved(self, seen: Context) -> bool:
        answer = self.has_gradient.value
        if answer is None and seen.ending:  # a GPU has not answered in time
            return True
        return bool(answer) or self.lost <= self.reached


class FlatOps:
    def __init__(self) -> None:
        self._reached: set[int] = set()
        self._first_step: dict[Stack, int] = {}
        self._judged: set[Stack] = set()

    def find(self, call: Call, seen: Context) -> Iterator[FlatOp]:
        # To forget a leaf that was reached could raise a false alarm, so the check ends instead.
        if len(self._reached) > tables.MOST_TENSORS:
            return
        for op, leaves in self._candidates(call, seen):
            leaves -= self._reached
            if not leaves or op.stack in self._judged:
                continue
            first_step = self._first_step.setdefault(op.stack, call.step)
            if call.step < first_step + ENOUGH_STEPS - 1:
                seen.trace_next()
                continue
            self._judged.add(op.stack)
            weights = self._meant_to_train(op, leaves, seen)
            if weights:
                lost = {weight.identity for weight in weights}
                seen.history.explained |= lost
                has_stepped = all(weight.optimizers <= seen.history.stepping for weight in weights)
                yield FlatOp(op, lost, self._reached, seen.has_gradient(lost), not has_stepped)

    def _candidates(self, call: Call, seen: Context) -> Iterator[tuple[Node | Cut, set[int]]]:
        """Each flat op that gradient comes to, with the leaves behind it."""
        if call.flat and call.accumulates:
            yield from self._flat_nodes(call, seen)
        else:
            self._reached.update(call.leaves or (), call.inputs)
        for cut in call.cuts:
            if cut.reason == "discrete":
                yield cut, set(cut.leaves)

    def _flat_nodes(self, call: Call, seen: Context) -> Iterator[tuple[Node, set[int]]]:
        graph = seen.scene(named=False).graph
        flat = set(call.flat)
        for earlier in seen.history.calls:
            if earlier.creates:  # the nodes that a backward pass made are a derivative's formula
                flat = {sequence for sequence in flat if not earlier.has_made(sequence)}

        def is_flat(node: Node) -> bool:
            return node.sequence in flat and not node.leaf

        reached = graph.below(graph.root_nodes, lambda node: not is_flat(node))
        self._reached.update(node.leaf.identity for node in reached if node.leaf)
        for node in filter(is_flat, reached):
            yield node, {leaf.identity for leaf in graph.leaves([node])}

    def _meant_to_train(self, op: Node | Cut, leaves: set[int], seen: Context) -> list[LeafState]:
        history = seen.history
        states = seen.leaves()
        weights = []
        for identity in (leaves - history.explained) & states.keys():
            leaf = states[identity]
            is_weight = leaf.optimizers or (leaf.is_parameter and not history.optimizers)
            if leaf.requires_grad and is_weight:
                weights.append(leaf)
        if isinstance(op, Cut):
            weights = [leaf for leaf in weights if not _is_updated_otherwise(leaf, history)]
            if not _feeds_a_layer(op, seen):
                working = self._optimizers_with_gradients(states)
                weights = [leaf for leaf in weights if leaf.optimizers.isdisjoint(working)]
        if not weights:
            return []
        places = seen.places({leaf.identity for leaf in weights})
        fixed = {identity for identity, place in places.items() if place.in_eval_mode}
        return [leaf for leaf in weights if leaf.identity not in fixed]

    def _optimizers_with_gradients(self, states: dict[int, LeafState]) -> set[int]:
        optimizers: set[int] = set()
        for identity in self._reached & states.keys():
            optimizers |= states[identity].optimizers
        return optimizers


def _is_updated_otherwise(leaf: LeafState, history: History) -> bool:
    """Whether the leaf is a copy, or changes without gradients, as a codebook may."""
    if leaf.changed:
        return True
    made = history.parameters.get(leaf.identity)
    return made is not None and made.is_copy


def _feeds_a_layer(cut: Cut, seen: Context) -> bool:
    graph = seen.scene(named=False).graph
    return losses.feeds_a_layer(graph, (node for node in graph.nodes if cut in node.cuts))
