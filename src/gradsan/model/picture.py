"""A graph folded down to what a person can take in. Part of the JSON format."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Box:
    """One node, several folded into one, or something that happened to them."""

    title: str
    op: str = ""
    shape: str = ""
    place: str = ""
    source: str = ""
    band: str = ""
    nodes: int = 1
    saved_bytes: int = 0
    """A tensor that several boxes save counts in the first."""
    saves: list[str] = field(default_factory=list)
    marks: list[str] = field(default_factory=list)
    """Any of: output, leaf, shared, freed, modified, fault, fails, nan, event, frees, and input
    (which comes from outside a box)."""
    remark: str = ""
    order: int | None = None
    """Its place in the backward pass; None if it does not run."""
    inside: "Picture | None" = None
    """What it unfolds into."""
    module: str = ""
    lines: int = 1
    """How many lines made its nodes. `place`, `source` and `shape` are those of the last node."""


@dataclass(slots=True)
class Arrow:
    """From one box to another, by index, in the direction of the forward pass."""

    tail: int
    head: int
    style: str = "plain"
    """plain, path (the way to the fault), fault (the step that is wrong) or event."""
    label: str = ""


@dataclass(slots=True)
class Picture:
    boxes: list[Box] = field(default_factory=list)
    arrows: list[Arrow] = field(default_factory=list)
    caption: str = ""
    classes: dict[str, str] = field(default_factory=dict)
    """The class of each module, by its name. Only the outermost picture has them."""
