"""The errors of autograd, each with what the live process showed when it was raised."""

from dataclasses import dataclass, field
from typing import Literal

from gradsan.model.events import Call, CustomFunction, Cut, Mismatch, NonFiniteOp, Replica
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
    kept: list["KeptValue"] = field(default_factory=list)


@dataclass
class KeptValue:
    """A tensor without a graph that an object holds. It was cut, or replaced one with a graph."""

    holder: Holder
    cuts: tuple[Cut, ...]
    made: Stack
    """Of the tensor with a graph that was seen in its place; empty if none was."""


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


@dataclass
class BadGradients(Failure):
    """A custom Function's backward gave too many or too few gradients, or one of a wrong form."""

    function: CustomFunction
    node: Node
    counts: tuple[int, int] | None = None
    """Expected and given."""
    position: int | None = None
    shapes: tuple[str, str] | None = None


@dataclass
class RecomputeFailed(Failure):
    """PyTorch found that a checkpointed region had saved other tensors the second time."""

    mismatch: Mismatch | None = None
    """None if the step was not traced."""


@dataclass
class ReadyTwice(Failure):
    """DistributedDataParallel got a second gradient for a parameter in one step."""

    replica: Replica
    leaf: int
    region: Stack = ()
    """The reentrant checkpoint that sent it, if one did."""


@dataclass
class Uncaught:
    """An exception from outside any backward call has ended the program, block, test or cell."""

    stack: Stack


@dataclass
class Unreduced(Uncaught):
    """DistributedDataParallel still waits for the gradients of the step before."""

    replica: Replica
    leaves: list[int]


@dataclass
class NonFiniteInput(Uncaught):
    """Something has refused a NaN or an infinity."""

    forward_op: NonFiniteOp


Refusal = Literal[
    "leaf",
    "view",
    "numpy",
    "deepcopy",
    "pickle",
    "inference",
    "non-scalar",
    "optimizer",
    "flag",
    "out",
]


@dataclass
class Suspect:
    """A tensor that is of the sort that was refused."""

    holders: list[Holder]
    made: Stack = ()
    op: str = ""
    shape: tuple[int, ...] = ()
    leaf_made: Stack = ()
    """Where it became a leaf, or the tensor that it is a view of did."""
    is_weight: bool = False
    is_operand: bool = False
    """The library function that raised had it at hand."""
    is_loaded: bool = False
    """The user's code that failed loads a variable that holds it."""


@dataclass
class Refused(Uncaught):
    """Autograd does not allow an operation."""

    refusal: Refusal
    suspects: list[Suspect]
