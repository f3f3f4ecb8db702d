"""Where an old graph meets a new one, and what the program did between the two calls."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gradsan.model.events import Call, ZeroGrad
from gradsan.model.graph import Leaf, Node
from gradsan.model.scene import Scene
from gradsan.model.site import Stack

MOST_VALUES = 12


class Crossing(NamedTuple):
    """An edge along which gradient passes from the new graph into the old one."""

    node: Node
    """The old node, which made the reused value."""
    user: Node | None
    """The first new node that takes the value. None if backward was called on the value itself."""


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
        """Whether the two calls belong to different steps of the training loop."""
        call = self.scene.call
        if call.nested or self.earlier.nested:
            return self.earlier.step != call.step
        if self.earlier.step == call.step and self.earlier.stack != call.stack:
            return self._loop_came_round()
        has_old_root = any(self.is_old(root) for root in self.scene.graph.root_nodes)
        return not has_old_root or self.root_is_spent

    def _loop_came_round(self) -> bool:
        """Whether the lines that made the spent nodes have run again since the earlier call.

        Two branches of a loop that take turns are counted as one step, so only the forward pass
        shows that a new round has begun.
        """
        if not self.earlier.was_walked:  # a node's callers are exact only around a walk
            return False
        if not self.stepped:
            return False
        last_made = self.scene.history.last_made
        return all(last_made.get(node.stack, -1) > self.earlier.index for node in self.spent)

    @property
    def root_is_spent(self) -> bool:
        return any(self.was_run(root) for root in self.scene.graph.root_nodes)

    def was_run(self, node: Node) -> bool:
        if not self.earlier.was_walked:
            return node in self._under_spent
        return node.ran_in is not None and node.ran_in.index <= self.scene.call.index

    @cached_property
    def _under_spent(self) -> set[Node]:
        return set(self.scene.graph.below(self.spent))

    def step_of(self, node: Node) -> int:
        """The step of the first backward call after the node was made."""
        call = self.scene.call
        if node.step is None or node.born > call.index:
            return call.step
        return node.step

    def is_old(self, node: Node) -> bool:
        return node.born <= self.earlier.index or self.step_of(node) < self.scene.call.step

    @cached_property
    def crossings(self) -> list[Crossing]:
        """The edges into the old graph by which gradient gets to a spent node, youngest first."""
        graph = self.scene.graph
        is_old = self.is_old if self.across_steps else self.was_run
        above_spent = set(graph.above(self.spent))
        reached = graph.below(
            graph.root_nodes, lambda node: node in above_spent and not is_old(node)
        )
        new = {node for node in reached if not is_old(node)}
        crossings = []
        for node in reached:
            if node in above_spent and node not in new and not node.leaf:
                users = [user for user in graph.consumers_of(node) if user in new]
                first_user = min(users, key=lambda user: user.sequence, default=None)
                crossings.append(Crossing(node, first_user))
        if not crossings:
            return [Crossing(self.spent[0], None)]
        at_line = [crossing for crossing in crossings if crossing.node.stack == self.line]
        return sorted(at_line or crossings, key=lambda crossing: -crossing.node.sequence)

    def only(self, line: Stack) -> "Reuse":
        """The part of the reuse that goes through the values of one line."""
        values = [node for node in self.frontier if node.stack == line]
        below = set(self.scene.graph.below(values))
        spent = [node for node in self.spent if node in below]
        return Reuse(self.scene, self.earlier, spent or self.spent, line)

    @property
    def frontier(self) -> list[Node]:
        """The nodes of the reused values, youngest first."""
        return [crossing.node for crossing in self.crossings]

    @cached_property
    def old_graph(self) -> list[Node]:
        return self.scene.graph.below(self.frontier)

    @cached_property
    def new_ops(self) -> list[Node]:
        """The nodes outside the old graph, other than leaves."""
        old = set(self.old_graph)
        return [node for node in self.scene.graph.nodes if node not in old and not node.leaf]

    @property
    def old_lines(self) -> set[Stack]:
        return {node.stack for node in self.old_graph if not node.leaf}

    @cached_property
    def sources(self) -> list[Leaf]:
        """The leaves that the reused value comes from."""
        return [node.leaf for node in self.old_graph if node.leaf]

    @cached_property
    def source_ids(self) -> set[int]:
        return {leaf.identity for leaf in self.sources}

    @cached_property
    def source_optimizers(self) -> set[int]:
        optimizers: set[int] = set()
        for leaf in self.sources:
            optimizers |= leaf.optimizers
        return optimizers

    @cached_property
    def other_leaves(self) -> list[Leaf]:
        """The leaves that the loss reaches without the reused value."""
        return self.leaves_beside(self.scene.graph.root_nodes)

    @cached_property
    def other_ids(self) -> set[int]:
        return {leaf.identity for leaf in self.other_leaves}

    def leaves_beside(self, nodes: list[Node]) -> list[Leaf]:
        """The leaves that these nodes reach without the reused value."""
        frontier = set(self.frontier)
        return self.scene.graph.leaves(nodes, lambda node: node not in frontier)

    @cached_property
    def updated(self) -> bool:
        """Whether anything was trained between the two calls, by an optimizer or by hand."""
        if self.stepped:
            return True
        return any(leaf.moved and not leaf.optimizers for leaf in self.sources + self.other_leaves)

    @cached_property
    def is_remade(self) -> bool:
        """Whether this step makes the value again, as it does a state and does not a constant."""
        history = self.scene.history
        step = self.scene.call.step
        in_earlier_steps = [call.index for call in history.calls if call.step < step]
        step_began = max(in_earlier_steps, default=self.earlier.index)
        for node in self.frontier[:MOST_VALUES]:
            line_ran_again = history.last_made.get(self._in_this_step(node.stack), -1) > step_began
            if line_ran_again and not self.is_cached(node):
                return True
        return self._variable_was_rebound()

    def _variable_was_rebound(self) -> bool:
        """Whether a variable that used to hold the reused value now holds another of the graph."""
        former_holders: set[str] = set()
        for node in self.frontier:
            if not node.holders:
                former_holders.update(map(str, node.earlier_holders))
        for node in self.scene.graph.nodes:
            if not node.leaf and not former_holders.isdisjoint(map(str, node.holders)):
                return True
        return False

    @cached_property
    def callers(self) -> tuple[Stack, Stack]:
        """If one helper made both calls, the frames from which it was called each time.

        Both are empty if the calls are on different lines, or were reached in the same way.
        """
        before = self.earlier.stack
        now = self.scene.call.stack
        if before[:1] != now[:1]:
            return (), ()
        while before and before[:1] == now[:1]:
            before, now = before[1:], now[1:]
        return before, now

    def _in_this_step(self, stack: Stack) -> Stack:
        """The stack that a line of the earlier step has in this step.

        It differs if the program has no loop, and calls its step function from several lines.
        """
        before, now = self.callers
        if before and stack[-len(before) :] == before:
            return stack[: -len(before)] + now
        return stack

    def is_cached(self, node: Node) -> bool:
        """Whether an object computed the value at first use and kept it, like `Categorical.probs`.

        Such a node bears the line of that use, which runs in every step but makes it only once.
        """
        if not _is_kept_in_attribute(node):
            return False
        stack = self._in_this_step(node.stack)
        remade = self.new_nodes_of(stack)
        if not remade:
            return False
        return all((other.name, other.shape) != (node.name, node.shape) for other in remade)

    def new_nodes_of(self, stack: Stack) -> list[Node]:
        nodes = self.scene.graph.nodes
        return [node for node in nodes if node.stack == stack and not self.is_old(node)]

    @cached_property
    def is_left_over(self) -> bool:
        """Whether the value is left from a loop that has ended, and this call begins a new one."""
        call = self.scene.call
        if self.earlier.step == call.step:
            return False
        calls = self.scene.history.calls
        return _ran_before(self.earlier, calls) and not _ran_before(call, calls)

    @cached_property
    def updated_by_hand(self) -> bool:
        """Whether a source with no optimizer was written to after the earlier call."""
        return any(self.was_written(leaf) and not leaf.optimizers for leaf in self.sources)

    def was_written(self, leaf: Leaf) -> bool:
        return leaf.written_after >= self.earlier.index

    @cached_property
    def cleared(self) -> set[int]:
        """The leaves whose gradients were cleared between the two calls."""
        leaves: set[int] = set()
        for zero_grad in self.scene.history.traced(ZeroGrad, self.earlier.index + 1):
            leaves |= zero_grad.leaves
        return leaves

    @cached_property
    def stepped(self) -> set[int]:
        """The optimizers that took a step between the two calls."""
        return {update.optimizer for update in self.scene.history.updates_since(self.earlier.index)}


def _ran_before(call: Call, calls: Iterable[Call]) -> bool:
    return any(other.stack == call.stack and other.index < call.index for other in calls)


def _is_kept_in_attribute(node: Node) -> bool:
    """Whether an attribute that holds the node's value held it at the earlier call too.

    If the earlier holders are not known, only the attributes of a distribution count.
    """
    held_before = set(map(str, node.earlier_holders))
    for holder in node.holders:
        if not holder.parts or holder.parts[-1].access != "attribute":
            continue
        if str(holder) in held_before:
            return True
        if not held_before and holder.parts[-1].container == "distribution":
            return True
    return False
