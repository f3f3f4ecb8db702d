"""What the launcher and a watched process tell each other in the trial of a fix."""

from dataclasses import dataclass, field

NEEDED_STEPS = 5
"""A patched program must get this far past the fault."""
WANTED_STEPS = 60
"""A trial goes this far if that takes under `QUICK_SECONDS`, since a leak needs many steps."""
QUICK_SECONDS = 20.0
GRACE_SECONDS = 2.0
"""It goes on at least this long, so that a small program also runs the code after its loop."""
FIRST_STEPS, STRIDE = 20, 100
"""Gradients are measured in the first steps, and then once in each stride."""
SORTS = {
    "parameter": "parameter",
    "buffer": "buffer",
    "mode": "module mode",
    "setting": "optimizer field",
    "schedule": "optimizer field",
    "optimizer": "optimizer field",
    "generator": "random generator",
    "variable": "variable",
    "number": "variable",
}
"""The sorts of state, each with the user's word for it.

A setting belongs to a group of parameters, and a schedule is how far a scheduler has got.
A number is a variable that holds no tensor or array.
"""


@dataclass(slots=True)
class Orders:
    most_steps: int
    past: int | None = None
    """The step of the fault to mend. None for the first run, which goes on until it finds one."""
    as_far_as: int = 0
    """The last step of the run that this one is compared with."""
    retains_everything: bool = False
    """Keeps every graph and a copy of each save, to measure what a failing call would have sent."""
    replacements: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class Sketch:
    """Stands for a gradient. The sketch of a sum of gradients is the sum of their sketches."""

    sums: list[float] = field(default_factory=list)
    """Empty if the values could not be read."""
    norm: float = 0.0
    """For a sum, the sum of the norms: rounding errors grow with that."""

    def __add__(self, other: "Sketch") -> "Sketch":
        return Sketch(
            [a + b for a, b in zip(self.sums, other.sums, strict=False)], self.norm + other.norm
        )


@dataclass(slots=True)
class Measure:
    step: int
    what: str
    """One of "backward", "grad", "failed" and "update"."""
    gradients: dict[str, Sketch] = field(default_factory=dict)
    """What the call sent to each leaf, or what the optimizer followed. Keys hold across runs."""
    loss: float | None = None
    held: list[str] = field(default_factory=list)
    """All parameters of the optimizer."""
    coarse: bool = False
    """Whether half precision or a GPU's order of summing was involved."""
    scaled: bool = False
    """Whether a GradScaler multiplied the loss, so that gradients may overflow without harm."""


@dataclass(slots=True)
class Value:
    sort: str
    """One of SORTS."""
    sketch: Sketch
    size: int = 1
    coarse: bool = False
    writes: int = 0
    """How often it has been written to in place."""
    trained: bool = False
    """Whether an optimizer holds it, or a gradient has reached it."""


@dataclass(slots=True)
class Snapshot:
    """All that the program holds at one moment."""

    step: int
    moment: str
    """One of "backward", which is before the step's first call, "update" and "end"."""
    values: dict[str, Value]
    """By their names in a sentence."""
    loss: float = 0.0
    """The sum over the step's calls so far, with the one that is about to run."""
    nodes: int = 0
    """How many nodes of the graph had been made by then."""


@dataclass(slots=True)
class Progress:
    step: int = 0
    updates: int = 0
    rank: int = 0
    stopped: bool = False
    names: dict[str, str] = field(default_factory=dict)
    """Of parameters, by key."""
    measures: list[Measure] = field(default_factory=list)
    """Each message has those since the one before."""
    snapshots: list[Snapshot] = field(default_factory=list)
    """Likewise."""
