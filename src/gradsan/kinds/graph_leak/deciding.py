"""Which graphs pile up, and what would show that they are not leaked after all.

A pile is spent if backward calls have gone through it, as a list of losses is. It is unused if none has, as the outputs
of a validation are; but the log-probabilities of an episode look just the same until their backward call comes.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from gradsan.kinds.interface import Context
from gradsan.model.events import Call
from gradsan.model.graph import Node, State
from gradsan.model.held import Fate, HeldGraphs, HoldingVariable
from gradsan.model.holder import Holder
from gradsan.model.site import Stack

STEPS = 48
STEPS_AT_EXIT = 20
STEPS_TO_FIND_STORE = 16
CYCLE_STEPS = 6
"""A Function that keeps its own output is a fault even if the garbage collector comes by every few steps."""
UNNAMED_STEPS = 256
"""Cycles that the garbage collector has yet to find are no leak, so graphs that no variable holds must be many."""
ROUNDS = 40
LARGE_BYTES = 64 * 2**20
LARGE_NODES = 100_000
_FEW = 3
_LEVEL_ROUNDS = 4
_LONGEST_WAIT = 64
_COUNTED_PER_CALL = 64


@dataclass
class Leak:
    piles: list[HeldGraphs]
    """The same graphs, as each of their holders has them."""
    kept_by: Literal["variable", "gradient", "context", "unknown"] = "variable"
    call: Call | None = None
    """The last one that filled gradients."""
    unless: Callable[[Context], bool] | None = None
    """What would disprove it. None if nothing can."""
    likely: bool = True


class AwaitedLines:
    """The lines whose nodes wait for a backward call many steps later, as an actor's do while its critic learns."""

    def __init__(self) -> None:
        self.lines: set[Stack] = set()
        self._looks: Counter[tuple[Stack, int]] = Counter()

    def learn_from(self, call: Call, seen: Context) -> None:
        key = (
            call.stack,
            len(seen.history.last_made),
        )  # a new line may have brought a new term into the loss
        if call.nested or self._looks[key] >= _FEW or seen.live_steps(CYCLE_STEPS) <= CYCLE_STEPS:
            return
        self._looks[key] += 1
        if (seen.oldest_step() or 0) >= call.step - _FEW:
            return
        graph = seen.scene(named=False).graph
        old = [
            node
            for node in graph.nodes
            if not node.leaf and node.step and node.step < call.step - _FEW
        ]
        self.lines.update(node.stack for node in old)
        self.lines.difference_update(
            node.stack for node in old if node.ran_in
        )  # they run again, and did not wait

    def explain(self, held: HeldGraphs) -> bool:
        """Whether the pile is only what the last one or two such calls have used."""
        waited = [node for node in held.inner_nodes if node.stack in self.lines]
        calls = {node.ran_in for node in waited if node.ran_in}
        left_out = _steps_of(held.inner_nodes) - _steps_of(
            [node for node in held.inner_nodes if node.inputs]
        )
        return (
            len(_steps_of(waited) - left_out) > (held.rounds - len(left_out)) // 2
            and len(calls) < _FEW
        )


@dataclass
class Followed:
    piles: list[HeldGraphs]
    fate: Fate
    in_eval_mode: bool


class UnusedGraphs:
    """Follows the graphs that pile up with no backward call, to see whether one comes."""

    def __init__(self, awaited: AwaitedLines) -> None:
        self._awaited = awaited
        self._sizes: dict[str, int] = {}
        self._next_search: dict[str, float] = {}
        """In nodes since the last backward call."""
        self._followed: dict[Stack, Followed] = {}
        """This and the following are by the line that makes a pile's newest node."""
        self._used: set[Stack] = set()
        self._reported: set[tuple[Stack, bool]] = set()

    def on_backward(self, seen: Context) -> list[Leak]:
        self._sizes.clear()
        self._next_search.clear()
        return self.settle(seen) if self._followed else []

    def on_end(self, seen: Context) -> list[Leak]:
        # After a crash, or a `with` block around a forward pass alone, the backward pass may have been about to come.
        if seen.ending == "cut short":
            self.note_uses()
            return []
        is_whole_run = seen.ending == "finished" or bool(seen.history.begun)
        return self.settle(
            seen, final=is_whole_run or all(one.in_eval_mode for one in self._followed.values())
        )

    def search(self, nodes: int, seen: Context) -> list[Leak]:
        """Looks at the variables in the middle of a long forward pass."""
        leaks = []
        chains: list[tuple[HoldingVariable, HeldGraphs]] = []
        for keeper in seen.holding_variables(thorough=False):
            if held := self._growing_pile(keeper, nodes, seen):
                if held.is_collection:
                    leaks += self.follow(keeper, [held], seen)
                else:
                    chains.append((keeper, held))
        if chains:
            longest, _ = max(chains, key=lambda pair: len(pair[1].graph.nodes))
            leaks += self.follow(longest, [held for _, held in chains], seen)
        return leaks

    def _growing_pile(
        self, keeper: HoldingVariable, nodes: int, seen: Context
    ) -> HeldGraphs | None:
        # What one call of a module keeps in a local variable is its time steps.
        if keeper.is_local_to_a_module or nodes < self._next_search.get(keeper.name, 0):
            return None
        rounds = keeper.rounds()
        before = self._sizes.get(keeper.name, 0)
        size = self._sizes[keeper.name] = rounds + keeper.size
        if not 0 < before < size:
            return None
        if keeper.size >= ROUNDS // 2:
            keeper.find_store()
        if rounds < ROUNDS:
            return None
        held = keeper.graphs(rounds, unused=True)
        largeness = _largeness(keeper, held)
        # In a program that trains, one snapshot is enough: its size cannot make it a suspicion.
        if largeness > 1 or (_trains(seen) and not seen.in_eval_mode()):
            self._next_search[keeper.name] = nodes * _LONGEST_WAIT
        else:
            self._next_search[keeper.name] = nodes * min(max(1 / largeness, 1.2), _LONGEST_WAIT)
        return held

    def follow(self, keeper: HoldingVariable, piles: list[HeldGraphs], seen: Context) -> list[Leak]:
        line = piles[0].newest.stack
        piles = [held for held in piles if not any(map(_is_bounded, held.holders[:1]))]
        if not piles or self._is_used(line):
            return []
        if line not in self._followed:
            self._followed[line] = Followed(piles, keeper.follow(), seen.in_eval_mode())
        followed = self._followed[line]
        # The program may be about to run out of memory, and the suspicion has to outlive that.
        if _largeness(keeper, piles[0]) > 1 and (followed.in_eval_mode or not _trains(seen)):
            return self._report(line, followed, likely=followed.in_eval_mode)
        return []

    def note_uses(self) -> None:
        for line, followed in list(self._followed.items()):
            if followed.fate.used:
                del self._followed[line]
                self._used.add(line)
                nodes = followed.piles[0].inner_nodes
                if len(_steps_of(nodes)) > _FEW:
                    self._awaited.lines.update(node.stack for node in nodes)

    def settle(self, seen: Context, *, final: bool = False) -> list[Leak]:
        """The piles that have died unused, or that never will be used."""
        self.note_uses()
        leaks = []
        for line, followed in list(self._followed.items()):
            if final or not followed.fate.alive():
                del self._followed[line]
                leaks += self._report(line, followed, likely=final or not seen.history.begun)
        return leaks

    def _is_used(self, line: Stack) -> bool:
        return line in self._used or line in self._awaited.lines

    def _report(self, line: Stack, followed: Followed, *, likely: bool) -> list[Leak]:
        if (line, True) in self._reported or (line, likely) in self._reported:
            return []
        self._reported.add((line, likely))
        kept_by: Literal["variable", "unknown"] = (
            "variable" if followed.piles[0].holders else "unknown"
        )
        return [Leak(followed.piles, kept_by, unless=lambda _: self._is_used(line), likely=likely)]


class Plateau:
    """The longest stretch of backward calls over which the number of living steps has stayed the same."""

    def __init__(self) -> None:
        self.longest = range(0)
        self._steps = self._since = self._next_count = 0

    def note(self, call: Call, seen: Context) -> None:
        if call.index < self._next_count:
            return
        steps = seen.live_steps()
        self._next_count = (
            call.index + steps // _COUNTED_PER_CALL
        )  # counting takes as long as the leak is
        if steps != self._steps or steps < ROUNDS:
            self._steps, self._since = steps, call.index
        self.longest = max(self.longest, range(self._since, call.index), key=len)


class SpentGraphs:
    """Counts the steps whose graphs are alive all the time, and searches the heap once there are many."""

    def __init__(self, awaited: AwaitedLines, unused: UnusedGraphs) -> None:
        self._awaited = awaited
        self._unused = unused
        self._threshold = CYCLE_STEPS
        self._reported: set[str] = set()
        self._plateau: Plateau | None = None

    def on_backward(self, call: Call, seen: Context) -> list[Leak]:
        if self._plateau:
            self._plateau.note(call, seen)
        steps = seen.live_steps(self._threshold)
        if steps <= self._threshold:
            return []
        if steps < STEPS_TO_FIND_STORE:
            self._threshold = STEPS_TO_FIND_STORE - 1
            return (
                self._examine_unnamed(seen, CYCLE_STEPS - 1, 0)
                if seen.has_custom_functions()
                else []
            )
        if steps < STEPS:
            self._threshold = STEPS - 1
            for keeper in seen.holding_variables(thorough=False):
                if keeper.size >= STEPS_TO_FIND_STORE // 2:
                    keeper.find_store()
            return []
        self._threshold = steps * (4 if self._reported else 2)
        piles = _piles(seen, ROUNDS)
        return self._examine(piles, seen) if piles else self._examine_unnamed(seen, ROUNDS, steps)

    def on_end(self, seen: Context) -> list[Leak]:
        """A small pile may be a window of recent steps, so it counts only if it has grown from the start to the end."""
        enough = STEPS_AT_EXIT - 1  # what follows the last call has no step
        last_step = seen.history.step
        if self._reported or last_step < STEPS_AT_EXIT or seen.live_steps() < enough:
            return []
        piles = _piles(seen, enough)
        steady = [
            (keeper, rounds)
            for keeper, rounds in piles
            if _grew_steadily(keeper.graphs(rounds), last_step)
        ]
        return self._examine(steady, seen)

    def _examine(self, piles: list[tuple[HoldingVariable, int]], seen: Context) -> list[Leak]:
        is_first = not self._reported
        leaks = []
        spent = []
        for keeper, rounds in piles:
            if keeper.name in self._reported or _is_bounded(keeper.holders[0]):
                continue
            held = keeper.graphs(rounds)
            if held.unused:
                if not _has_been_differentiated(held, seen):
                    leaks += self._unused.follow(keeper, [held], seen)
            elif not self._awaited.explain(held):
                spent.append(held)
                self._reported.add(keeper.name)
        calls = seen.history.calls
        last = next(
            (call for call in reversed(calls) if call.accumulates and not call.nested), calls[-1]
        )
        for held in spent:
            if last.creates and any(map(_is_a_gradient, held.holders)):
                return [*leaks, Leak([held], "gradient", last)]
        causes = _causes(spent)
        if is_first and not causes:
            causes = [[held] for held in spent[:1]]
        return leaks + [self._leak(rivals, last) for rivals in causes]

    def _leak(self, rivals: list[HeldGraphs], last: Call) -> Leak:
        held = rivals[0]
        # A retained graph that is in no loss may yet go into one.
        is_done_with = held.is_in_loss or any(node.has(State.FREED) for node in held.inner_nodes)
        is_done_with |= any(root.ran_in for root in held.graph.root_nodes)
        if is_done_with and not held.is_collection:
            return Leak(rivals, call=last)
        line = held.newest.stack
        is_a_window = self._window_test(held)

        def is_disproved(seen: Context) -> bool:
            return is_a_window(seen) or (not is_done_with and line in self._awaited.lines)

        return Leak(rivals, call=last, unless=is_disproved, likely=is_done_with)

    def _window_test(self, held: HeldGraphs) -> Callable[[Context], bool]:
        """Tells from now on whether the pile has stopped growing, while the line that made it went on running."""
        plateau = self._plateau = self._plateau or Plateau()
        plateau.longest = range(0)
        line = held.newest.stack[:1]
        births = [root.born for root in held.graph.root_nodes if root.born >= 0] or [0]
        calls_per_round = max((max(births) - min(births)) // max(held.rounds - 1, 1), 1)

        def is_a_window(seen: Context) -> bool:
            needed = _LEVEL_ROUNDS * calls_per_round
            if len(plateau.longest) < needed:
                return False
            runs = [index for stack, index in seen.history.last_made.items() if stack[:1] == line]
            return not runs or max(runs) >= plateau.longest.start + needed

        return is_a_window

    def _examine_unnamed(self, seen: Context, enough: int, steps: int) -> list[Leak]:
        for keeper in seen.unnamed_holding_variables():
            if not steps and not keeper.is_on_context():  # nothing else is judged so early
                continue
            rounds = keeper.steps()
            if rounds < enough:
                continue
            held = keeper.graphs(rounds)
            if held.on_context:
                self._reported.add(keeper.name)
                return [Leak([held], "context")]
            if self._awaited.explain(held):
                continue
            has_given_up = seen.search_gave_up()  # so a variable may hold them after all
            if held.unused:
                if has_given_up and not _has_been_differentiated(held, seen):
                    return self._unused.follow(keeper, [held], seen)
            elif held.has_hook or has_given_up or steps >= UNNAMED_STEPS:
                self._reported.add(keeper.name)
                return [Leak([held], "unknown", unless=self._window_test(held))]
        return []


def _piles(seen: Context, enough: int) -> list[tuple[HoldingVariable, int]]:
    """The variables that hold the graphs of enough steps, each with the number of those."""
    counted = [(keeper, keeper.steps()) for keeper in seen.holding_variables(thorough=True)]
    return [(keeper, steps) for keeper, steps in counted if steps >= enough]


def _causes(spent: list[HeldGraphs]) -> list[list[HeldGraphs]]:
    """The piles that one change would end are grouped. What is only computed from a pile is left out."""
    chains = [
        held for held in spent if not held.is_collection and len(held.links) > held.rounds // 3
    ]
    totals: list[list[HeldGraphs]] = []
    for held in chains:
        if held.is_in_loss:
            continue
        for group in totals:
            if _feeds(held, group[0]) and _feeds(group[0], held):
                group.append(held)
                break
        else:
            totals.append([held])
    carried = [held for held in chains if held.is_in_loss]
    collections = [[held] for held in spent if held.is_collection]
    return [group for group in (carried, *totals, *collections) if group]


def _feeds(source: HeldGraphs, other: HeldGraphs) -> bool:
    line = source.newest.stack
    return any(node.stack == line for node in other.inner_nodes)


def _steps_of(nodes: list[Node]) -> set[int]:
    return {node.step for node in nodes if node.step is not None}


def _grew_steadily(held: HeldGraphs, last_step: int) -> bool:
    steps = sorted(_steps_of(held.inner_nodes))
    gaps = [later - earlier for earlier, later in pairwise(steps)]
    if not gaps or max(gaps) > 2 * min(gaps):
        return False
    return steps[0] - 1 <= max(gaps) and last_step - steps[-1] <= max(gaps)


def _has_been_differentiated(held: HeldGraphs, seen: Context) -> bool:
    """With create_graph=True, which frees nothing: an unrolled inner loop keeps such graphs for its outer loss."""
    passes = [call for call in seen.history.calls if call.creates]
    for node in held.inner_nodes:
        if node.ran_in and node.ran_in.creates:
            return True
        if any(call.has_made(node.sequence) for call in passes):
            return True
    return False


def _is_bounded(holder: Holder) -> bool:
    """Whether the collection has a greatest length, or holds many models, each with its own last graph."""
    if any(part.bounded for part in holder.parts):
        return True
    whole = holder.collection()
    if whole is None or whole.parts[-1].size <= 8:
        return False
    return any(part.container == "module" for part in holder.parts[len(whole.parts) :])


def _is_a_gradient(holder: Holder) -> bool:
    return bool(holder.parts) and holder.parts[-1].container == "tensor"


def _trains(seen: Context) -> bool:
    return bool(seen.history.optimizers or seen.history.begun)


def _largeness(keeper: HoldingVariable, held: HeldGraphs) -> float:
    """Above 1, a pile is worth a suspicion before the run ends."""
    scale = 1.0
    if held.is_collection and keeper.holders:  # only its ends were searched
        scale = max(keeper.size / len(keeper.holders), 1)
    return scale * max(
        held.all_bytes_per_round * held.rounds / LARGE_BYTES, len(held.graph.nodes) / LARGE_NODES
    )
