"""What a program was seen to do.

A leaf is a tensor that requires grad and that no op made. Here it is known by its id().
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gradsan.model.site import Site, Stack


@dataclass(slots=True, eq=False)
class Call:
    """One call of backward() or grad()."""

    index: int
    step: int
    stack: Stack
    accumulates: bool = True
    retains: bool = False
    creates: bool = False
    library: str | None = None
    """The module that made the call on the user's behalf."""
    nested: bool = False
    """Made from inside another backward pass, as a reentrant checkpoint does."""
    thread: int = 0
    cell: int | None = None
    sequences: range = range(0)
    """The sequence numbers of the nodes that the pass itself made."""
    worker_sequence: int | None = None
    """Where they start instead, if a device's thread made them: it counts on its own."""
    top_sequence: int = 0
    traced: bool = False
    """Whether all that led up to it, since the call before, was traced."""
    leaves: frozenset[int] | None = None
    """The leaves whose .grad it fills. This and the rest are known only if it was walked."""
    depends: frozenset[int] | None = None
    """All leaves of its graph, whether it fills their .grad or not."""
    inputs: frozenset[int] = frozenset()
    cuts: frozenset["Cut"] = frozenset()
    """Those whose results went into its graph as constants."""
    rewrapped: dict[int, "Sources"] = field(default_factory=dict)
    """Its leaves that were made from the results of cuts."""
    flat: frozenset[float] = frozenset()
    """The sequence numbers of its nodes whose derivative is zero everywhere."""
    reruns: frozenset[Stack] = frozenset()
    """The earlier calls that ran, or may have run, some of its nodes."""
    freed_before: frozenset[float] | None = None
    """The nodes that were already freed when it began, if it came with no new forward pass."""
    is_scaled: bool = False
    """Whether a GradScaler multiplied its loss."""

    @property
    def api(self) -> str:
        return "backward()" if self.accumulates else "grad()"

    def has_made(self, sequence: float) -> bool:
        """Whether the pass itself made that node. A GPU's nodes lie just below its range."""
        return self.sequences.start - 1 < sequence < self.sequences.stop

    @property
    def was_walked(self) -> bool:
        return self.leaves is not None


class Update(NamedTuple):
    """One step of an optimizer, taken after `before` calls had begun."""

    optimizer: int
    before: int
    step: int
    site: Site | None
    sequence: int = 0
    """Nodes with a lower sequence number were made before it."""


@dataclass(slots=True)
class OptimizerBuilt:
    stack: Stack
    step: int = 0
    """When it got its latest group of parameters."""
    parameters_made: int = 0
    """How many nn.Parameters the program had made by then."""


@dataclass(slots=True)
class ParameterMade:
    identity: int
    stack: Stack
    number: int
    """How many were made before it."""
    step: int = 0
    is_copy: bool = False
    """Its values were copied or loaded from elsewhere."""


@dataclass(slots=True, eq=False)
class Traced:
    """Something that leaves no node, and so is seen only in the steps that are traced."""

    stack: Stack
    before: int = field(default=0, kw_only=True)
    """How many backward calls had begun."""
    sequence: int = field(default=0, kw_only=True)
    """Nodes with a lower sequence number were made before it."""


@dataclass(slots=True, eq=False)
class GradModeOff(Traced):
    library: str | None = None
    """The module that switched it off, unless the user's code did."""


Reason = Literal[
    "detach",
    "number",
    "rebuild",
    "discrete",
    "no-grad",
    "inference",
    "frozen",
    "gradient",
    "gather",
]


class Waypoint(NamedTuple):
    """A node that may be gone by the time that it is drawn."""

    name: str
    sequence: float
    stack: Stack
    shape: tuple[int, ...] | None


@dataclass(slots=True, eq=False)
class Cut(Traced):
    """A value was computed from leaves, and has no graph that leads to them."""

    reason: Reason
    op: str = ""
    leaves: frozenset[int] = frozenset()
    switch: GradModeOff | None = None
    call: Call | None = None
    """For a gradient, the call that took it."""
    escaped: bool = False
    """The value went on into Python numbers or NumPy, where the trace cannot follow it."""
    total: float | None = None
    """The sum of the single numbers that went on so; None for arrays and lists."""
    terms: frozenset[float] = frozenset()
    """The sequence numbers of the nodes that it cut off, and of those they only add or scale."""
    path: tuple[Waypoint, ...] = ()
    """One path down from the value that was cut, for a picture."""


class Sources(NamedTuple):
    """The cuts that a value comes from, and those it may come from through NumPy or numbers."""

    cuts: tuple[Cut, ...] = ()
    guessed: tuple[Cut, ...] = ()


@dataclass(slots=True, eq=False)
class Constant(Traced):
    """A scalar without a graph, or a rebuilt tensor, was added to or stacked with a graph."""

    node: float
    """The sequence number of the node that took it."""
    cuts: tuple[Cut, ...] = ()
    value: float | None = None


@dataclass(slots=True, eq=False)
class Zero(Traced):
    """A tensor of one zero was made from nothing, as a stand-in for a loss often is."""


@dataclass(slots=True, eq=False)
class Write(Traced):
    """An op wrote into a tensor."""

    op: str
    storage: int
    grad_mode: bool = True
    through_data: bool = False


@dataclass(slots=True, eq=False)
class RequiresGrad(Traced):
    """A tensor became a leaf, or was frozen."""

    identity: int
    enabled: bool = True
    cuts: tuple[Cut, ...] = ()
    """Those that its values come from."""


@dataclass(slots=True, eq=False)
class ZeroGrad(Traced):
    leaves: frozenset[int]
    """For zero_grad(), all those of the optimizer or module, whether or not they had a gradient."""


@dataclass(slots=True, eq=False)
class GradWrite(Traced):
    """The .grad of a leaf was replaced or written to, other than by clearing it."""

    leaf: int


@dataclass(slots=True, eq=False)
class HandUpdate(Traced):
    """A leaf was written to after the program had read its .grad."""

    leaf: int


@dataclass(slots=True, eq=False)
class Use(Traced):
    """An op with a graph took leaves that a detector follows, or something computed from them."""

    leaves: frozenset[int]


@dataclass(slots=True, eq=False)
class Dropped(Traced):
    """The user's function that made the result of a use let go of it, and did not return it."""

    use: Use


@dataclass(slots=True, eq=False)
class Replica:
    """A model was wrapped in DistributedDataParallel."""

    identity: int
    stack: Stack
    names: dict[int, str]
    """Of the leaves whose gradients it averages, in the order in which it numbers them."""
    rank: int
    ranks: int
    uses: dict[int, "Use"] = field(default_factory=dict)
    """The last traced op that took each of them."""
    entries: dict[int, Stack] = field(default_factory=dict)
    """For each of them, where the model was called from when a traced op first took it."""
    methods: frozenset[int] = frozenset()
    """The ids of the model's own code."""
    sizes: frozenset[int] = frozenset()
    """How many values each of them has, and all of them together."""
    group: list[int] = field(default_factory=list)
    """The ranks that take part, as the whole job numbers them."""
    was_called: bool = False
    """Whether one was seen to be used inside the wrapper's own forward pass, with grad mode on."""


class RegionOp(NamedTuple):
    """An op of a checkpointed region, or a tensor that one saved."""

    op: str
    site: Site | None
    form: str
    """Its shape and dtype."""


class Mismatch(NamedTuple):
    """The first difference between a checkpointed region and its recomputation."""

    region: Stack
    forward: RegionOp | None
    recomputed: RegionOp | None
    draws_anew: bool = False
    """Whether the recomputation was seen to draw other random numbers."""


class WrongGradient(NamedTuple):
    """A custom Function's backward disagrees with a finite difference of its forward."""

    function: "CustomFunction"
    stack: Stack
    argument: int
    given: float | None
    expected: float
    """Both are slopes along the direction of most difference. None if no gradient was given."""
    error: float
    """Relative, over all the directions that were tried."""
    factor: float | None = None
    """Set if the gradient is the right one times this."""


class CustomFunction(NamedTuple):
    name: str
    arguments: tuple[str, ...]
    """Of its forward, without ctx."""
    returns: tuple[Site, ...]
    """Where its backward returns."""


class NonFiniteOp(NamedTuple):
    """An op of the forward pass gave a NaN or an infinity."""

    stack: Stack
    op: str
    value: str
    operands: list[str]
    is_inherited: bool = False
    """An operand had one already, from where the trace does not reach, such as the data."""
    sequence: int = 0
    """Nodes with a lower sequence number were made before it, or by the op."""


@dataclass(slots=True)
class NonFinite:
    """The running call's loss is not finite, or a gradient that is not has reached a leaf."""

    call: Call
    node: int
    """The index, in that call's graph, of the node that made it."""
    value: str
    operands: list[str]
    """The saved values at the first bad element."""
    in_forward: bool = False
    forward_op: NonFiniteOp | None = None
    is_inherited: bool = False
    """The node was given the value, or is compiled or custom code that cannot be seen into."""
    is_masked: bool = False
    """The loss is finite though the forward pass was not, so something hides the value from it."""


@dataclass(slots=True)
class NonFiniteLoss:
    """The loss of the coming call is not finite. The program may yet skip the update."""

    call: Call
    maker: NonFinite | None
    """Set if the graph shows which op made it so."""


@dataclass(slots=True)
class Audit:
    """The weights have been looked at, and the leaves' states tell what was found."""

    step: int
    last_sound_step: int = 0
    """That of the last audit that found all weights finite."""
    last_move_step: int = 0
    """That of the last audit that found any leaf changed."""
    optimizers: frozenset[int] = frozenset()
    """Those that are still alive."""
    without_rate: frozenset[int] = frozenset()
    """Those of them whose learning rates are all zero."""
    is_last: bool = False
    """It is taken at the end of a run or a cell, when only optimizers lead to the weights."""
    scale_has_collapsed: bool = False
    """Whether a GradScaler has skipped so many steps in a row that its scale is next to nothing."""


@dataclass
class LongForward:
    """Many nodes have been made since the last backward call."""

    nodes: int = 0


class CellEnd:
    """A cell of a notebook has run to its end."""
