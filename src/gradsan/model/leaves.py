"""What the live process tells of leaves: whether they train, and where the program keeps them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from gradsan.model.events import Call
from gradsan.model.graph import Graph
from gradsan.model.holder import Holder
from gradsan.model.site import Site


@dataclass(slots=True)
class LeafState:
    identity: int
    size: int = 1
    is_parameter: bool = True
    optimizers: frozenset[int] = frozenset()
    first_step: int | None = None
    """When a walked call first reached it, from `since` on."""
    changed: bool | None = False
    """Whether it has been trained from `since` on. None until a GPU has answered."""
    has_gradient: bool | None = True
    """Whether some element of its .grad is not zero."""
    requires_grad: bool = True
    since: int = 0
    """The step in which it was first seen, or in which the audit last found that it had stalled."""
    trained_by: Call | None = None
    """If it has trained and then stopped: the first call that reached it then."""
    has_moved: bool = False
    """Whether any audit has found its values changed."""
    moved: bool | None = None
    """Whether the last audit did. None if its values have not been compared."""
    still_since: int = 0
    """The step from which no audit has found a change."""
    is_finite: bool = True


class Gradient(NamedTuple):
    optimizers: frozenset[int]
    stamp: tuple[int, int] | None
    """It changes when .grad is replaced or written to, unless through .data. None if .grad is."""


class Reply(Protocol):
    @property
    def value(self) -> bool | None:
        """None until a GPU has answered."""


class Owner(NamedTuple):
    """One of the objects on the way from a variable to a leaf."""

    identity: int
    kind: Literal["module", "container", "tensor", "object"]
    in_eval_mode: bool = False


class Place(NamedTuple):
    holder: Holder
    owners: tuple[Owner, ...]
    """The variable's value first, the tensor last."""
    is_copy: bool = False
    """What is kept there is the result of an op on the leaf, such as .to(device)."""

    @property
    def in_eval_mode(self) -> bool:
        """Whether the innermost module that holds it is."""
        modules = [owner for owner in self.owners if owner.kind == "module"]
        return bool(modules) and modules[-1].in_eval_mode


class StaleNodes(NamedTuple):
    """Nodes that run again, above leaves whose values have changed since they last ran."""

    earlier: Call
    nodes: list[int]
    leaves: list[int]
    """Both are indices into the graph of the call under way."""


class NonLeafGradRead(NamedTuple):
    """The program read .grad of a tensor that is no leaf."""

    site: Site
    graph: Graph | None
    """It has the tensor's node as its root; None if the tensor could not be found."""
