"""Which terms of a loss are cut off from the weights that it trains."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gradsan.kinds.common import losses
from gradsan.kinds.cut_term import gathered
from gradsan.kinds.interface import Context
from gradsan.model.events import Call, Constant, Cut, Update
from gradsan.model.graph import SUMS, Graph, Node
from gradsan.model.history import History
from gradsan.model.site import Stack

ENOUGH_STEPS = 3
_MOST_LINES = 200


@dataclass
class Term:
    cut: Cut
    call: Call
    added: Stack | None
    """None if it is the whole loss."""
    is_observed: bool = True
    leaf: int | None = None
    """The fresh leaf that stands in for it."""


class Number(NamedTuple):
    """A plain number that one step added to the loss, and by their lines the cuts that it may come from."""

    value: float | None
    escapes: dict[Stack, Cut]


class Terms:
    def __init__(self) -> None:
        self._waiting: list[Term] = []
        """It takes an optimizer's step to show which parameters the loss was meant to train."""
        self._has_stepped = False
        self._reported: set[Stack] = set()
        self._numbers: dict[Stack, list[Number]] = {}

    def collect(self, call: Call, seen: Context) -> list[Term]:
        """The terms of the call's loss that have no graph."""
        if call.nested or not call.accumulates:
            return []
        if self._has_stepped or len(self._waiting) > _MOST_LINES:
            self._waiting = []
            self._has_stepped = False
        history = seen.history
        constants = {one.node: one for one in history.traced(Constant, history.step_began(call))}
        has_constants = any(one.cuts or _has_escapes(history, one) for one in constants.values())
        if not (
            call.rewrapped or has_constants or any(cut.reason == "gather" for cut in call.cuts)
        ):
            return []
        graph = seen.scene(named=False).graph
        terms = [*self._added(graph, call, constants, history), *_behind_leaves(graph, call)]
        terms += [Term(cut, call, node.stack) for cut, node in gathered.operands(graph, call)]
        terms = [term for term in terms if term.cut.reason not in ("gradient", "frozen")]
        self._waiting += terms
        return terms

    def lost_to(self, update: Update, seen: Context) -> Iterator[tuple[Term, frozenset[int]]]:
        """Each new term that was to train the optimizer's weights, with those weights."""
        if self._waiting:
            self._has_stepped = True
            owned = {
                key for key, leaf in seen.leaves().items() if update.optimizer in leaf.optimizers
            }
            yield from self._lost(owned, seen.history)

    def lost_without_optimizer(
        self, call: Call, seen: Context
    ) -> Iterator[tuple[Term, frozenset[int]]]:
        if call.accumulates and not call.nested and not seen.history.optimizers:
            yield from self._lost(call.leaves or (), seen.history)

    def _lost(
        self, trained: Iterable[int], history: History
    ) -> Iterator[tuple[Term, frozenset[int]]]:
        for term in self._waiting:
            lost = term.cut.leaves.intersection(trained)
            if not lost or term.cut.stack in self._reported:
                continue
            is_inspected = term.leaf is not None and history.ledger.last("inspected", [term.leaf])
            if is_inspected or _had_its_own_call(term, history):
                continue
            self._reported.add(term.cut.stack)
            history.explained |= lost
            yield term, lost

    def _added(
        self, graph: Graph, call: Call, constants: dict[float, Constant], history: History
    ) -> Iterator[Term]:
        top = losses.top(graph)
        linear = {node for node in top if losses.is_linear(node)}
        live = {node.sequence for node in top}
        sums = [node for node in top if node.op in SUMS and node.sequence in constants]
        sums = [node for node in sums if linear.issuperset(graph.consumers_of(node))]
        if any(live & cut.terms for node in sums for cut in node.cuts):
            return  # it cancels a live twin, as in a straight-through estimator
        used_otherwise = {cut for node in graph.nodes if node not in sums for cut in node.cuts}
        since = history.step_began(call)
        for node in sums:
            constant = constants[node.sequence]
            own = [cut for cut in constant.cuts if cut.before >= since]
            if own and used_otherwise.isdisjoint(own):
                for cut in _at_fault(own, call):
                    yield Term(cut, call, node.stack)
            elif not constant.cuts:
                escapes = [
                    cut
                    for cut in history.traced(Cut, since)
                    if cut.escaped and cut.sequence <= node.sequence
                ]
                able = {
                    cut.stack: cut
                    for cut in escapes
                    if cut not in used_otherwise and live.isdisjoint(cut.terms)
                }
                if source := self._source_of(constant, able):
                    yield Term(source, call, node.stack, is_observed=False)

    def _source_of(self, constant: Constant, escapes: dict[Stack, Cut]) -> Cut | None:
        """A Python number bears no mark, but one that comes from a cut moves with it from step to step."""
        if not escapes or (
            constant.stack not in self._numbers and len(self._numbers) > _MOST_LINES
        ):
            return None
        steps = self._numbers.setdefault(constant.stack, [])
        steps[:] = [*steps[-ENOUGH_STEPS:], Number(constant.value, escapes)]
        values = [step.value for step in steps if step.value is not None]
        if len(steps) < ENOUGH_STEPS or len(set(values)) < len(values):
            return None
        lines = [line for line in escapes if all(line in step.escapes for step in steps)]
        for group in [*([line] for line in lines), lines]:
            totals = [sum(step.escapes[line].total or 0.0 for line in group) for step in steps]
            if len(values) == len(totals) and _moves_with(values, totals):
                return escapes[group[0]]
        for line in reversed(lines):
            cut = escapes[line]
            is_on_the_same_line = line[0][:2] == constant.stack[0][:2]
            if cut.reason != "discrete" and (cut.total is None or is_on_the_same_line):
                return cut
        return None


def _at_fault(cuts: list[Cut], call: Call) -> Iterator[Cut]:
    """Of the cuts in one term, the first is that of the prediction.

    A later one is often a target or a baseline. It counts only if it does not say that it is meant, as detach() does,
    and leaves some weight with no gradient from the rest of the loss.
    """
    yield cuts[0]
    for cut in cuts[1:]:
        if cut.reason in ("number", "rebuild") and cut.leaves.difference(call.leaves or ()):
            yield cut


def _had_its_own_call(term: Term, history: History) -> bool:
    return any(
        call.top_sequence in term.cut.terms and call.step >= term.call.step - 1
        for call in history.calls
    )


def _has_escapes(history: History, constant: Constant) -> bool:
    return any(
        cut.escaped and cut.sequence <= constant.sequence
        for cut in history.traced(Cut, constant.before)
    )


def _moves_with(values: list[float], totals: list[float]) -> bool:
    """Whether they lie on a line, to the precision of single floats through zero, or of doubles otherwise."""
    if len(set(totals)) < len(totals) or not all(totals):
        return False
    pairs = list(zip(values, totals, strict=True))
    if all(
        abs(value - total * values[0] / totals[0]) <= 1e-6 * abs(value) for value, total in pairs
    ):
        return True
    slope = (values[1] - values[0]) / (totals[1] - totals[0])
    return all(
        abs(value - values[0] - slope * (total - totals[0])) <= 1e-11 * abs(value)
        for value, total in pairs
    )


def _behind_leaves(graph: Graph, call: Call) -> Iterator[Term]:
    """The terms that lead to nothing but leaves which were made from cut values, and which no optimizer holds."""
    leaves = {node: node.leaf for node in graph.nodes if node.leaf}
    fresh = [
        node
        for node, leaf in leaves.items()
        if leaf.identity in call.rewrapped and not leaf.optimizers
    ]
    others = set(graph.above(node for node in leaves if node not in fresh))
    top = set(losses.top(graph))
    for node in fresh:
        above = graph.above([node], lambda one: one not in others)
        joins = [one for one in above if one in others]
        if all(_adds_a_term(graph, join, top) for join in joins):
            identity = leaves[node].identity
            known, guessed = call.rewrapped[identity]
            added = joins[0].stack if joins else None
            yield Term((known or guessed)[0], call, added, bool(known), identity)


def _adds_a_term(graph: Graph, node: Node, top: set[Node]) -> bool:
    return (
        node in top
        and node.op in SUMS
        and all(one.shape in ((), (1,)) for one in graph.inputs_of(node))
    )
