"""The outcome of `gradsan compare`. The fields are in the JSON report: add, but never rename."""

from dataclasses import dataclass, field

from gradsan.model.printing import as_text
from gradsan.model.site import Site

SIDES = ("first", "second")


@dataclass(slots=True)
class Difference:
    """Both figures are relative to the size of the first run's gradient or change."""

    difference: float | None
    """None if one side has no such thing, or one that is not finite."""
    tolerance: float

    @property
    def is_beyond_tolerance(self) -> bool:
        return self.difference is None or self.difference > self.tolerance


@dataclass(slots=True)
class Row:
    """One weight, in each update. An entry is None where neither run has anything to compare."""

    name: str
    gradients: list[Difference | None] = field(default_factory=list)
    changes: list[Difference | None] = field(default_factory=list)


@dataclass(slots=True)
class Line:
    """A line of one of the two programs."""

    side: str
    site: Site
    source: str = ""
    remark: str = ""


@dataclass(slots=True, repr=False)
class Comparison:
    same: bool | None
    """None if there is no verdict."""
    message: str
    first: str = ""
    second: str = ""
    update: int | None = None
    """The first that differs, counted from 1."""
    what: str | None = None
    """The first thing that differs: "loss", "gradients" or "update"; or why there is no verdict."""
    parameters: list[str] = field(default_factory=list)
    ratio: float | None = None
    """Second over first, if one factor explains the difference."""
    origin: Site | None = None
    lines: list[Line] = field(default_factory=list)
    """The origin, and its counterpart in the other program."""
    hints: list[str] = field(default_factory=list)
    """How they differ, or what to do."""
    notes: list[str] = field(default_factory=list)
    updates: int = 0
    """How many were compared."""
    only_in_first: list[str] = field(default_factory=list)
    only_in_second: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    noise_is_measured: bool = False
    """Otherwise the tolerance is only the rounding of float32."""
    output: list[str] = field(default_factory=list)
    """The last lines of a side that failed."""

    @property
    def status(self) -> int:
        """As diff gives it."""
        return {True: 0, False: 1, None: 2}[self.same]

    def __repr__(self) -> str:
        return as_text(self)
