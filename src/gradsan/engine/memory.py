"""gradsan.memory()."""

import importlib

import torch
from torch.optim import Optimizer

from gradsan._torch import hiding
from gradsan._torch.optimizers import parameters_of
from gradsan.engine import arguments, graph_nodes
from gradsan.model.memory import Memory
from gradsan.observe.graph import attribution
from gradsan.observe.graph import memory as counting
from gradsan.observe.heap import models

importlib.import_module("gradsan.report.tables")  # it registers how the tables print


def memory(loss: torch.Tensor, model: torch.nn.Module | None = None) -> Memory:
    """What the graph of a loss, or of several, has saved for backward. Call it before backward().

    Lines and modules are known only if the forward pass ran under gradsan.watch().
    """
    outputs = arguments.tensors(loss, "loss")
    known = None if model is None else models.given(arguments.model(model))
    with hiding.unobserved():
        heap = graph_nodes.callers_heap()
        optimizers = [link.value for link in heap.instances(Optimizer)]
        taken = counting.take(outputs, optimizers)
        if known is None:
            known = models.found(heap, attribution.seen_running(taken))
        result = counting.measure(taken, known)
        leaves = {node.leaf.identity for node in taken.graph.nodes if node.leaf}
        involved = [each for each in optimizers if leaves & set(map(id, parameters_of(each)))]
        counting.add_training_state(result, known, involved, read_grad=True)
    if not result.saved_bytes:
        result.notes.append(
            "This graph holds nothing. If backward() has freed it, call memory() before backward()."
        )
    return result
