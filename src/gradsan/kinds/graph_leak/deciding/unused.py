"""Follows the graphs that pile up with no backward call, to see whether one comes."""

from dataclasses import dataclass

from gradsan.kinds.graph_leak.deciding.awaited import AwaitedLines
from gradsan.kinds.graph_leak.deciding.piles import ENOUGH_ROUNDS, FEW, Leak, is_bounded, steps_of
from gradsan.kinds.interface import Context
from gradsan.model.held import Fate, HeldGraphs, HoldingVariable
from gradsan.model.site import Stack

# A pile above either size is worth a suspicion before the run ends.
_LARGE_BYTES = 64 * 2**20
_LARGE_NODES = 100_000
_LONGEST_WAIT = 64
"""A growing pile gets another snapshot once the forward pass has grown by this factor."""


@dataclass
class FollowedPile:
    piles: list[HeldGraphs]
    """The same graphs, as each of their holders has them."""
    fate: Fate
    in_eval_mode: bool


class UnusedGraphs:
    def __init__(self, awaited: AwaitedLines) -> None:
        self._awaited = awaited
        # By the name of a variable, since the last backward call.
        self._sizes: dict[str, int] = {}
        self._nodes_at_next_look: dict[str, float] = {}
        # By the line that makes a pile's newest node.
        self._followed: dict[Stack, FollowedPile] = {}
        self._used: set[Stack] = set()
        self._reported_as_likely: dict[Stack, bool] = {}

    def on_backward(self, seen: Context) -> list[Leak]:
        self._sizes.clear()
        self._nodes_at_next_look.clear()
        return self.settle(seen) if self._followed else []

    def on_end(self, seen: Context) -> list[Leak]:
        if seen.ending == "cut short":  # the backward call may have been about to come
            self.note_uses()
            return []
        if seen.ending == "finished" or seen.history.begun:
            return self.settle(seen, final=True)
        # It may also follow a `with` block that is around the forward pass alone.
        is_evaluation = all(followed.in_eval_mode for followed in self._followed.values())
        return self.settle(seen, final=is_evaluation)

    def search(self, nodes: int, seen: Context) -> list[Leak]:
        """Looks at the variables in the middle of a forward pass that has made so many nodes."""
        leaks = []
        chains = []
        chain_variables = []
        for variable in seen.holding_variables(thorough=False):
            pile = self._growing_pile(variable, nodes, seen)
            if pile is None:
                continue
            if pile.is_collection:
                leaks += self.follow(variable, [pile], seen)
            else:
                chains.append(pile)
                chain_variables.append(variable)
        if chains:
            lengths = [len(chain.graph.nodes) for chain in chains]
            longest = chain_variables[lengths.index(max(lengths))]
            leaks += self.follow(longest, chains, seen)
        return leaks

    def _growing_pile(
        self, variable: HoldingVariable, nodes: int, seen: Context
    ) -> HeldGraphs | None:
        if variable.is_local_to_a_module:  # what one call of a module collects is its time steps
            return None
        if nodes < self._nodes_at_next_look.get(variable.name, 0):
            return None
        rounds = variable.rounds()
        size_before = self._sizes.get(variable.name, 0)
        size = self._sizes[variable.name] = rounds + variable.size
        if not 0 < size_before < size:
            return None
        if variable.size >= ENOUGH_ROUNDS // 2:
            variable.find_store()
        if rounds < ENOUGH_ROUNDS:
            return None
        pile = variable.graphs(rounds, unused=True)
        largeness = _largeness(variable, pile)
        # While a program trains, one snapshot is enough: no size would make the pile a suspicion.
        if largeness > 1 or _is_training(seen):
            wait: float = _LONGEST_WAIT
        else:
            wait = min(1 / largeness, _LONGEST_WAIT)
        self._nodes_at_next_look[variable.name] = nodes * wait
        return pile

    def follow(
        self, variable: HoldingVariable, piles: list[HeldGraphs], seen: Context
    ) -> list[Leak]:
        line = piles[0].newest.stack
        piles = [pile for pile in piles if _may_grow_for_ever(pile)]
        if not piles or self._is_used(line):
            return []
        if line not in self._followed:
            self._followed[line] = FollowedPile(piles, variable.follow(), seen.in_eval_mode())
        followed = self._followed[line]
        if _largeness(variable, piles[0]) <= 1:
            return []
        if _trains(seen) and not followed.in_eval_mode:
            return []
        # A large pile is suspected at once: the program may be about to run out of memory.
        return self._report(line, followed, likely=followed.in_eval_mode)

    def note_uses(self) -> None:
        for line, followed in list(self._followed.items()):
            if not followed.fate.used:
                continue
            del self._followed[line]
            self._used.add(line)
            nodes = followed.piles[0].inner_nodes
            if len(steps_of(nodes)) > FEW:
                self._awaited.lines.update(node.stack for node in nodes)

    def settle(self, seen: Context, *, final: bool = False) -> list[Leak]:
        """Reports the piles that have died unused. If `final`, the others never will be used."""
        self.note_uses()
        leaks = []
        for line, followed in list(self._followed.items()):
            if final or not followed.fate.alive():
                del self._followed[line]
                leaks += self._report(line, followed, likely=final or not seen.history.begun)
        return leaks

    def _is_used(self, line: Stack) -> bool:
        return line in self._used or line in self._awaited.lines

    def _report(self, line: Stack, followed: FollowedPile, *, likely: bool) -> list[Leak]:
        """A line is reported once, and once more if its leak has become likely."""
        if self._reported_as_likely.get(line) in (True, likely):
            return []
        self._reported_as_likely[line] = likely
        leak = Leak(followed.piles, unless=lambda _: self._is_used(line), likely=likely)
        if not followed.piles[0].holders:
            leak.kept_by = "unknown"
        return [leak]


def _may_grow_for_ever(pile: HeldGraphs) -> bool:
    return not pile.holders or not is_bounded(pile.holders[0])


def _is_training(seen: Context) -> bool:
    return _trains(seen) and not seen.in_eval_mode()


def _trains(seen: Context) -> bool:
    return bool(seen.history.optimizers or seen.history.begun)


def _largeness(variable: HoldingVariable, pile: HeldGraphs) -> float:
    """The size of the pile, as a multiple of the size from which it counts as large."""
    by_bytes = pile.all_bytes_per_round * pile.rounds / _LARGE_BYTES
    by_nodes = len(pile.graph.nodes) / _LARGE_NODES
    largeness = max(by_bytes, by_nodes)
    if pile.is_collection and variable.holders:  # only the ends of a collection are searched
        largeness *= max(variable.size / len(variable.holders), 1)
    return largeness
