"""Nodes that a backward pass made itself. They have no user's frame, so their sequence numbers tell which pass."""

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
from gradsan.observe.graph.records import forget_unrecorded, record_of

_USUAL_NODES = 20_000
"""Where the count of a device's thread ends is not seen, so a pass is taken to make up to this many."""


def runs_on_worker(output: object) -> bool:
    return isinstance(output, torch.Tensor) and not output.is_cpu and output.grad_fn is not None


class _Start:
    def __init__(self, call: Call) -> None:
        self.call = call

    def __call__(self, gradients: object) -> None:
        if self.call.worker_sequence is None and threading.get_ident() != self.call.thread:
            self.call.worker_sequence = nodes.next_sequence()
            forget_unrecorded(below=self.call.worker_sequence + _USUAL_NODES)


compiler.hide(_Start.__call__)


def follow_worker(backward: Backward) -> bool:
    """Learns where the count of the device's thread stands when the pass begins, if it runs on one."""
    with nodes.unobserved():
        roots = [output.grad_fn for output in backward.request.outputs if runs_on_worker(output)]
    backward.cleanup += tuple(root.register_prehook(_Start(backward.call)).remove for root in roots)
    return bool(roots)


def top_sequence(outputs: Sequence[Any]) -> int:
    """The number of a root that a device's thread made says nothing of the nodes under it."""
    with nodes.unobserved():
        records = [record_of(node) for node in map(nodes.node_of, outputs) if node is not None]
    return (
        nodes.top_sequence(outputs)
        if all(record and record.stack for record in records)
        else nodes.next_sequence()
    )


def attribute(graph: Graph, history: History) -> None:
    numbering = Numbering(history)
    for node in graph.nodes:
        if node.leaf or node.stack:
            continue
        if made := numbering.find_pass(node.sequence):
            maker, node.sequence = made
            graph.whole_pass = None
            node.stack, node.born, node.step = maker.stack, maker.index + 1, maker.step
