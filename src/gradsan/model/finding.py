"""Findings and reports. Their fields are the JSON format: add to them, never rename."""

from dataclasses import dataclass, field

from gradsan import model
from gradsan.model.printing import as_text
from gradsan.model.site import Site

SCHEMA = 1

KINDS = (
    "carried-state",
    "computed-once",
    "shared-graph",
    "modified-in-place",
    "no-graph",
    "forbidden-operation",
    "checkpoint-mismatch",
    "unreduced-parameter",
    "diverged-replicas",
    "wrong-backward",
    "nan-gradient",
    "graph-leak",
    "stale-graph",
    "constant-gradient",
    "non-leaf-grad",
    "cut-term",
    "zero-gradient",
    "lost-update",
    "untrained-parameter",
    "step-order",
    "ineffective-clip",
    "frozen-but-updated",
    "wrong-mode",
    "aliased-weights",
    "needless-retain",
)
"""The built-in kinds, likeliest root cause first: a kind often brings on those after it."""


CHANGES = ("nothing", "later-steps", "one-loss", "gradients", "updates", "model")
"""What a fix may change. Each includes those before it. docs/fixing.md says what is checked."""


@dataclass(frozen=True, slots=True)
class Edit:
    """Replaces the characters from `start` to `end` of a file."""

    file: str
    start: int
    end: int
    text: str


@dataclass(slots=True)
class Patch:
    edits: list[Edit]
    digests: dict[str, str]
    """The text that each file must still have."""
    preview: list[str]


@dataclass(slots=True)
class Fix:
    kind: str
    summary: str
    effect: str = ""
    """What it does to gradients."""
    patches: list[Patch] = field(default_factory=list)
    """Ways to make the fix, best first."""
    rival: bool = False
    """The run cannot tell whether this fix or the first one is meant."""
    changes: str | None = None
    """One of CHANGES. `gradsan fix` refuses an edit that changes more. None allows the most."""


@dataclass(slots=True)
class Event:
    """One line of a finding's story."""

    label: str
    site: Site | None = None
    step: int | None = None
    source: str = ""
    underline: tuple[int, int] | None = None
    remark: str = ""


@dataclass(slots=True)
class Finding:
    kind: str
    message: str
    severity: str = "warning"
    names: list[str] = field(default_factory=list)
    origin: Site | None = None
    trigger: Site | None = None
    fixes: list[Fix] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    why: str = ""
    avoid: str = ""
    """The tempting change that would be wrong here, and why."""
    notes: list[str] = field(default_factory=list)
    step: int | None = None
    ranks: list[int] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)
    growth: list[tuple[int, int]] = field(default_factory=list)
    """For a leak: steps, each with the number of nodes held up to it."""
    picture: "model.picture.Picture | None" = None
    evidence: str | None = None
    """Whether the origin was "observed" or "inferred". None if unknown, or without one."""
    raises: bool = False
    """Whether PyTorch raised an exception for it."""
    growth_unit: str = "step"
    """What `growth` counts: "step", or "round" for a loop without backward calls."""

    @property
    def cause(self) -> str:
        """Equal for findings that one change would mend, from whichever process or step."""
        if self.origin is None:
            return f"{self.kind} {self.trigger and self.trigger.line} {self.names[:1]}"
        return f"{self.kind} {self.origin.file}:{self.origin.line}"

    @property
    def priority(self) -> tuple[bool, int]:
        return self.severity != "error", KINDS.index(self.kind) if self.kind in KINDS else len(
            KINDS
        )

    def __str__(self) -> str:
        return as_text(self)

    def __repr__(self) -> str:
        return f"<{self.severity}[{self.kind}]: {self.message}>"


@dataclass(slots=True)
class Crash:
    """The exception that ended a process."""

    error: str
    site: Site | None = None
    diagnosed: bool = False
    """Whether a finding explains it."""


@dataclass(slots=True)
class Weights:
    """What the audit saw. A weight is one tensor, such as a layer's bias."""

    trained: int = 0
    stopped: int = 0
    """Of those that trained, how many had stood still for a while at the last audit."""
    frozen: int = 0
    idle: int = 0
    """They require grad, and never changed."""
    unread: int = 0
    """Their values could not be compared."""
    not_finite: int = 0
    """Of all these, how many held a NaN or an infinity at the last audit."""
    updates: int = 0
    still_since: int | None = None
    """If no weight was moving at the last audit: the step from which none had."""


@dataclass(slots=True)
class Report:
    findings: list[Finding]
    schema: int = SCHEMA
    command: list[str] = field(default_factory=list)
    exit_status: int | None = None
    """None while the program runs."""
    processes: int = 0
    backward_calls: int = 0
    steps: int = 0
    silenced: int = 0
    notices: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    crash: Crash | None = None
    too_short_for: list[str] = field(default_factory=list)
    """The kinds that take more steps to find than the run had."""
    memory: "model.memory.Memory | None" = None
    """From `gradsan memory`, or after the program has run out of memory."""
    gradients: "model.gradients.Gradients | None" = None
    weights: Weights | None = None
    """Those of the process that made the most updates."""
    compiled: bool = False
    """Whether code ran under torch.compile, where its ops cannot be traced."""
    rank_logs: "list[model.ranks.RankLog]" = field(default_factory=list)
    """Checksums of weights, if some ranks ran elsewhere. `gradsan report` compares them."""
    comparison: "model.comparison.Comparison | None" = None
    """From `gradsan compare`."""
    stopped_after: int | None = None
    """The number given to `--steps`, if that stopped the program."""
