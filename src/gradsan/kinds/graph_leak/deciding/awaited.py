"""Graphs that pile up on purpose, because a backward call will use them many steps later."""

from collections import Counter

from gradsan.kinds.graph_leak.deciding.piles import CYCLE_STEPS, FEW, steps_of
from gradsan.kinds.interface import Context
from gradsan.model.events import Call
from gradsan.model.held import HeldGraphs
from gradsan.model.site import Stack


class AwaitedLines:
    """The lines whose nodes wait for such a call, as an actor's do while its critic learns."""

    def __init__(self) -> None:
        self.lines: set[Stack] = set()
        self._looks: Counter[tuple[Stack, int]] = Counter()

    def learn_from(self, call: Call, seen: Context) -> None:
        # A call is looked at a few times, and again after any new line, which may add a term to it.
        key = (call.stack, len(seen.history.last_made))
        if call.nested or self._looks[key] >= FEW:
            return
        if seen.live_steps(CYCLE_STEPS) <= CYCLE_STEPS:
            return
        self._looks[key] += 1
        recent = call.step - FEW
        if (seen.oldest_step() or 0) >= recent:
            return
        rerun = set()
        for node in seen.scene(named=False).graph.nodes:
            if node.leaf or not node.step or node.step >= recent:
                continue
            self.lines.add(node.stack)
            if node.ran_in:  # it runs again, and did not wait
                rerun.add(node.stack)
        self.lines -= rerun

    def explain(self, pile: HeldGraphs) -> bool:
        """Whether the pile is mostly what has waited for the last one or two such calls."""
        waited = [node for node in pile.inner_nodes if node.stack in self.lines]
        calls = {node.ran_in for node in waited if node.ran_in}
        if len(calls) >= FEW:
            return False
        # The snapshot of a very large pile describes the nodes of only some steps.
        described = steps_of(node for node in pile.inner_nodes if node.inputs)
        left_out = steps_of(pile.inner_nodes) - described
        return len(steps_of(waited) & described) > (pile.rounds - len(left_out)) // 2
