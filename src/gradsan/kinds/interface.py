"""What a kind of finding implements (Detector), and what it may ask about the program (Context).

A leaf is a tensor that requires grad and that no op made, such as a weight. Detectors know leaves
by their id(), and optimizers by a number. docs/plug-ins.md has an example of a detector.
"""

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
"""How watching ended.

"finished": the program ran to its end.
"block": a `with` block did, and the program goes on.
"cut short": the program crashed or was stopped.
"""


@dataclass
class Provisional:
    """A suspicion: true of the run so far. It becomes a finding if it still stands at the end."""

    finding: Finding
    likely: bool = False
    """Whether it counts at once where that can be undone: in `watch().findings` and in `fix`."""
    unless: "Callable[[Context], object] | None" = None
    """Called after each walked call and at the end. A true result withdraws the suspicion."""
    awaits_turn: bool = False
    """The suspicion is that something has not happened yet, such as an optimizer's step.

    A run that is cut short soon afterwards does not prove it.
    """


@dataclass
class Retraction:
    """Withdraws an earlier finding or suspicion."""

    finding: Finding


Verdict = Finding | Provisional | Retraction


class Context(Protocol):
    """A detector's view of the program, in plain data. Valid only during the hook that got it."""

    history: History
    ending: Ending | None
    """Set in `on_end`."""

    def scene(self, *, named: bool = True) -> Scene:
        """The graph of the backward call under way. Naming its nodes costs a search of the heap."""

    def oldest_step(self) -> int | None:
        """The earliest step that made a node of the current call's graph.

        This costs far less than `scene`. It gives None if only `scene` can tell.
        """

    def leaves(self, *, wait: bool = False) -> dict[int, LeafState]:
        """The leaves whose .grad the current call fills, and those that optimizers hold.

        With `wait`, it waits for any results that a GPU is still computing.
        """

    def gradients(self) -> dict[int, Gradient]:
        """The .grad of each leaf in `leaves()`.

        It is empty if several threads train, since reading .grad could then crash.
        """

    def stamps(self) -> dict[int, tuple[int, int] | None]:
        """Like `gradients()`, but quicker: only the stamps, which change when a .grad does."""

    def owners(self) -> dict[int, frozenset[int]]:
        """The optimizers of each leaf that has any."""

    def has_gradient(self, leaves: Collection[int]) -> Reply:
        """Whether the .grad of any of these leaves has an element that is not zero, at this moment.

        A GPU answers later, so the reply may be kept after the hook returns.
        """

    def gradient_norm(self, leaves: Collection[int]) -> float | None:
        """The total norm of these leaves' .grad. None if reading it would wait for a GPU."""

    def places(self, leaves: set[int]) -> dict[int, Place]:
        """Where the program keeps these leaves. One that only an optimizer holds has no place."""

    def search_gave_up(self) -> bool:
        """Whether the thorough search of the program's variables ran out of time."""

    def stale_nodes(self) -> list[StaleNodes]:
        """The nodes that are about to run again, though the leaves under them have changed.

        Ask in `on_backward` of a walked call. Leaves are compared from the first time it is asked.
        """

    def live_steps(self, more_than: int = 0) -> int:
        """How many steps have nodes that are still alive.

        If there are at most `more_than`, it may skip the count and give 0.
        """

    def holding_variables(self, *, thorough: bool) -> list[HoldingVariable]:
        """The variables that hold graphs."""

    def unnamed_holding_variables(self) -> list[HoldingVariable]:
        """All living tensors with graphs, whoever holds them, by the line that made them."""

    def has_custom_functions(self) -> bool:
        """Whether the program, or a library other than PyTorch, defines an autograd.Function."""

    def in_eval_mode(self) -> bool:
        """Whether nearly all of the modules at hand are in eval mode."""

    def user_asked_to_retain(self) -> bool:
        """Whether the user passed retain_graph=True to the library that makes the current call."""

    def findings(self) -> list[Finding]:
        """The findings of all kinds so far."""

    def causes(self) -> set[str]:
        """The `cause` of each finding so far, silenced ones too. A cause starts with its kind."""

    def share(self, log: RankLog) -> None:
        """Sends checksums to the launcher, which sees all ranks."""

    def walk_in(self, step: int) -> None:
        """Asks that the calls of this step be walked."""

    def trace_next(self) -> None:
        """Asks that the rest of this step and the next be traced and walked."""

    def follow(self, leaves: frozenset[int]) -> None:
        """Asks that the next step be traced, with a Use event for each op on these leaves."""


class Detector:
    """Finds one kind. The docstring of its module is the kind's manual page."""

    kind: ClassVar[str]
    needs: ClassVar[tuple[type, ...]] = ()
    """The types of event and failure that it wants. Only what some detector needs is recorded."""
    flag: ClassVar[str | None] = None
    """The option without which it is not started."""
    least_steps: int = 0
    """The report of a shorter run says that it was too short for this kind. A hook may raise it."""
    every_call: ClassVar[bool] = False
    """Whether `on_backward` must see each call even of a repeating loop, which slows the run."""

    def on_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        """Called before a backward call runs, while its nodes are as earlier calls left them."""
        return ()

    def after_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        """Called after a backward call has succeeded, if its graph was walked."""
        return ()

    def on_event(self, event: Any, seen: Context) -> Iterable[Verdict]:
        """Called for each event whose type is in `needs`."""
        return ()

    def on_error(self, failure: Any, seen: Context) -> Iterable[Verdict]:
        """Called to diagnose an error that a backward call raised, or that ended the run."""
        return ()

    def on_end(self, seen: Context) -> Iterable[Verdict]:
        """Called when watching ends."""
        return ()
