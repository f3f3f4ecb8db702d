"""Which gradients go into a loss as plain numbers, where they were meant to pass a gradient on."""

from collections.abc import Iterator
from dataclasses import dataclass

from gradsan.kinds.common import losses
from gradsan.kinds.interface import Context
from gradsan.model.events import Call, Cut
from gradsan.model.graph import Node
from gradsan.model.history import History
from gradsan.model.scene import Scene
from gradsan.model.site import Stack


@dataclass
class GradientUse:
    cut: Cut
    producer: Call
    """The call that took the gradient."""
    consumer: Call
    """The call whose loss it went into, at the node `join`."""
    join: Node
    starved: frozenset[int] = frozenset()
    """Unless it is a term of the loss: the weights that it keeps from getting any gradient."""

    def is_disproved(self, seen: Context) -> bool:
        if self.starved and _gets_a_gradient(self.starved, seen):
            return True
        return self._is_a_target(seen.history)

    def _is_a_target(self, history: History) -> bool:
        """Whether the next loss used the same gradient again, as gradient matching does with its target."""
        if history.calls[0].index > self.consumer.index:
            return False
        for call in history.calls:
            if call.index <= self.consumer.index:
                continue
            if call.stack == self.producer.stack:
                return False
            if call.stack == self.consumer.stack:
                return self.cut in call.cuts or not (call.traced and call.was_walked)
        return False


class Gradients:
    def __init__(self) -> None:
        self._judged: set[tuple[Stack, Stack, int, int]] = set()
        self._reported: set[Stack] = set()

    def constant_in(self, call: Call, seen: Context) -> Iterator[GradientUse]:
        if call.nested or call.creates:
            return
        history = seen.history
        gradients = [
            (cut, cut.call) for cut in call.cuts if cut.call and _is_of_this_step(cut.call, call)
        ]
        for cut, producer in sorted(gradients, key=lambda pair: -pair[1].index):
            # A new line may have brought a new term into the loss, and an optimizer shows its aim by its first step.
            key = (producer.stack, call.stack, len(history.last_made), len(history.stepping))
            if key in self._judged or producer.stack in self._reported:
                continue
            self._judged.add(key)
            if use := _faulty_use(cut, producer, seen):
                self._reported.add(producer.stack)
                history.explained |= use.starved
                seen.trace_next()
                yield use


def _is_of_this_step(producer: Call, call: Call) -> bool:
    library = producer.library or ""
    if library.startswith("torch.") and library != "torch.autograd.functional":
        return False
    if producer.stack == call.stack or producer.creates or producer.nested:
        return False
    return producer.step == call.step or (
        producer.step == call.step - 1 and not producer.accumulates
    )


def _faulty_use(cut: Cut, producer: Call, seen: Context) -> GradientUse | None:
    scene = seen.scene(named=False)
    depends = scene.history.depends_of(producer)
    if depends is not None and scene.owners and depends.isdisjoint(scene.owners):
        return None  # a teacher's gradient: with a graph it would train nothing either
    joins = losses.joins_of(scene.graph, producer)
    if term := _term(scene, producer, joins, depends or frozenset()):
        return GradientUse(cut, producer, scene.call, term)
    if joins and depends and scene.call.accumulates and (starved := _starved(depends, seen)):
        return GradientUse(cut, producer, scene.call, joins[0], starved)
    return None


def _term(scene: Scene, producer: Call, joins: list[Node], depends: frozenset[int]) -> Node | None:
    """The node at which the gradient becomes part of the loss."""
    graph = scene.graph
    if term := losses.as_term(graph, joins):
        return term
    weights = {
        node.leaf.identity for node in graph.nodes if node.leaf and losses.is_weight(node.leaf)
    }
    is_by_coordinates = producer.inputs and weights.isdisjoint(producer.inputs)
    if is_by_coordinates and weights & depends:
        return losses.as_quantity(graph, joins)
    return None


def _starved(depends: frozenset[int], seen: Context) -> frozenset[int]:
    """The weights behind the gradient whose optimizer steps with no gradient at all. First-order MAML has none."""
    owners = seen.scene(named=False).owners
    for optimizer in seen.history.stepping:
        weights = frozenset(key for key, optimizers in owners.items() if optimizer in optimizers)
        if weights & depends and not _gets_a_gradient(weights, seen):
            return weights & depends
    return frozenset()


def _gets_a_gradient(weights: frozenset[int], seen: Context) -> bool:
    for call in seen.history.calls:
        if weights & call.inputs or not weights.isdisjoint(call.leaves or ()):
            return True
    return bool(seen.has_gradient(weights).value)
