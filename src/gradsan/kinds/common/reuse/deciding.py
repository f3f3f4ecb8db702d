"""Where an old graph meets a new one, and what the program did between the two calls."""

from dataclasses import dataclass
from functools import cached_property

from gradsan.model.events import Call, ZeroGrad
from gradsan.model.graph import Leaf, Node
from gradsan.model.scene import Scene
from gradsan.model.site import Stack

MOST_VALUES = 12


@dataclass
class Reuse:
    """A backward call that enters a graph which an earlier call has been through."""

    scene: Scene
    earlier: Call
    spent: list[Node]
    """The old nodes that cannot, or should not, run again."""
    line: Stack | None = None
    """Set if only the values that this line made are meant."""

    @cached_property
    def across_steps(self) -> bool:
        call, earlier = self.scene.call, self.earlier
        if call.nested or earlier.nested:
            return earlier.step != call.step
        if earlier.step == call.step and earlier.stack != call.stack:
            return self._loop_came_round()
        return (
            not any(self.is_old(root) for root in self.scene.graph.root_nodes) or self.root_is_spent
        )

    def _loop_came_round(self) -> bool:
        """Two branches of a loop that take turns count as one step, but the forward pass shows the new round."""
        if not (
            self.earlier.was_walked and self.stepped
        ):  # only around a walk are a node's callers exact
            return False
        last_made = self.scene.history.last_made
        return all(last_made.get(node.stack, -1) > self.earlier.index for node in self.spent)

    @property
    def root_is_spent(self) -> bool:
        return any(self.was_run(root) for root in self.scene.graph.root_nodes)

    def was_run(self, node: Node) -> bool:
        if self.earlier.leaves is not None:
            return node.ran_in is not None and node.ran_in.index <= self.scene.call.index
        return node in self._under_spent

    @cached_property
    def _under_spent(self) -> set[Node]:
        return set(self.scene.graph.below(self.spent))

    def step_of(self, node: Node) -> int:
        """That of the first backward call after the node was made."""
        call = self.scene.call
        return call.step if node.step is None or node.born > call.index else node.step

    def is_old(self, node: Node) -> bool:
        return node.born <= self.earlier.index or self.step_of(node) < self.scene.call.step

    @cached_property
    def crossings(self) -> list[tuple[Node, Node | None]]:
        """Each old node by which gradient gets to a spent one, with the new node that uses it. Youngest first."""
        graph = self.scene.graph
        is_old = self.is_old if self.across_steps else self.was_run
        leading = set(graph.above(self.spent))
        new = graph.below(graph.root_nodes, lambda node: node in leading and not is_old(node))
        entered = {node for node in new if not is_old(node)}
        found = [
            (
                node,
                min(
                    (c for c in graph.consumers_of(node) if c in entered),
                    key=lambda c: c.sequence,
                    default=None,
                ),
            )
            for node in new
            if node in leading and is_old(node) and not node.leaf
        ]
        found = [pair for pair in found if pair[0].stack == self.line] or found
        return sorted(found or [(self.spent[0], None)], key=lambda pair: -pair[0].sequence)

    def only(self, line: Stack) -> "Reuse":
        """The part that goes through the values of one line."""
        below = set(self.scene.graph.below(node for node in self.frontier if node.stack == line))
        spent = [node for node in self.spent if node in below]
        return Reuse(self.scene, self.earlier, spent or self.spent, line)

    @property
    def frontier(self) -> list[Node]:
        return [node for node, _ in self.crossings]

    @cached_property
    def old_graph(self) -> list[Node]:
        return self.scene.graph.below(self.frontier)

    @cached_property
    def sources(self) -> list[Leaf]:
        """The leaves that the reused value comes from."""
        return [node.leaf for node in self.old_graph if node.leaf]

    @cached_property
    def other_leaves(self) -> list[Leaf]:
        """The leaves that the loss reaches without the reused value."""
        frontier = set(self.frontier)
        return self.scene.graph.leaves(
            self.scene.graph.root_nodes, lambda node: node not in frontier
        )

    @cached_property
    def updated(self) -> bool:
        """Whether anything was trained between the two calls."""
        return bool(self.stepped) or any(
            leaf.moved and not leaf.optimizers for leaf in self.sources + self.other_leaves
        )

    @cached_property
    def is_remade(self) -> bool:
        """Whether this step makes the value again, as it does with a state and does not with a constant."""
        history, call = self.scene.history, self.scene.call
        start = max(
            (other.index for other in history.calls if other.step < call.step),
            default=self.earlier.index,
        )
        for node in self.frontier[:MOST_VALUES]:
            line_ran_again = history.last_made.get(self._in_this_step(node.stack), -1) > start
            if line_ran_again and not self.is_cached(node):
                return True
        rebound = {
            str(holder)
            for node in self.frontier
            if not node.holders
            for holder in node.earlier_holders
        }
        held_now = {
            str(holder)
            for node in self.scene.graph.nodes
            if not node.leaf
            for holder in node.holders
        }
        return not rebound.isdisjoint(held_now)

    @cached_property
    def callers(self) -> tuple[Stack, Stack]:
        """If one helper made both calls from different places, the way to it each time. Else both are empty."""
        before, now = self.earlier.stack, self.scene.call.stack
        if before[:1] != now[:1]:
            return (), ()
        while before and before[:1] == now[:1]:
            before, now = before[1:], now[1:]
        return before, now

    def _in_this_step(self, stack: Stack) -> Stack:
        """The stack that a line of the earlier step has in this one, which differs if steps are called by hand."""
        before, now = self.callers
        if before and stack[-len(before) :] == before:
            return stack[: -len(before)] + now
        return stack

    def is_cached(self, node: Node) -> bool:
        """Whether an object computed it at first use and has kept it, as a distribution does with `probs`.

        Such a value bears the line of that use. The line runs in every step, but makes this node only once.
        """
        kept = [
            holder
            for holder in node.holders
            if holder.parts and holder.parts[-1].access == "attribute"
        ]
        if node.earlier_holders:
            held_before = set(map(str, node.earlier_holders))
            kept = [holder for holder in kept if str(holder) in held_before]
        else:
            kept = [holder for holder in kept if holder.parts[-1].container == "distribution"]
        if not kept:
            return False
        stack = self._in_this_step(node.stack)
        fresh = [
            other
            for other in self.scene.graph.nodes
            if other.stack == stack and not self.is_old(other)
        ]
        return bool(fresh) and not any(
            (other.name, other.shape) == (node.name, node.shape) for other in fresh
        )

    @cached_property
    def is_left_over(self) -> bool:
        """Whether the value is from a late round of one loop, and this call is the first of something else."""
        call, earlier = self.scene.call, self.earlier
        before = [other for other in self.scene.history.calls if other.index < call.index]
        if earlier.step == call.step or any(other.stack == call.stack for other in before):
            return False
        return any(other.stack == earlier.stack and other.index < earlier.index for other in before)

    @cached_property
    def updated_by_hand(self) -> bool:
        """Whether a leaf under the reused value was written to after the earlier call, by no optimizer."""
        return any(
            leaf.written_after >= self.earlier.index and not leaf.optimizers
            for leaf in self.sources
        )

    @cached_property
    def cleared(self) -> set[int]:
        """The leaves whose gradients were cleared between the two calls."""
        clearings = self.scene.history.traced(ZeroGrad, self.earlier.index + 1)
        return {leaf for clearing in clearings for leaf in clearing.leaves}

    @cached_property
    def stepped(self) -> set[int]:
        """The optimizers that took a step between the two calls."""
        return {update.optimizer for update in self.scene.history.updates_since(self.earlier.index)}
