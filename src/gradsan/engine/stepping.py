"""gradsan.steps(): a backward pass in plain Python."""

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gradsan._torch import execution, nodes
from gradsan._torch.execution import Gradient
from gradsan.engine import arguments, graph_nodes, limits
from gradsan.engine.graph_nodes import GraphNode
from gradsan.model.graph import Node, saved_bytes
from gradsan.model.plan import Ready
from gradsan.model.words import dimensions, size
from gradsan.observe.graph.snapshot import Snapshot
from gradsan.observe.weights.gradients import norm_of, values_of


def _backward(
    taken: Snapshot, outputs: list[torch.Tensor], seeds: list[torch.Tensor]
) -> Iterator[tuple[Node, list[Gradient], list[Gradient]]]:
    """The whole engine. It yields each node with the gradients that it got and passed on."""
    graph = taken.graph
    live = taken.live
    # A node may run once everything that used its outputs has delivered a gradient.
    waiting: Counter[int | None] = Counter(graph.roots)
    for node in graph.nodes:
        waiting.update(node.inputs)
    received: dict[int, list[Gradient]] = {}
    ready: list[Ready] = []

    def deliver(index: int, slot: int, gradient: Gradient) -> Gradient:
        totals = received.setdefault(index, [None] * len(nodes.output_forms(live[index])))
        if gradient is not None:
            # This undoes the broadcasting and the type promotion of the forward op.
            gradient = execution.fit(gradient, live[index], slot)
            # A value that was used twice gets the sum of both gradients.
            total = totals[slot]
            totals[slot] = gradient if total is None else total + gradient
        waiting[index] -= 1
        if not waiting[index]:
            heapq.heappush(ready, Ready.of(graph.nodes[index]))
        return gradient

    for root, output, seed in zip(graph.roots, outputs, seeds, strict=True):
        deliver(root, output.output_nr, seed)
    while ready:
        node = heapq.heappop(ready).node  # the one that the forward pass made last
        incoming = received.pop(node.index)
        outgoing = [] if node.leaf else execution.run(live[node.index], incoming)
        for position, (_, slot) in enumerate(live[node.index].next_functions):
            index = node.inputs[position]
            outgoing[position] = None if index is None else deliver(index, slot, outgoing[position])
        yield node, incoming, outgoing


@dataclass(frozen=True, repr=False, eq=False)
class Step:
    """One node that has run."""

    node: GraphNode
    grads_in: tuple[Gradient, ...]
    """One for each output of the forward op."""
    grads_out: tuple[Gradient, ...]
    """One for each of its inputs; None where none is needed."""
    leaf: torch.Tensor | None
    grad: Gradient
    """For a leaf, the total that backward() would add to its .grad."""
    caveats: tuple[str, ...]
    """Why PyTorch's gradients may differ from these."""

    @property
    def name(self) -> str:
        return self.node.name

    def __repr__(self) -> str:
        line = f"{self.node}: {_summary(self.grads_in)}"
        if self.leaf is None:
            line += f" -> {_summary(self.grads_out)}"
        if self.node.saves:
            names = ", ".join(save.name for save in self.node.saves)
            line += f"; backward() frees {names} ({size(self.node.saved_bytes)})"
        for caveat in self.caveats:
            line += f"; MAY DIFFER: {caveat}"
        return line


def _summary(gradients: tuple[Gradient, ...]) -> str:
    return ", ".join(map(_describe, gradients))


def _describe(gradient: Gradient) -> str:
    if gradient is None:
        return "-"
    shape = "nested" if gradient.is_nested else dimensions(gradient.shape)
    if gradient.is_meta:
        return f"{shape} without values"
    return f"{shape} norm {norm_of(values_of(gradient)):.3g}"


class Steps(Iterator[Step]):
    """An iterator: each next() runs one node. Printing it runs a whole pass of its own."""

    def __init__(
        self, outputs: list[torch.Tensor], seeds: list[torch.Tensor], create_graph: bool
    ) -> None:
        self._outputs = outputs
        self._seeds = seeds
        self._create_graph = create_graph
        self._taken = graph_nodes.look(outputs)
        limits.refuse_if_needed(self._taken)
        self._hooked = limits.hooked_nodes(self._taken)
        self._steps = self._pass()

    def _pass(self) -> Iterator[Step]:
        engine = _backward(self._taken, self._outputs, self._seeds)
        inherited: dict[int | None, tuple[str, ...]] = {}
        while True:
            # The mode must not last across the yield, where the caller's code runs.
            with torch.set_grad_enabled(self._create_graph):
                ran = next(engine, None)
            if ran is None:
                return
            node, incoming, outgoing = ran
            own = limits.caveats(self._taken, node, incoming, self._hooked)
            caveats = tuple(dict.fromkeys([*inherited.pop(node.index, ()), *own]))
            if caveats:
                for index in node.inputs:
                    inherited[index] = (*inherited.get(index, ()), *caveats)
            leaf = self._taken.variable(node) if node.leaf else None
            total = incoming[0] if node.leaf else None
            yield Step(GraphNode(node), tuple(incoming), tuple(outgoing), leaf, total, caveats)

    def __next__(self) -> Step:
        return next(self._steps)

    def __str__(self) -> str:
        return "\n".join(map(str, self._pass()))

    def __repr__(self) -> str:
        graph = self._taken.graph
        saved = size(saved_bytes(graph.nodes))
        return f"<{len(graph.nodes):,} backward steps over {saved} of saves, to iterate>"


def steps(outputs: Any, grad_outputs: Any = None, *, create_graph: bool = False) -> Steps:
    """Runs the backward pass of the outputs node by node. It frees nothing and writes no .grad."""
    roots = arguments.tensors(outputs, "outputs")
    if not nodes.KNOWS_FORMS:
        raise RuntimeError(
            "steps() needs torch 2.5 or newer, since older nodes do not tell their shapes"
        )
    return Steps(roots, arguments.seeds(roots, grad_outputs), create_graph)
