"""What `gradsan compare` keeps of one run.

These fields are the format of a baseline: add to them, but never rename one.
"""

from dataclasses import dataclass, field

from gradsan.model.site import Site

SKETCH_SIZE = 32
Sketch = list[float]
"""Random projections of a tensor. Sketches differ and add up about as their tensors do."""
FLOAT32 = 2.0**-23
"""A precision: the distance from 1 to the next number."""


@dataclass(frozen=True, slots=True)
class SourceLine:
    site: Site
    source: str = ""
    """The text of the line, since the file may be of another revision or on another machine."""


@dataclass(slots=True)
class Weight:
    shape: list[int]
    start: Sketch
    """Its values before the first update."""
    squares: float
    """The sum of the squares of those values."""
    precision: float = FLOAT32
    is_frozen: bool = False
    is_shard: bool = False
    """Whether the sketches of all ranks have to be added up."""
    first_update: int = 1
    """The update in which it was first seen."""


@dataclass(slots=True)
class WeightUpdate:
    gradient: Sketch | None
    """What the optimizer was given: after accumulation, averaging, unscaling and clipping."""
    change: Sketch
    norm: float
    """Of the weight itself, which sets how finely a change to it is rounded."""
    group: int | None = None
    """Its index in `Update.groups`; None if the program updates it by hand."""


@dataclass(slots=True)
class Summary:
    """Sums over elements, which do not depend on how a batch is ordered, split or laid out."""

    count: int = 0
    total: float = 0.0
    absolute: float = 0.0
    squares: float = 0.0

    def __add__(self, other: "Summary") -> "Summary":
        return Summary(
            self.count + other.count,
            self.total + other.total,
            self.absolute + other.absolute,
            self.squares + other.squares,
        )

    def times(self, factor: float) -> "Summary":
        return Summary(
            self.count,
            self.total * factor,
            self.absolute * abs(factor),
            self.squares * factor * factor,
        )


@dataclass(slots=True)
class Op:
    """One op of the program, summed over all the times that it ran for one update, on all ranks."""

    name: str
    place: SourceLine
    module: str = ""
    weights: list[str] = field(default_factory=list)
    operands: list[int] = field(default_factory=list)
    """The indices of the ops whose results it took."""
    result: Summary = field(default_factory=Summary)
    first_result: Summary = field(default_factory=Summary)
    """Only the first time in each forward pass, since a loop's later rounds inherit a change."""
    gradient: Summary | None = None
    """What reached its result."""
    first_gradient: Summary | None = None
    """Only the first time in each backward pass."""
    is_scalar: bool = False
    is_tracked: bool = True
    """Whether its result requires a gradient."""
    is_cut: bool = False
    """Whether an operand required a gradient, and its result does not."""
    is_custom: bool = False
    """Whether it is a torch.autograd.Function."""
    is_inside_custom: bool = False
    part_sizes: list[float] = field(default_factory=list)
    """For a mean that gives one number: how many items it was taken over, each time."""
    data: Summary | None = None
    """The input, if this is where one first meets a weight."""
    tokens: list[int] = field(default_factory=list)
    """If that input is made of indices: how many fell into each of some buckets."""


@dataclass(slots=True)
class Draw:
    """Random numbers that a forward pass used."""

    name: str
    place: SourceLine
    values: Summary | None = None
    """None for dropout, which does not show its mask."""
    generator_states: int = 0
    """For dropout: a checksum of the generator before and after it."""


@dataclass(slots=True)
class Trace:
    ops: list[Op] = field(default_factory=list)
    """In forward order: those that the loss depends on, or only those that take data."""
    has_results: bool = True
    draws: list[Draw] = field(default_factory=list)
    writes: list[SourceLine] = field(default_factory=list)
    """The lines that changed a .grad between backward and the update, as clipping does."""


@dataclass(slots=True)
class Update:
    """All backward calls since the last update, and the optimizer steps that follow them."""

    weights: dict[str, WeightUpdate] = field(default_factory=dict)
    groups: list[dict[str, str]] = field(default_factory=list)
    """The settings of each group of parameters, with the optimizer's class."""
    loss: float | None = None
    """Summed over the backward calls, averaged over the ranks, and without a GradScaler's scale."""
    loss_factor: float = 1.0
    """By how much a GradScaler and the ranks make the gradients inside a backward pass larger."""
    calls: int = 0
    """Backward calls on one rank."""
    place: SourceLine | None = None
    """Of the optimizer's step."""
    is_skipped: bool = False
    """By a GradScaler, after an overflow."""
    ranks_agree: bool = True
    precision: float = FLOAT32
    """The coarsest that was used."""
    trace: Trace | None = None
    """None if code was compiled."""
    trace_fault: str | None = None
    """An exception of gradsan's own, which left the trace empty."""
    changes_when_compiled: bool = False
    """Whether the trace, which is of a run without torch.compile, led to other gradients."""


@dataclass(slots=True)
class Noise:
    """How far a weight's gradient and change moved, as norms, when it was rounded differently."""

    gradient: float
    change: float


@dataclass(slots=True)
class Recording:
    weights: dict[str, Weight] = field(default_factory=dict)
    updates: list[Update] = field(default_factory=list)
    ranks: int = 1
    torch: str = ""
    without_dropout: bool = False
    noise: list[dict[str, Noise]] = field(default_factory=list)
    """For each update, as far as it was measured."""

    @property
    def precision(self) -> float:
        return max((update.precision for update in self.updates), default=FLOAT32)


@dataclass(slots=True)
class Orders:
    """What a run is to record."""

    updates: int
    without_dropout: bool = False
    trace_from: int | None = None
    """From this update on, every op's result is summed. None: from the first, while it is cheap."""
    is_eager: bool = False
    perturb_from: int | None = None
    """Just before this update, each weight is moved a little, as other rounding would."""
    perturbation: float = 0.0
    """Relative to each value."""


@dataclass(slots=True)
class Message:
    """From a process of a trial to the launcher."""

    rank: int = 0
    ranks: int = 1
    torch: str = ""
    weights: dict[str, Weight] = field(default_factory=dict)
    """Those that are new."""
    update: Update | None = None
    error: str | None = None
    """The exception that ended the program."""
    fault: str | None = None
    """An exception of gradsan's own."""
