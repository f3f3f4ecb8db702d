"""What the checks for spent and unused piles have in common."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from gradsan.kinds.interface import Context
from gradsan.model.events import Call
from gradsan.model.graph import Node
from gradsan.model.held import MANY_TENSORS, HeldGraphs
from gradsan.model.holder import Holder

ENOUGH_ROUNDS = 40
"""A variable must hold the graphs of so many steps, or rounds of a loop, to be a leak."""
CYCLE_STEPS = 6
"""A Function that keeps its own output is a fault even if the cycles are collected this often."""
FEW = 3


@dataclass
class Leak:
    piles: list[HeldGraphs]
    """The same graphs, as each of their holders has them."""
    kept_by: Literal["variable", "gradient", "context", "unknown"] = "variable"
    call: Call | None = None
    """The last call that filled gradients."""
    unless: Callable[[Context], bool] | None = None
    """What would disprove the leak. None if nothing can."""
    likely: bool = True


def steps_of(nodes: Iterable[Node]) -> set[int]:
    return {node.step for node in nodes if node.step is not None}


def is_bounded(holder: Holder) -> bool:
    """Whether the collection has a greatest length, or holds many models with one graph each."""
    if any(part.bounded for part in holder.parts):
        return True
    collection = holder.collection()
    if collection is None or collection.parts[-1].size <= MANY_TENSORS:
        return False
    inside_item = holder.parts[len(collection.parts) :]
    return any(part.container == "module" for part in inside_item)
