"""What a kind of finding implements, and what it may ask. docs/plug-ins.md has an example."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

from gradsan.model.events import Call
from gradsan.model.finding import Finding
from gradsan.model.held import HoldingVariable
from gradsan.model.history import History
from gradsan.model.leaves import Gradient, LeafState, Place, Reply, StaleNodes
from gradsan.model.ranks import RankLog
from gradsan.model.scene import Scene

Ending = Literal["finished", "block", "cut short"]
"""The program ran to its end; a `with` block did, and the program goes on; or it crashed or was stopped."""


@dataclass
class Provisional:
    """A suspicion: true of the run so far. It is a finding if it still stands when the run ends, however old it is."""

    finding: Finding
    likely: bool = False
    """Whether it counts at once where that can be undone: in `watch().findings`, and for `gradsan fix`."""
    unless: "Callable[[Context], object] | None" = None
    """Asked after each walked call and at the end. The suspicion is withdrawn as soon as this is true."""
    awaits_turn: bool = False
    """It says that something has not happened yet, so a run that is cut short soon afterwards does not prove it."""


@dataclass
class Retraction:
    finding: Finding


Verdict = Finding | Provisional | Retraction


class Context(Protocol):
    """A detector's view of the program, all in plain data. It is valid only during the hook that got it."""

    history: History
    ending: Ending | None
    """Set in `on_end`."""

    def scene(self, *, named: bool = True) -> Scene:
        """The graph of the backward call under way. Naming its nodes costs a search of the heap."""

    def oldest_step(self) -> int | None:
        """The earliest step that made a node of that graph, at far less cost. None if only `scene` can tell."""

    def leaves(self, *, wait: bool = False) -> dict[int, LeafState]:
        """Those that the call fills and those that optimizers hold. `wait` waits for a GPU's answers."""

    def gradients(self) -> dict[int, Gradient]:
        """Of the same leaves. It is empty if several threads train, since reading .grad could then crash."""

    def stamps(self) -> dict[int, tuple[int, int] | None]:
        """Only the `stamp` of each of those, which is quicker."""

    def owners(self) -> dict[int, frozenset[int]]:
        """The optimizers of each leaf that has any."""

    def has_gradient(self, leaves: Collection[int]) -> Reply:
        """Whether the .grad of any of them has an element that is not zero, now. The reply may be kept."""

    def gradient_norm(self, leaves: Collection[int]) -> float | None:
        """Of their .grad together, now. None if that cannot be read without waiting for a GPU."""

    def places(self, leaves: set[int]) -> dict[int, Place]:
        """Where the program keeps these leaves. One that only an optimizer holds has no place."""

    def search_gave_up(self) -> bool:
        """Whether the thorough search of the program's variables ran out of time."""

    def stale_nodes(self) -> list[StaleNodes]:
        """For `on_backward` of a walked call. Leaves are compared from the first time that this is asked."""

    def live_steps(self, more_than: int = 0) -> int:
        """How many steps have nodes that are still alive. It may give 0, at no cost, for `more_than` or fewer."""

    def holding_variables(self, *, thorough: bool) -> list[HoldingVariable]:
        """The variables that hold graphs."""

    def unnamed_holding_variables(self) -> list[HoldingVariable]:
        """The living tensors with graphs, whoever holds them, by the line that made them."""

    def has_custom_functions(self) -> bool:
        """Whether the program, or a library other than PyTorch, has defined one."""

    def in_eval_mode(self) -> bool:
        """Whether nearly all of the modules at hand are."""

    def user_asked_to_retain(self) -> bool:
        """For a call that a library makes: whether the user's line passed retain_graph=True to that library."""

    def findings(self) -> list[Finding]:
        """Those of all kinds so far."""

    def causes(self) -> set[str]:
        """The `cause` of each finding so far, silenced ones too. It starts with the kind."""

    def share(self, log: RankLog) -> None:
        """Sends checksums to the launcher, which sees all ranks."""

    def walk_in(self, step: int) -> None:
        """Asks that the calls of this step be walked."""

    def trace_next(self) -> None:
        """Asks that the rest of this step and the next be traced and walked."""

    def follow(self, leaves: frozenset[int]) -> None:
        """Asks that the next step be traced, with a Use event for each op that these leaves go into."""


class Detector:
    """Finds one kind. The docstring of its module is the kind's manual page."""

    kind: ClassVar[str]
    needs: ClassVar[tuple[type, ...]] = ()
    """The types of event and failure that it wants. Only what some detector needs is recorded."""
    flag: ClassVar[str | None] = None
    """The option without which it is not started."""
    least_steps: ClassVar[int] = 0
    """The report of a shorter run says that it was too short for this kind."""
    every_call: ClassVar[bool] = False
    """Whether `on_backward` must also see the calls of a loop that is known to repeat, which slows the program."""

    def on_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        """Before a call runs. Its nodes still bear the marks of earlier calls."""
        return ()

    def after_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        """After a call whose graph was walked has succeeded."""
        return ()

    def on_event(self, event: Any, seen: Context) -> Iterable[Verdict]:
        return ()

    def on_error(self, failure: Any, seen: Context) -> Iterable[Verdict]:
        """After a call has raised, or an exception has ended the run. Its findings are the diagnosis."""
        return ()

    def on_end(self, seen: Context) -> Iterable[Verdict]:
        return ()
