"""Which terms of a loss are cut off from the weights that it trains."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gradsan.kinds.common import losses
from gradsan.kinds.cut_term import gathered
from gradsan.kinds.cut_term.numbers import NumberSources
from gradsan.kinds.interface import Context
from gradsan.model.events import Call, Constant, Cut, Update
from gradsan.model.graph import SUMS, Graph, Node
from gradsan.model.history import History
from gradsan.model.site import Stack

_MOST_WAITING = 200


@dataclass
class Term:
    """A part of a loss that comes from a cut, and so has no graph."""

    cut: Cut
    call: Call
    added: Stack | None
    """Where it is added to the loss. None if it is the whole loss."""
    is_observed: bool = True
    leaf: int | None = None
    """The fresh leaf that stands in for it."""


class CutTerms:
    def __init__(self) -> None:
        self._waiting: list[Term] = []
        """It takes an optimizer's step to show which parameters the loss was meant to train."""
        self._has_stepped = False
        self._reported: set[Stack] = set()
        self._numbers = NumberSources()

    def collect(self, call: Call, seen: Context) -> list[Term]:
        """The terms of the call's loss that have no graph."""
        if self._has_stepped or len(self._waiting) > _MOST_WAITING:
            self._waiting = []
            self._has_stepped = False
        history = seen.history
        in_this_step = history.traced(Constant, history.step_began(call))
        constants = {constant.node: constant for constant in in_this_step}
        if not _may_have_cut_terms(call, constants.values(), history):
            return []
        graph = seen.scene(named=False).graph
        terms = [*self._added(graph, call, constants, history), *_behind_new_leaves(graph, call)]
        for cut, node in gathered.operands(graph, call):
            terms.append(Term(cut, call, node.stack))
        terms = [term for term in terms if term.cut.reason not in ("gradient", "frozen")]
        self._waiting += terms
        return terms

    def missed_by(self, update: Update, seen: Context) -> Iterator[tuple[Term, frozenset[int]]]:
        if not self._waiting:
            return
        self._has_stepped = True
        leaves = seen.leaves().items()
        trained = {identity for identity, leaf in leaves if update.optimizer in leaf.optimizers}
        yield from self.cut_off_from(trained, seen.history)

    def cut_off_from(
        self, trained: Iterable[int], history: History
    ) -> Iterator[tuple[Term, frozenset[int]]]:
        """Each unreported term that should have trained some of these leaves, with those leaves."""
        for term in self._waiting:
            lost = term.cut.leaves.intersection(trained)
            if not lost or term.cut.stack in self._reported or _is_handled_by_hand(term, history):
                continue
            self._reported.add(term.cut.stack)
            history.explained |= lost
            yield term, lost

    def _added(
        self, graph: Graph, call: Call, constants: dict[float, Constant], history: History
    ) -> Iterator[Term]:
        """The terms that are added to the loss as constants."""
        top = losses.top(graph)
        live_terms = {node.sequence for node in top}
        sums = _sums_with_constants(graph, top, constants)
        for node in sums:
            if any(live_terms & cut.terms for cut in node.cuts):
                return  # the constant cancels a live twin, as in a straight-through estimator
        used_otherwise: set[Cut] = set()
        for node in graph.nodes:
            if node not in sums:
                used_otherwise.update(node.cuts)

        step_began = history.step_began(call)
        for node in sums:
            constant = constants[node.sequence]
            if constant.cuts:
                cuts = [cut for cut in constant.cuts if cut.before >= step_began]
                if cuts and used_otherwise.isdisjoint(cuts):
                    for cut in _at_fault(cuts, call):
                        yield Term(cut, call, node.stack)
                continue
            candidates = {}
            for cut in _escapes(history, step_began, until=node.sequence):
                if cut not in used_otherwise and live_terms.isdisjoint(cut.terms):
                    candidates[cut.stack] = cut
            source = self._numbers.source_of(constant, candidates)
            if source:
                yield Term(source, call, node.stack, is_observed=False)


def _may_have_cut_terms(call: Call, constants: Iterable[Constant], history: History) -> bool:
    """A quick test, which spares most calls a snapshot of their graph."""
    if call.rewrapped or any(cut.reason == "gather" for cut in call.cuts):
        return True
    for constant in constants:
        if constant.cuts or _escapes(history, constant.before, until=constant.sequence):
            return True
    return False


def _escapes(history: History, since: int, *, until: float) -> list[Cut]:
    """The cuts into Python numbers or NumPy, from call `since` to sequence number `until`."""
    return [cut for cut in history.traced(Cut, since) if cut.escaped and cut.sequence <= until]


def _sums_with_constants(
    graph: Graph, top: list[Node], constants: dict[float, Constant]
) -> list[Node]:
    """The nodes that add a constant, and whose result goes into the loss only linearly."""
    linear = set(filter(losses.is_linear, top))
    sums = []
    for node in top:
        adds_a_constant = node.op in SUMS and node.sequence in constants
        if adds_a_constant and linear.issuperset(graph.consumers_of(node)):
            sums.append(node)
    return sums


def _at_fault(cuts: list[Cut], call: Call) -> Iterator[Cut]:
    """Of the cuts in one term, the first is that of the prediction.

    A later one is often a target or a baseline. It counts only if it does not look intended, as
    detach() does, and if it leaves some weight with no gradient from the rest of the loss.
    """
    yield cuts[0]
    for cut in cuts[1:]:
        if cut.reason in ("number", "rebuild") and cut.leaves.difference(call.leaves or ()):
            yield cut


def _is_handled_by_hand(term: Term, history: History) -> bool:
    """Whether the program reads the gradient at the cut, or gives the term a call of its own."""
    if term.leaf is not None and history.ledger.last("inspected", [term.leaf]):
        return True
    for call in history.calls:
        if call.top_sequence in term.cut.terms and call.step >= term.call.step - 1:
            return True
    return False


def _behind_new_leaves(graph: Graph, call: Call) -> Iterator[Term]:
    """The terms that lead only to leaves made from cut values, which no optimizer holds."""
    new_leaves = {}
    other_leaves = []
    for node in graph.nodes:
        if node.leaf is None:
            continue
        if node.leaf.identity in call.rewrapped and not node.leaf.optimizers:
            new_leaves[node] = node.leaf.identity
        else:
            other_leaves.append(node)
    rest_of_loss = set(graph.above(other_leaves))
    top = set(losses.top(graph))
    for leaf, identity in new_leaves.items():
        above = graph.above([leaf], lambda node: node not in rest_of_loss)
        joins = [node for node in above if node in rest_of_loss]
        if all(join in top and _adds_scalars(graph, join) for join in joins):
            known, guessed = call.rewrapped[identity]
            cut = known[0] if known else guessed[0]
            added = joins[0].stack if joins else None
            yield Term(cut, call, added, is_observed=bool(known), leaf=identity)


def _adds_scalars(graph: Graph, node: Node) -> bool:
    return node.op in SUMS and all(map(losses.is_scalar, graph.inputs_of(node)))
