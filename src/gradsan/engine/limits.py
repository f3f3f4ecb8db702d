"""Where gradsan's own engine cannot equal PyTorch's, as far as that can be seen."""

import torch

from gradsan._torch import execution, nodes, saves
from gradsan._torch.execution import Gradient
from gradsan.engine import graph_nodes
from gradsan.engine.arguments import GraphError
from gradsan.engine.graph_nodes import GraphNode
from gradsan.model import plan
from gradsan.model.graph import Node
from gradsan.observe.graph.snapshot import Snapshot


def refuse_if_needed(taken: Snapshot) -> None:
    for node, live in zip(taken.graph.nodes, taken.live, strict=True):
        if plan.fails(node):
            raise GraphError(
                f"{GraphNode(node)} cannot run, because {graph_nodes.why_blocked(node)}"
            )
        if obstacle := execution.obstacle(live):
            raise GraphError(f"steps() cannot run {GraphNode(node)}: {obstacle}")


def hooked_nodes(taken: Snapshot) -> set[int]:
    hooked = [
        tensor
        for tensor in nodes.python_tensors()
        if nodes.has_hooks(tensor) and tensor.requires_grad
    ]
    return {node.index for node in taken.find(hooked)} | {
        index for index, live in enumerate(taken.live) if execution.has_node_hooks(live)
    }


def caveats(taken: Snapshot, node: Node, incoming: list[Gradient], hooked: set[int]) -> list[str]:
    live, found = taken.live[node.index], []
    if node.index in hooked or node.op == "BackwardHookFunction":
        found.append(f"a hook on {GraphNode(node)} was not run")
    missing = isinstance(live, nodes.CustomNode) and any(gradient is None for gradient in incoming)
    if missing and saves.forward_mentions(live, "set_materialize_grads"):
        found.append(f"{node.name} got zeros where it may have asked for None")
    if node.leaf and torch.distributed.is_available() and torch.distributed.is_initialized():
        found.append("the gradient is this process's own, not averaged over ranks")
    return found
