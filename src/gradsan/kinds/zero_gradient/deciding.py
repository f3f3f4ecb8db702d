"""Which weights get a gradient only through an op whose derivative is zero."""

from collections.abc import Iterator
from dataclasses import dataclass

from gradsan.kinds.common import losses
from gradsan.kinds.interface import Context
from gradsan.model.events import Call, Cut
from gradsan.model.graph import Node
from gradsan.model.leaves import LeafState, Reply
from gradsan.model.site import Stack

ENOUGH_STEPS = 3
_MOST_LEAVES = 100_000


@dataclass
class FlatOp:
    op: Node | Cut
    lost: set[int]
    sloped: set[int]
    """The leaves that some call has reached by a way with a slope. It grows as the run goes on."""
    has_gradient: Reply
    """A hook may have given them one."""
    awaits_turn: bool
    """Their optimizer has yet to step, so their own loss may be still to come."""

    def is_disproved(self, seen: Context) -> bool:
        answer = self.has_gradient.value
        if answer is None and seen.ending:  # a GPU has not answered in time
            return True
        return bool(answer) or self.lost <= self.sloped


class Slopes:
    def __init__(self) -> None:
        self._sloped: set[int] = set()
        self._since: dict[Stack, int] = {}
        self._judged: set[Stack] = set()

    def flat_ops(self, call: Call, seen: Context) -> Iterator[FlatOp]:
        if len(self._sloped) > _MOST_LEAVES:
            return
        for op, leaves in self._candidates(call, seen):
            leaves -= self._sloped
            if not leaves or op.stack in self._judged:
                continue
            if call.step < self._since.setdefault(op.stack, call.step) + ENOUGH_STEPS - 1:
                seen.trace_next()
                continue
            self._judged.add(op.stack)
            if weights := self._meant_to_train(op, leaves, seen):
                lost = {weight.identity for weight in weights}
                seen.history.explained |= lost
                optimizers = {number for weight in weights for number in weight.optimizers}
                awaits_turn = not optimizers <= seen.history.stepping
                yield FlatOp(op, lost, self._sloped, seen.has_gradient(lost), awaits_turn)

    def _candidates(self, call: Call, seen: Context) -> Iterator[tuple[Node | Cut, set[int]]]:
        """Each op without a slope that gradient comes to, with the leaves behind it."""
        if call.flat and call.accumulates:
            graph = seen.scene(named=False).graph
            # Those that a backward pass made are part of a derivative's formula.
            passes = [other for other in seen.history.calls if other.creates]
            flat = {
                sequence
                for sequence in call.flat
                if not any(other.has_made(sequence) for other in passes)
            }
            reached = graph.below(
                graph.root_nodes, lambda node: node.sequence not in flat or bool(node.leaf)
            )
            self._sloped.update(node.leaf.identity for node in reached if node.leaf)
            for node in reached:
                if node.sequence in flat and not node.leaf:
                    yield node, {leaf.identity for leaf in graph.leaves([node])}
        else:
            self._sloped.update(call.leaves or (), call.inputs)
        for cut in call.cuts:
            if cut.reason == "discrete":
                yield cut, set(cut.leaves)

    def _meant_to_train(self, op: Node | Cut, leaves: set[int], seen: Context) -> list[LeafState]:
        history = seen.history
        states = seen.leaves()
        weights = []
        for key in (leaves - history.explained) & states.keys():
            leaf = states[key]
            is_weight = leaf.optimizers or (leaf.is_parameter and not history.optimizers)
            if leaf.requires_grad and is_weight:
                weights.append(leaf)
        if isinstance(
            op, Cut
        ):  # its input may be kept up to date in some other way, as a codebook is
            weights = [leaf for leaf in weights if not leaf.changed and not _is_a_copy(leaf, seen)]
            if not _feeds_a_layer(op, seen):
                busy = {
                    number
                    for key in self._sloped & states.keys()
                    for number in states[key].optimizers
                }
                weights = [leaf for leaf in weights if leaf.optimizers.isdisjoint(busy)]
        if not weights:
            return []
        places = seen.places({leaf.identity for leaf in weights})
        fixed = {key for key, place in places.items() if place.in_eval_mode}
        return [leaf for leaf in weights if leaf.identity not in fixed]


def _is_a_copy(leaf: LeafState, seen: Context) -> bool:
    made = seen.history.parameters.get(leaf.identity)
    return made is not None and made.is_copy


def _feeds_a_layer(cut: Cut, seen: Context) -> bool:
    graph = seen.scene(named=False).graph
    return losses.feeds_a_layer(graph, (node for node in graph.nodes if cut in node.cuts))
