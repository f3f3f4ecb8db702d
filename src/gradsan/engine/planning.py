"""gradsan.plan()."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from gradsan._torch import hiding, tensor_info
from gradsan.engine import arguments, graph_nodes
from gradsan.engine.graph_nodes import GraphNode
from gradsan.model.graph import Graph, Node, describe_save, saved_bytes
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
    """It leaves out parameters, and storages that a node which stays has saved too."""
    parameter_bytes: int
    _details: "_Details"

    def __repr__(self) -> str:
        runs, frees, filled_names = self._details

        def line(node: Node) -> str:
            if not node.saves:
                return f"  {GraphNode(node)}"
            verb = "frees" if node in frees else "keeps"
            return f"  {GraphNode(node)}: {verb} {', '.join(map(describe_save, node.saves))}"

        verdicts = {
            True: f"It fails: {self.reason}.",
            False: "It succeeds.",
            None: f"It may fail: {self.reason}.",
        }
        savers = count(len(frees), "node")
        lines = [
            f"The pass runs {count(len(runs), 'node')}:",
            *graph_nodes.abridged(runs, line),
            f"It frees {size(self.freed_bytes)} saved by {savers}, parameters apart.",
            f"It fills the .grad of {listing(filled_names, 6) or 'nothing'}.",
            verdicts[self.fails],
        ]
        return "\n".join(lines)


class _Details(NamedTuple):
    """What printing a plan needs."""

    runs: list[Node]
    frees: set[Node]
    filled_names: list[str]


def plan(outputs: Any, inputs: Any = None, *, retain_graph: bool = False, keep: Any = ()) -> Plan:
    """Predicts backward() on the outputs, or with `inputs` grad(). It runs and changes nothing.

    `retain_graph` and `keep` are those of gradsan.backward().
    """
    roots = arguments.tensors(outputs, "outputs")
    wanted = None if inputs is None else arguments.tensors(inputs, "inputs")
    kept = arguments.tensors(keep, "keep", may_be_empty=True, need_graph=False)
    with hiding.unobserved():
        taken = graph_nodes.look(roots, also=kept)
        targets = None if wanted is None else taken.find(wanted)
        result = plan_pass(
            taken.graph,
            targets,
            accumulates=wanted is None,
            retain_graph=retain_graph,
            keep=taken.find(kept),
        )
        fails, reason = _verdict(taken, result, wanted or [])
        filled = _filled(taken, result, targets or [])
        names = [_name_of(node, position) for position, (node, _) in enumerate(filled, 1)]
        return Plan(
            runs=list(map(GraphNode, result.runs)),
            frees=list(map(GraphNode, result.frees)),
            fills=[tensor for _, tensor in filled],
            fails=fails,
            failing=GraphNode(result.blocked) if result.blocked else None,
            reason=reason,
            freed_bytes=_freed_bytes(taken.graph, set(result.frees)),
            parameter_bytes=saved_bytes(result.frees, parameters=True),
            _details=_Details(result.runs, set(result.frees), names),
        )


def _verdict(taken: Snapshot, result: Pass, wanted: list[Any]) -> tuple[bool | None, str]:
    """Whether the pass fails, and why."""
    if result.blocked:
        reason = graph_nodes.why_blocked(result.blocked)
        return result.fails, f"{GraphNode(result.blocked)} cannot run, because {reason}"
    reached = set(taken.graph.below(taken.graph.root_nodes)) if wanted else set()
    for position, tensor in enumerate(wanted):
        if reached.isdisjoint(taken.find([tensor])):
            return True, (
                f"inputs[{position}] is not in the graph,"
                " which grad() allows only with allow_unused"
            )
    if not result.uncertain:
        return result.fails, ""
    node = result.uncertain[0]
    if node.opaque:
        return result.fails, f"PyTorch does not show what {GraphNode(node)} saved"
    return result.fails, (
        f"{graph_nodes.why_blocked(node)},"
        f" and the backward of {GraphNode(node)} may or may not read that"
    )


def _name_of(node: Node, position: int) -> str:
    variable = variable_of(node)
    return f"`{variable}`" if variable else f"tensor {position}"


def _freed_bytes(graph: Graph, freed: set[Node]) -> int:
    sizes = {}
    staying = set()
    for node in graph.nodes:
        for save in node.saves:
            if node not in freed:
                staying.add(save.storage)
            elif not save.is_parameter:
                sizes[save.storage] = save.bytes
    return sum(size for storage, size in sizes.items() if storage not in staying)


def _filled(taken: Snapshot, result: Pass, targets: list[Node]) -> list[tuple[Node, torch.Tensor]]:
    filled = []
    for node in result.runs:
        if node.leaf and taken.variable(node).requires_grad:
            filled.append((node, taken.variable(node)))
    # retain_grad() acts as the gradient arrives at a node, even if that node then does not run.
    reached = set(result.runs)
    reached.update([result.blocked] if result.blocked else targets)
    for tensor in tensor_info.python_tensors():
        if tensor.retains_grad and tensor.grad_fn in taken.numbers:
            node = taken.node(tensor.grad_fn)
            if node in reached:
                filled.append((node, tensor))
    return filled
