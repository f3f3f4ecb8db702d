"""Which cuts a value without a graph comes from.

The answer is kept with the value's memory, so that it holds for all views and survives a write into
a part. A Python float or an array cannot carry it. A float is known again by its identity, and
anything else is a guess.
"""

import weakref
from collections.abc import Sequence

import torch

from gradsan._torch import tensor_info
from gradsan.model.events import Cut, Sources
from gradsan.model.tables import bound_by_tensor

UNKNOWN = Sources()
_MOST_CUTS = 12
_FIRST_PRUNING = 1000
_OPTIONS = (torch.dtype, torch.device, str, type(None))
"""The types of the arguments that say how to make a tensor, and are not its data."""


def merged(sources: list[Sources]) -> Sources:
    """It keeps the order of the operands, since a loss takes the prediction before the target."""
    if not sources:
        return UNKNOWN
    if sources.count(sources[0]) == len(sources):
        return sources[0]
    cuts: list[Cut] = []
    guessed: list[Cut] = []
    for source in sources:
        cuts += source.cuts
        guessed += source.guessed
    return Sources(_first_distinct(cuts), _first_distinct(guessed))


def _first_distinct(cuts: list[Cut]) -> tuple[Cut, ...]:
    return tuple(dict.fromkeys(cuts))[:_MOST_CUTS]


def _is_whole_number(value: object) -> bool:
    if type(value) is float:
        return value.is_integer()
    return type(value) is int or type(value) is bool


class Provenance:
    def __init__(self) -> None:
        self._by_memory: dict[int, tuple[weakref.ref[torch.UntypedStorage], Sources]] = {}
        self._by_number: dict[int, tuple[float, Sources]] = {}
        """Each entry holds its float, so that no other object can get the same id."""
        self._last_conversion = UNKNOWN
        """The guess for new data: the value that was last converted to Python or NumPy."""
        self._last_array = UNKNOWN
        self._prune_at = _FIRST_PRUNING

    def of(self, tensor: torch.Tensor) -> Sources:
        if not self._by_memory:
            return UNKNOWN
        memory = tensor_info.memory_of(tensor)
        if memory is None:
            return UNKNOWN
        known = self._by_memory.get(id(memory))
        if known and known[0]() is memory:
            return known[1]
        # The trace does not see from_numpy(). Its result borrows memory, which cannot be resized.
        if self._last_array is not UNKNOWN and not memory.resizable():
            return self._last_array
        return UNKNOWN

    def assign(self, tensor: torch.Tensor, sources: Sources) -> None:
        memory = tensor_info.memory_of(tensor)
        if memory is not None:
            self._by_memory[id(memory)] = weakref.ref(memory), sources
        if len(self._by_memory) > self._prune_at:
            self._forget_dead_memory()

    def _forget_dead_memory(self) -> None:
        for key, (memory, _) in list(self._by_memory.items()):
            if memory() is None:
                del self._by_memory[key]
        self._prune_at = _FIRST_PRUNING + 2 * len(self._by_memory)

    def of_number(self, number: float) -> Sources:
        known = self._by_number.get(id(number))
        return known[1] if known else UNKNOWN

    def of_data(self, values: Sequence[object]) -> Sources:
        """For the numbers or arrays that a new tensor is made from."""
        known = []
        for value in values:
            if type(value) is float and (sources := self.of_number(value)) is not UNKNOWN:
                known.append(sources)
        if any(sources.cuts or sources.guessed for sources in known):
            return merged(known)
        data = [value for value in values if not issubclass(type(value), _OPTIONS)]
        if not all(map(_is_whole_number, data)):
            return self._last_conversion
        # Whole numbers are constants, as in torch.tensor(0.0), unless an index was just converted.
        guessed = tuple(cut for cut in self._last_conversion.guessed if cut.reason == "discrete")
        return Sources((), guessed) if guessed else UNKNOWN

    def note_conversion(self, value: object, sources: Sources) -> None:
        """`value` is the Python number, list or array that a tensor with these sources gave."""
        self._last_conversion = Sources((), sources.cuts + sources.guessed)
        for cut in sources.cuts:
            cut.escaped = True
        if type(value) is float:
            for cut in sources.cuts:
                cut.total = (cut.total or 0.0) + value
            bound_by_tensor(self._by_number)
            self._by_number[id(value)] = value, sources
        elif type(value) not in (list, int):
            self._last_array = self._last_conversion

    def forget_conversions(self) -> None:
        self._last_conversion = UNKNOWN
        self._last_array = UNKNOWN

    def forget(self) -> None:
        """Values change while nothing is traced, but a frozen parameter stays one."""
        self._by_number.clear()
        for key, (_, sources) in list(self._by_memory.items()):
            is_frozen = len(sources.cuts) == 1 and sources.cuts[0].reason == "frozen"
            if not is_frozen:
                del self._by_memory[key]
