"""The errors of PyTorch's engine, each with what the live process showed when it was raised."""

from dataclasses import dataclass, field

from gradsan.model.events import Call, Cut
from gradsan.model.graph import Node, Save
from gradsan.model.holder import Holder
from gradsan.model.site import Stack


@dataclass
class Failure:
    """A backward call has raised."""

    call: Call


@dataclass
class FreedGraph(Failure):
    """The pass came to a node whose saved tensors were freed."""


@dataclass
class Overwrite(Failure):
    """The pass came to a saved tensor that has been written to."""

    saver: Node | None = None
    """None if the node does not show its saves."""
    save: Save | None = None
    holders: list[Holder] = field(default_factory=list)
    """The variables that share the tensor's memory."""
    optimizers: frozenset[int] = frozenset()
    recorded_write: Stack = ()
    """The first write after the save that made a node, if a variable leads to it."""
    module_note: str = ""
    """Set if the tensor belongs to a layer that is known to write to it."""


@dataclass
class Detached(Failure):
    """The output does not require grad."""

    cuts: tuple[Cut, ...] = ()
    """Those that it comes from, in the order of the operands."""
    guessed: tuple[Cut, ...] = ()
    """Those that it may come from, by way of Python numbers or NumPy."""
    grad_mode: bool = True


@dataclass
class UnusedInput(Failure):
    """A tensor whose gradient was asked for is not in the graph."""

    identity: int = 0
    holders: list[Holder] = field(default_factory=list)
    made: Stack = ()
    """Of its node, if it has one."""
    requires_grad: bool = True
    leaves: frozenset[int] = frozenset()
    """Those that it is computed from, or itself."""
    cuts: tuple[Cut, ...] = ()
    """If it does not require grad, those that it comes from."""
