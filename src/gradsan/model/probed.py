"""The events that probes report: what happens to gradients and weights outside the graph."""

from dataclasses import dataclass
from typing import Literal, Protocol

from gradsan.model.events import Call, Replica
from gradsan.model.leaves import Reply
from gradsan.model.ranks import RankLog
from gradsan.model.site import Stack


class Percentage(Protocol):
    @property
    def number(self) -> int | None:
        """None until a GPU has answered."""


@dataclass(slots=True)
class Clip:
    """Gradients were clipped, after a walked backward call or before the first."""

    stack: Stack
    before: int
    """How many backward calls had begun."""
    limit: float | None
    """None if it is a tensor."""
    by_norm: bool
    leaves: frozenset[int]
    with_gradient: frozenset[int]
    is_used_up: bool = False
    """It was given an iterator that had already run out."""
    is_scale_large: Reply | None = None
    """Set if a GradScaler had multiplied the loss."""
    scale: float | None = None
    """That factor, if it could be read without waiting for a GPU."""
    unscaled: frozenset[int] = frozenset()
    """The optimizers whose gradients had been divided by it again."""


@dataclass(slots=True)
class FrozenStep:
    """An optimizer stepped while some of its weights were frozen and had a .grad."""

    optimizer: int
    moved: dict[int, Reply]
    """For each of those, whether the step changed it."""


@dataclass(slots=True)
class HalfStep:
    """An optimizer stepped weights that are held in half precision."""

    optimizer: int
    steps: int
    """For how many steps it has been doing that."""
    dtype: str
    stuck: dict[int, Percentage]
    """For each weight: of its sampled values with a gradient, the share that has never changed."""


@dataclass(slots=True, eq=False)
class EvalMode:
    """A model was put into eval mode."""

    stack: Stack
    step: int
    leaves: frozenset[int]
    trained_by: frozenset[Stack]
    """The backward calls of the time when it was trained in training mode."""
    was_uniform: bool
    """Whether all of its parts were in training mode then."""
    recurs: bool = False
    """Whether its line has run again in a later step."""
    validated: frozenset[int] = frozenset()
    """Those of its leaves that its forward pass then used with grad mode off."""


@dataclass(slots=True)
class CallInEvalMode:
    """A walked call filled the gradients of a model that is still in eval mode."""

    call: Call
    mode: EvalMode
    layers: list[str]
    """The types of its layers that act differently for that."""


@dataclass(slots=True)
class DropoutInEvalMode:
    """Values were dropped at random by a module that is in eval mode."""

    stack: Stack
    module: str
    """Its type."""
    rate: float
    cause: Literal["default", "asked", "attention", "new layer"]
    """A function's `training` argument was left at its default or was given; or it was
    attention's `dropout_p`; or it was a Dropout layer that is no part of the model."""
    mode: EvalMode


@dataclass(slots=True)
class LiveStateUsed:
    """A state_dict was loaded or saved after a step or a load had changed the weights it shares."""

    taken: Stack
    taken_in: int
    times_taken: int
    """How often that line has taken one."""
    used: Stack
    use: Literal["loaded back", "loaded", "saved"]


@dataclass(slots=True)
class SelfAverage:
    """A part of a weight was added to that same weight, where a running average wants a copy."""

    stack: Stack
    leaf: int
    keeps_values: bool
    """False for `mul_(0.99).add_(...)`, which also shrinks the weight."""


@dataclass(slots=True)
class Converted:
    """Weights that DDP had wrapped were given another dtype or device."""

    stack: Stack
    replica: Replica
    leaves: frozenset[int]


@dataclass(slots=True)
class UnseenWrite:
    """A saved tensor was changed, unseen by autograd's check, before the call that needs it."""

    call: Call
    saved: Stack
    op: str
    written: Stack
    route: Literal["data=", "data", "numpy"]
    is_parameter: bool


@dataclass(slots=True)
class Checksums:
    """One rank's weights, for the launcher to compare with those of the others."""

    log: RankLog
    leaves: list[int]
