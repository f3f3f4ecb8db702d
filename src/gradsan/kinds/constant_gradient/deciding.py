"""Which gradients go into a loss as plain numbers, where the loss should train through them."""

from collections.abc import Iterator
from dataclasses import dataclass

from gradsan.kinds.common import losses
from gradsan.kinds.interface import Context
from gradsan.model.events import Call, Cut
from gradsan.model.graph import Graph, Node
from gradsan.model.history import History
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
        """Whether the next loss used the same gradient again, as gradient matching does."""
        if history.calls[0].index > self.consumer.index:
            return False
        for call in history.calls:
            if call.index <= self.consumer.index:
                continue
            if call.stack == self.producer.stack:
                return False
            if call.stack == self.consumer.stack:
                was_seen = call.traced and call.was_walked
                return self.cut in call.cuts or not was_seen
        return False


class GradientUses:
    def __init__(self) -> None:
        self._judged: set[tuple[Stack, Stack, int, int]] = set()
        self._reported: set[Stack] = set()

    def faulty_in(self, call: Call, seen: Context) -> Iterator[GradientUse]:
        if call.nested or call.creates:
            return
        history = seen.history
        for cut, producer in _gradients_in_loss(call):
            # A pair of calls is judged again after a new line, which may add a term to the loss,
            # and after an optimizer's first step, which shows what it is meant to train.
            key = (producer.stack, call.stack, len(history.last_made), len(history.stepping))
            if key in self._judged or producer.stack in self._reported:
                continue
            self._judged.add(key)
            use = _faulty_use(cut, producer, seen)
            if use:
                self._reported.add(producer.stack)
                history.explained |= use.starved
                seen.trace_next()
                yield use


def _gradients_in_loss(call: Call) -> list[tuple[Cut, Call]]:
    """Each gradient that went into the call's loss, with the call that took it. Newest first."""
    gradients = []
    for cut in call.cuts:
        if cut.call and _is_taken_for(cut.call, call):
            gradients.append((cut, cut.call))
    return sorted(gradients, key=lambda gradient: -gradient[1].index)


def _is_taken_for(producer: Call, call: Call) -> bool:
    """Whether the user took a gradient without a graph, in the same step as the call."""
    library = producer.library or ""
    if library.startswith("torch.") and library != "torch.autograd.functional":
        return False
    if producer.stack == call.stack or producer.creates or producer.nested:
        return False
    if producer.step == call.step:
        return True
    return producer.step == call.step - 1 and not producer.accumulates


def _faulty_use(cut: Cut, producer: Call, seen: Context) -> GradientUse | None:
    scene = seen.scene(named=False)
    sources = scene.history.depends_of(producer)
    if sources is not None and scene.owners and sources.isdisjoint(scene.owners):
        return None  # a teacher's gradient: with a graph it would train nothing either
    joins = losses.joins_of(scene.graph, producer)
    term = losses.as_term(scene.graph, joins)
    if term:
        return GradientUse(cut, producer, scene.call, term)
    if not joins or not sources:
        return None
    if _is_derivative_by_inputs(producer, sources, scene.graph):
        quantity = losses.as_quantity(scene.graph, joins)
        if quantity:
            return GradientUse(cut, producer, scene.call, quantity)
    if scene.call.accumulates:
        starved = _starved(sources, seen)
        if starved:
            return GradientUse(cut, producer, scene.call, joins[0], starved)
    return None


def _is_derivative_by_inputs(producer: Call, sources: frozenset[int], graph: Graph) -> bool:
    """Whether it differentiates a network of this loss by its inputs, and not by its weights."""
    leaves = graph.leaves(graph.nodes)
    weights = {leaf.identity for leaf in leaves if losses.is_weight(leaf)}
    if not producer.inputs or weights & producer.inputs:
        return False
    return not weights.isdisjoint(sources)


def _starved(sources: frozenset[int], seen: Context) -> frozenset[int]:
    """The weights behind the gradient whose optimizer steps with no gradient at all.

    First-order MAML has none: it cuts the gradient on purpose, and still reaches its weights.
    """
    owners = seen.scene(named=False).owners
    for optimizer in seen.history.stepping:
        weights = frozenset(leaf for leaf, optimizers in owners.items() if optimizer in optimizers)
        if weights & sources and not _gets_a_gradient(weights, seen):
            return weights & sources
    return frozenset()


def _gets_a_gradient(weights: frozenset[int], seen: Context) -> bool:
    for call in seen.history.calls:
        if weights & call.inputs or not weights.isdisjoint(call.leaves or ()):
            return True
    return bool(seen.has_gradient(weights).value)
