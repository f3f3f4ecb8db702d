"""The ledger of gradients: what was last done to the .grad of each leaf, and when."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

from gradsan.model.tables import bound_by_tensor

Entry = Literal[
    "filled",
    "read",
    "inspected",
    "replaced",
    "scaled",
    "unscaled",
    "clipped",
    "reduced",
    "cleared",
    "applied",
]
"""Anything but torch.nn can have "read" a gradient. The user's own code has also "inspected" it."""


class Ledger:
    """Time is the number of backward calls begun. Only walked and traced steps leave entries."""

    def __init__(self) -> None:
        self._times: defaultdict[Entry, dict[int, int]] = defaultdict(dict)

    def record(self, entry: Entry, leaves: Iterable[int], time: int) -> None:
        times = self._times[entry]
        bound_by_tensor(times)
        times.update(dict.fromkeys(leaves, time))

    def last(self, entry: Entry, leaves: Iterable[int]) -> int:
        """When it was last done to any of them; 0 if never."""
        times = self._times[entry]
        return max((times.get(leaf, 0) for leaf in leaves), default=0)

    def forget(self, leaf: int) -> None:
        for times in list(self._times.values()):  # a traced thread may add an entry meanwhile
            times.pop(leaf, None)
