"""gradsan.plan()."""

from dataclasses import dataclass, field
from typing import Any

import torch

from gradsan._torch import nodes
from gradsan.engine import arguments, graph_nodes
from gradsan.engine.graph_nodes import GraphNode
from gradsan.model.graph import Node, describe_save, saved_bytes
from gradsan.model.plan import Pass, plan_pass
from gradsan.model.words import count, listing, size
from gradsan.observe.graph.snapshot import Snapshot
from gradsan.report.pictures.sketch import variable_of


@dataclass(frozen=True, repr=False, eq=False)
class Plan:
    """What a backward pass would do."""

    runs: list[GraphNode]
    """In order, up to the node that fails."""
    frees: list[GraphNode]
    """Those whose saved tensors are freed."""
    fills: list[torch.Tensor]
    """The leaves and retain_grad tensors whose .grad is written."""
    fails: bool | None
    """None if that cannot be known."""
    failing: GraphNode | None
    reason: str
    """Why it fails, or why that is unknown."""
    freed_bytes: int
    """Each storage counted once, without those of parameters, and without those that a node which stays also saved."""
    parameter_bytes: int
    _text: tuple[list[Node], set[Node], list[str]] = field(default_factory=lambda: ([], set(), []))

    def __repr__(self) -> str:
        runs, frees, filled = self._text

        def line(node: Node) -> str:
            saves = ", ".join(map(describe_save, node.saves))
            return f"  {GraphNode(node)}" + (
                f": {'frees' if node in frees else 'keeps'} {saves}" if saves else ""
            )

        verdict = {
            True: f"It fails: {self.reason}.",
            False: "It succeeds.",
            None: f"It may fail: {self.reason}.",
        }
        return "\n".join(
            [
                f"The pass runs {count(len(runs), 'node')}:",
                *graph_nodes.abridged(runs, line),
                f"It frees {size(self.freed_bytes)} saved by {count(len(frees), 'node')}, parameters apart.",
                f"It fills the .grad of {listing(filled, 6) or 'nothing'}.",
                verdict[self.fails],
            ]
        )


def plan(outputs: Any, inputs: Any = None, *, retain_graph: bool = False, keep: Any = ()) -> Plan:
    """Predicts backward() on the outputs, or with `inputs` grad(), without running or changing anything.

    `retain_graph` and `keep` are those of gradsan.backward().
    """
    roots = arguments.tensors(outputs, "outputs")
    wanted = None if inputs is None else arguments.tensors(inputs, "inputs")
    kept = arguments.tensors(keep, "keep", may_be_empty=True, need_graph=False)
    with nodes.unobserved():
        taken = graph_nodes.look(roots, also=kept)
        targets = None if wanted is None else taken.find(wanted)
        result = plan_pass(
            taken.graph,
            targets,
            accumulates=wanted is None,
            retain_graph=retain_graph,
            keep=taken.find(kept),
        )
        fails, reason = result.fails, _reason(result)
        if wanted and not result.blocked:
            reached = set(taken.graph.below(taken.graph.root_nodes))
            if unused := [
                i for i, one in enumerate(wanted) if not reached.intersection(taken.find([one]))
            ]:
                fails, reason = (
                    True,
                    f"inputs[{unused[0]}] is not in the graph, which grad() allows only with allow_unused",
                )
        filled = _filled(taken, result, [] if result.blocked else targets or [])
        frees = set(result.frees)
        staying = {
            save.storage for node in taken.graph.nodes if node not in frees for save in node.saves
        }
        gone = {
            s.storage: s.bytes
            for node in result.frees
            for s in node.saves
            if not s.is_parameter and s.storage not in staying
        }
        names = [
            f"`{name}`" if (name := variable_of(node)) else f"tensor {i + 1}"
            for i, (node, _) in enumerate(filled)
        ]
        return Plan(
            [GraphNode(node) for node in result.runs],
            [GraphNode(node) for node in result.frees],
            [tensor for _, tensor in filled],
            fails,
            GraphNode(result.blocked) if result.blocked else None,
            reason,
            sum(gone.values()),
            saved_bytes(result.frees, parameters=True),
            (result.runs, frees, names),
        )


def _reason(result: Pass) -> str:
    if result.blocked:
        return f"{GraphNode(result.blocked)} cannot run, because {graph_nodes.why_blocked(result.blocked)}"
    if not result.doubts:
        return ""
    doubt = result.doubts[0]
    if doubt.opaque:
        return f"PyTorch does not show what {GraphNode(doubt)} saved"
    return f"{graph_nodes.why_blocked(doubt)}, and the backward of {GraphNode(doubt)} may or may not read that"


def _filled(taken: Snapshot, result: Pass, captured: list[Node]) -> list[tuple[Node, torch.Tensor]]:
    leaves = [(node, taken.variable(node)) for node in result.runs if node.leaf]
    reached = {node.index for node in (*result.runs, *captured, *filter(None, [result.blocked]))}
    retaining = [
        (taken.numbers.get(t.grad_fn), t) for t in nodes.python_tensors() if t.retains_grad
    ]
    inner = [
        (taken.graph.nodes[index], tensor)
        for index, tensor in retaining
        if index is not None and index in reached
    ]
    return [pair for pair in leaves if pair[1].requires_grad] + inner
