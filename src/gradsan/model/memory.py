"""What holds the memory of a step. Part of the JSON format."""

from dataclasses import dataclass, field

from gradsan.model.printing import as_text


@dataclass(slots=True)
class Saved:
    """Tensors of one shape that one op keeps for backward."""

    op: str
    name: str
    """PyTorch's name for it: `result` is the op's output, and `self` its first input."""
    shape: list[int]
    dtype: str
    count: int
    bytes: int


@dataclass(slots=True)
class Row:
    name: str
    bytes: int
    source: str = ""
    """For a line, its text; for repeated blocks, or a module that has only a number, the class."""
    tensors: list[Saved] = field(default_factory=list)
    """The largest."""
    bytes_per_step: int = 0
    """For a variable, by how much it grows."""
    blocks: int = 0
    """For repeated blocks, how many there are."""


@dataclass(slots=True, repr=False)
class Memory:
    """Each table has its largest row first. Those by line, module and op add up to `saved_bytes`.

    That by module is empty if the modules were not recorded.
    """

    saved_bytes: int
    by_line: list[Row]
    by_module: list[Row]
    by_op: list[Row]
    checkpointing: list[Row] = field(default_factory=list)
    """About how much would be released if a module alone were checkpointed."""
    outliving: list[Row] = field(default_factory=list)
    """The variables that hold a graph, or more and more tensors, after the backward pass."""
    parameter_bytes: int = 0
    gradient_bytes: int = 0
    optimizer_bytes: int = 0
    step: int | None = None
    modules_inferred: bool = False
    """Only in the reports of earlier versions."""
    notes: list[str] = field(default_factory=list)
    repeated: list[Row] = field(default_factory=list)
    """Modules of one class whose names differ only in a number, each with all that is inside it."""

    def __repr__(self) -> str:
        return as_text(self)
