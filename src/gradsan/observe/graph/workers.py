"""Nodes that a backward pass made itself, under create_graph=True.

They have no frame of the user's, so only their sequence numbers tell which pass made them. On a GPU
the pass runs on a worker, a thread of PyTorch's own, which numbers its nodes by itself.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from gradsan._torch import compiler, nodes
from gradsan.model.events import Call
from gradsan.model.graph import Graph
from gradsan.model.history import History
from gradsan.observe.graph.backward import Backward
from gradsan.observe.graph.numbering import Numbering
from gradsan.observe.graph.records import forget_unrecorded, stack_of

_USUAL_NODES = 20_000
"""The end of a worker's count is not seen, so a pass is taken to make up to this many nodes."""


def runs_on_worker(output: object) -> bool:
    return isinstance(output, torch.Tensor) and not output.is_cpu and output.grad_fn is not None


class _Start:
    """A hook on a root, which runs on the worker as the pass begins."""

    def __init__(self, call: Call) -> None:
        self.call = call

    def __call__(self, gradients: object) -> None:
        if self.call.worker_sequence is None and threading.get_ident() != self.call.thread:
            self.call.worker_sequence = nodes.next_sequence()
            forget_unrecorded(below=self.call.worker_sequence + _USUAL_NODES)


compiler.hide(_Start.__call__)


def follow_worker(backward: Backward) -> bool:
    """Whether the pass runs on a worker. If so, it notes where the worker's count begins."""
    with nodes.unobserved():
        roots = [output.grad_fn for output in backward.request.outputs if runs_on_worker(output)]
    backward.cleanup += tuple(root.register_prehook(_Start(backward.call)).remove for root in roots)
    return bool(roots)


def top_sequence(outputs: Sequence[Any]) -> int:
    """As nodes.top_sequence(). But the number of a root that a worker made says nothing."""
    with nodes.unobserved():
        are_all_users = all(map(stack_of, nodes.nodes_of(outputs)))
    return nodes.top_sequence(outputs) if are_all_users else nodes.next_sequence()


def attribute(graph: Graph, history: History) -> None:
    """Gives each node that a pass made the line and the step of that pass."""
    numbering = Numbering(history)
    for node in graph.nodes:
        if node.leaf or node.stack:
            continue
        made = numbering.find_pass(node.sequence)
        if made is None:
            continue
        node.sequence = made.sequence
        node.stack = made.call.stack
        node.born = made.call.index + 1
        node.step = made.call.step
        graph.whole_pass = None  # the order that was worked out no longer holds
