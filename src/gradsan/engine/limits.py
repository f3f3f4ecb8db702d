"""Where gradsan's own engine cannot equal PyTorch's, as far as that can be seen."""

import torch

from gradsan._torch import execution, nodes, saves, tensor_info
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
        obstacle = execution.obstacle(live)
        if obstacle:
            raise GraphError(f"steps() cannot run {GraphNode(node)}: {obstacle}")


def hooked_nodes(taken: Snapshot) -> set[int]:
    with_hooks = filter(tensor_info.has_hooks, tensor_info.python_tensors())
    hooked_tensors = [tensor for tensor in with_hooks if tensor.requires_grad]
    hooked = {node.index for node in taken.find(hooked_tensors)}
    for index, live in enumerate(taken.live):
        if execution.has_node_hooks(live):
            hooked.add(index)
    return hooked


def caveats(taken: Snapshot, node: Node, incoming: list[Gradient], hooked: set[int]) -> list[str]:
    """Why this node may give other gradients under PyTorch's engine."""
    live = taken.live[node.index]
    reasons = []
    if node.index in hooked or node.op == "BackwardHookFunction":
        reasons.append(f"a hook on {GraphNode(node)} was not run")
    lacks_a_gradient = any(gradient is None for gradient in incoming)
    is_custom = isinstance(live, nodes.CustomNode)
    if is_custom and lacks_a_gradient and saves.forward_mentions(live, "set_materialize_grads"):
        reasons.append(f"{node.name} got zeros where it may have asked for None")
    if node.leaf and torch.distributed.is_available() and torch.distributed.is_initialized():
        reasons.append("the gradient is this process's own, not averaged over ranks")
    return reasons
