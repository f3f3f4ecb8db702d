"""Which cuts a value without a graph comes from.

The answer is kept with the value's memory, so that it holds for all views and survives writes into a part. A Python
float or an array cannot carry it: a float is known again by its identity, and anything else is a guess.
"""

import weakref
from collections.abc import Iterable, Sequence

import torch

from gradsan._torch import nodes
from gradsan._torch.nodes import ACCUMULATE_GRAD, LiveNode
from gradsan.model.events import Sources, Waypoint
from gradsan.model.graph import LINEAR_OPS, VIEW_OPS, op_of
from gradsan.observe.graph.numbering import Numbering
from gradsan.observe.graph.records import record_of

MOST_CUTS = 12
_MOST_NUMBERS, _MOST_NODES = 2000, 50_000
_MOST_TERMS = 24
_SCALES = LINEAR_OPS | VIEW_OPS | {"Mul", "Div"}
_OPTIONS = (torch.dtype, torch.device, str, type(None))
_LEAVES = "gradsan.leaves"


UNKNOWN = Sources()


def merged(sources: list[Sources]) -> Sources:
    """In the order of the operands, since the prediction comes first in a loss and the target second."""
    if not sources:
        return UNKNOWN
    if sources.count(sources[0]) == len(sources):
        return sources[0]
    cuts, guessed = (
        dict.fromkeys(cut for one in part for cut in one) for part in zip(*sources, strict=True)
    )
    return Sources(tuple(cuts)[:MOST_CUTS], tuple(guessed)[:MOST_CUTS])


def _is_whole(value: object) -> bool:
    return (
        type(value) is int or type(value) is bool or (type(value) is float and value.is_integer())
    )


class Provenance:
    def __init__(self) -> None:
        self._by_memory: dict[int, tuple[weakref.ref[torch.UntypedStorage], Sources]] = {}
        self._by_number: dict[int, tuple[float, Sources]] = {}
        self._last_escape = self._last_array = UNKNOWN
        self._prune_at = 1000

    def of(self, tensor: torch.Tensor) -> Sources:
        if not self._by_memory or (memory := nodes.memory_of(tensor)) is None:
            return UNKNOWN
        if (known := self._by_memory.get(id(memory))) and known[0]() is memory:
            return known[1]
        # No mode sees from_numpy(), but its result has memory that is not its own.
        return (
            self._last_array
            if self._last_array is not UNKNOWN and not memory.resizable()
            else UNKNOWN
        )

    def assign(self, tensor: torch.Tensor, sources: Sources) -> None:
        if (memory := nodes.memory_of(tensor)) is not None:
            self._by_memory[id(memory)] = weakref.ref(memory), sources
        if len(self._by_memory) > self._prune_at:
            self._by_memory = {
                key: known for key, known in self._by_memory.items() if known[0]() is not None
            }
            self._prune_at = 1000 + 2 * len(self._by_memory)

    def of_number(self, number: float) -> Sources:
        return self._by_number.get(id(number), (0, UNKNOWN))[1]

    def of_data(self, values: Sequence[object]) -> Sources:
        """For the numbers or arrays that a new tensor is made from."""
        known = [self.of_number(value) for value in values if type(value) is float]
        if any(map(any, known)):
            return merged([one for one in known if one is not UNKNOWN])
        numbers = [value for value in values if not issubclass(type(value), _OPTIONS)]
        if all(
            map(_is_whole, numbers)
        ):  # a constant, as in torch.tensor(0.0), unless an index or a count escaped
            guessed = tuple(cut for cut in self._last_escape.guessed if cut.reason == "discrete")
            return Sources((), guessed) if guessed else UNKNOWN
        return self._last_escape

    def escape(self, value: object, sources: Sources) -> None:
        for cut in sources.cuts:
            cut.escaped = True
            if type(value) is float:
                cut.total = (cut.total or 0.0) + value
        self._last_escape = Sources((), sources.cuts + sources.guessed)
        if type(value) is float:
            if len(self._by_number) > _MOST_NUMBERS:
                self._by_number.clear()
            self._by_number[id(value)] = value, sources
        elif type(value) not in (list, int):
            self._last_array = self._last_escape

    def forget_escapes(self) -> None:
        self._last_escape = self._last_array = UNKNOWN

    def forget(self) -> None:
        """Values change while nothing is traced, but a frozen parameter stays one."""
        self._by_number.clear()
        self._by_memory = {
            key: known
            for key, known in self._by_memory.items()
            if [cut.reason for cut in known[1].cuts] == ["frozen"]
        }


def terms_under(tensors: Iterable[torch.Tensor], numbering: Numbering) -> frozenset[float]:
    """The sequence numbers of their nodes, and of those that these only add up or scale."""
    found = [node for node in map(nodes.settled_grad_fn, tensors) if node is not None]
    for node in found:
        if len(found) < _MOST_TERMS and op_of(node.name()) in _SCALES:
            below = [other for other, _ in nodes.edges(node) if other is not None]
            found += below if len(below) == 1 or op_of(node.name()) in LINEAR_OPS else ()
    return frozenset(
        numbering.sequence(node) for node in found if type(node) is not ACCUMULATE_GRAD
    )


def way_down(tensor: torch.Tensor, numbering: Numbering) -> tuple[Waypoint, ...]:
    """Along the operands with the most leaves under them, which leaves_under() has counted."""
    way, node = list[Waypoint](), nodes.settled_grad_fn(tensor)
    while node is not None and type(node) is not ACCUMULATE_GRAD and len(way) < _MOST_TERMS:
        stack = record.stack if (record := record_of(node)) else ()
        way.append(Waypoint(node.name(), numbering.sequence(node), stack, nodes.output_shape(node)))
        below = [other for other, _ in nodes.edges(node) if other is not None]
        node = max(below, key=lambda other: len(other.metadata.get(_LEAVES, ())), default=None)
    return tuple(way)


def leaves_under(tensors: Iterable[torch.Tensor]) -> frozenset[int]:
    found = []
    for tensor in tensors:
        base = nodes.base_of(tensor)
        node = nodes.settled_grad_fn(tensor) or base.grad_fn  # a view made under no_grad has none
        found.append(
            frozenset({id(base if base.requires_grad else tensor)})
            if node is None
            else _leaves_under(node)
        )
    return _union(found)


def _leaves_under(root: LiveNode) -> frozenset[int]:
    """Kept on each node, so that a cut in every round of a long forward pass walks only what is new."""
    pending = [root]
    for _ in range(_MOST_NODES):
        metadata = (node := pending[-1]).metadata
        if _LEAVES not in metadata:
            below = [other for other, _ in nodes.edges(node) if other is not None]
            if unknown := [other for other in below if _LEAVES not in other.metadata]:
                pending += unknown
                continue
            own = [frozenset({id(node.variable)})] if type(node) is ACCUMULATE_GRAD else []
            metadata[_LEAVES] = _union(own + [other.metadata[_LEAVES] for other in below])
        if pending.pop() is root:
            break
    found: frozenset[int] = root.metadata.setdefault(_LEAVES, frozenset())
    return found


def _union(sets: list[frozenset[int]]) -> frozenset[int]:
    """One of them, where it holds all the others, so that a chain of nodes shares one set."""
    largest = max(sets, key=len, default=frozenset())
    return (
        largest if all(one is largest or one <= largest for one in sets) else largest.union(*sets)
    )
