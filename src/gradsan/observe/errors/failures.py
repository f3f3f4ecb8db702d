"""From an error of PyTorch's engine to what the live process shows of its cause."""

import re
from collections.abc import Callable
from typing import Protocol

import torch

from gradsan._torch import checkpoints, nodes, saves, tensor_info
from gradsan.model import plan
from gradsan.model.failures import (
    BadGradients,
    Detached,
    Failure,
    FreedGraph,
    KeptValue,
    Overwrite,
    ReadyTwice,
    UnusedInput,
)
from gradsan.model.graph import Node, Save, State
from gradsan.model.scene import Scene
from gradsan.model.site import Stack
from gradsan.observe.graph import functions
from gradsan.observe.graph.backward import Backward
from gradsan.observe.graph.numbering import Numbering
from gradsan.observe.graph.records import record_of, stack_of
from gradsan.observe.graph.snapshot import MOST_HOLDERS, Snapshot
from gradsan.observe.heap import members
from gradsan.observe.heap.holders import Heap
from gradsan.observe.heap.links import Link
from gradsan.observe.recorder import Recorder
from gradsan.observe.trace.cut_off import leaves_under
from gradsan.observe.trace.provenance import merged

_NO_GRAPH = "does not require grad and does not have a grad_fn"
_BAD_INPUT = re.compile(
    r"differentiated Tensors?.* (does not require grad|not have been used)|of the input tensors"
)
_BAD_GRADIENTS = re.compile(
    r"[Ff]unction (?P<node>\w+) returned "
    r"(?:an incorrect number of gradients \(expected (?P<wanted>\d+), got (?P<got>\d+)"
    r"|an invalid gradient at index (?P<index>\d+)"
    r"(?: - got (?P<shape>\[.*?]) but .*? with (?P<right>\[.*?]))?"
    r"|a gradient different than None at position (?P<position>\d+))"
)
_TWICE = re.compile(r"Parameter at index (\d+).* has been marked as ready twice", re.DOTALL)
_NODES_IN_SIGNATURE = 64


class FailedCall(Protocol):
    """Each part is worked out when it is first read."""

    @property
    def backward(self) -> Backward: ...
    @property
    def heap(self) -> Heap: ...
    @property
    def snapshot(self) -> Snapshot: ...
    def scene(self) -> Scene: ...


def signature(error: RuntimeError, backward: Backward) -> object:
    """Equal for two errors at one call, if the tops of their graphs agree in lines and ages."""
    call = backward.call
    top = list(backward.roots)
    for node in top:
        if len(top) < _NODES_IN_SIGNATURE:
            top += nodes.inputs_of(node)
    origins = tuple(_origin(node, call.index) for node in top)
    message = re.sub(r"\d+", "", str(error))
    # A loss without a graph is explained better once its step has been traced.
    is_traced_without_graph = call.traced and not top
    return call.stack, call.cell, message, origins, is_traced_without_graph


def _origin(node: nodes.LiveNode, call_index: int) -> object:
    record = record_of(node)
    if record is None:
        return node.name()
    is_new = record.span.index == call_index
    return node.name(), record.stack, is_new


def describe(
    error: RuntimeError, failed: FailedCall, recorder: Recorder, is_needed: Callable[[type], bool]
) -> Failure:
    message = str(error)
    call = failed.backward.call
    if saves.FREED_MESSAGE in message:
        return FreedGraph(call)
    if saves.MODIFIED_MESSAGE in message and is_needed(Overwrite):
        return _overwrite(failed, recorder)
    if _NO_GRAPH in message:
        return _detached(failed, recorder)
    if _BAD_INPUT.search(message) and is_needed(UnusedInput):
        return _unused_input(failed, recorder)
    complaint = _BAD_GRADIENTS.search(message)
    if complaint and is_needed(BadGradients):
        return _bad_gradients(complaint, failed)
    complaint = _TWICE.search(message)
    if complaint:
        return _ready_twice(int(complaint[1]), failed, recorder)
    return Failure(call)


def _detached(failed: FailedCall, recorder: Recorder) -> Detached:
    sources_of = recorder.tracer.sources_of
    outputs = failed.backward.request.outputs
    detached = [output for output in outputs if not getattr(output, "requires_grad", True)]
    sources = merged(list(map(sources_of, detached)))
    failure = Detached(failed.backward.call, sources.cuts, sources.guessed, torch.is_grad_enabled())
    for link in failed.heap.tensors:
        if link.owner is None or link.value.requires_grad:
            continue
        holder = failed.heap.holder(link)
        cuts = sources_of(link.value).cuts
        made = recorder.history.held_graphs.get(str(holder), ())
        if holder.depth and (cuts or made):
            failure.kept.append(KeptValue(holder, cuts, made))
    return failure


def _bad_gradients(complaint: re.Match[str], failed: FailedCall) -> Failure:
    call = failed.backward.call
    for node in plan.order(failed.snapshot.graph):
        live = failed.snapshot.live[node.index]
        function = nodes.function_of(live)
        if function is None or node.name != complaint["node"]:
            continue
        failure = BadGradients(call, functions.describe(function), node)
        if complaint["wanted"]:
            failure.counts = int(complaint["wanted"]), int(complaint["got"])
        if complaint["shape"]:
            failure.shapes = complaint["right"], complaint["shape"]
        if complaint["position"]:
            failure.position = int(complaint["position"]) - 1
        elif complaint["index"]:
            failure.position = _position_of_tensor(int(complaint["index"]), node, live)
        return failure
    return Failure(call)


def _position_of_tensor(index: int, node: Node, live: nodes.LiveNode) -> int:
    """From an index among a Function's tensors to the position among all its arguments."""
    needing_grad = [position for position, needs in enumerate(live.needs_input_grad) if needs]
    earlier = node.inputs[:index]
    return needing_grad[len(earlier) - earlier.count(None)]


def _ready_twice(index: int, failed: FailedCall, recorder: Recorder) -> Failure:
    call = failed.backward.call
    running = nodes.running_node()
    region = stack_of(running) if call.nested and checkpoints.is_reentrant(running) else ()
    reached = {node.leaf.identity for node in failed.snapshot.graph.nodes if node.leaf}
    for replica in reversed(recorder.history.replicas):
        leaves = list(replica.names)
        if index < len(leaves) and leaves[index] in reached:
            return ReadyTwice(call, replica, leaves[index], region)
    return Failure(call)


def _overwrite(failed: FailedCall, recorder: Recorder) -> Overwrite:
    scene = failed.scene()
    first = _first_modified_save(scene)
    if first is None:
        return Overwrite(scene.call)
    saver, save = first
    links = [link for link in failed.heap.tensors if _shares_memory(link.value, save)]
    if any(isinstance(link.value, torch.nn.Parameter) for link in links):
        save.is_parameter = True
    named = [link for link in links if not link.is_inside(torch.optim.Optimizer)]
    failure = Overwrite(
        scene.call, saver, save, list(map(failed.heap.holder, named[:MOST_HOLDERS]))
    )

    optimizers = set()
    for number, weights in recorder.optimizers.held().items():
        if any(_shares_memory(weight, save) for weight in weights):
            optimizers.add(number)
    failure.optimizers = frozenset(optimizers)

    tensors = []
    for other, tensor in saves.read(failed.snapshot.live[saver.index]):
        if other == save and tensor is not None:
            tensors.append(tensor)
    tensors += [link.value for link in links]
    failure.recorded_write = _recorded_write(saver, tensors, Numbering(recorder.history))
    failure.module_note = next(filter(None, map(_module_note, links)), "")
    return failure


def _first_modified_save(scene: Scene) -> tuple[Node, Save] | None:
    """The one that the engine has come to, and raised for."""
    for node in plan.order(scene.graph, scene.inputs, accumulates=scene.call.accumulates):
        for save in node.saves:
            if save.state is State.MODIFIED:
                return node, save
    return None


def _shares_memory(tensor: torch.Tensor, save: Save) -> bool:
    return tensor_info.storage_of(tensor)[0] == save.storage


def _recorded_write(saver: Node, tensors: list[torch.Tensor], numbering: Numbering) -> Stack:
    """The line of the first write after the save, if that left a node.

    Each such write gives the tensor a new node, whose first input is the node that it had before.
    """
    writes = []
    for tensor in tensors:
        node = tensor_info.base_of(tensor).grad_fn
        while node is not None and type(node) is not nodes.ACCUMULATE_GRAD:
            if numbering.sequence(node) <= saver.sequence:
                break
            writes.append(node)
            edges = nodes.edges(node)
            node = edges[0][0] if edges else None
    if not writes:
        return ()
    return stack_of(min(writes, key=numbering.sequence))


def _module_note(link: Link) -> str:
    """Some writes are PyTorch's own, so the user's code shows nothing of them."""
    owner = link.owner.value if link.owner else None
    is_embedding = isinstance(owner, torch.nn.Embedding | torch.nn.EmbeddingBag)
    if is_embedding and members.attributes(owner).get("max_norm"):
        return "An embedding with max_norm rescales its weight in place at every lookup."
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    is_running_statistic = type(link.label) is str and link.label.startswith("running_")
    if is_distributed and is_running_statistic:
        return (
            "DistributedDataParallel overwrites buffers in each forward pass,"
            " unless broadcast_buffers=False."
        )
    return ""


def _unused_input(failed: FailedCall, recorder: Recorder) -> Failure:
    call = failed.backward.call
    tensor = _first_missing_input(failed)
    if tensor is None:
        return Failure(call)
    links = [link for link in failed.heap.tensors if link.value is tensor]
    held = list(map(failed.heap.holder, links[:MOST_HOLDERS]))
    made = () if tensor.grad_fn is None else stack_of(tensor.grad_fn)
    cuts = () if tensor.requires_grad else recorder.tracer.sources_of(tensor).cuts
    return UnusedInput(
        call, id(tensor), held, made, tensor.requires_grad, leaves_under([tensor]), cuts
    )


def _first_missing_input(failed: FailedCall) -> torch.Tensor | None:
    """PyTorch first checks that all inputs require grad, and then that all are in the graph."""
    tensors: list[torch.Tensor] = list(filter(torch.is_tensor, failed.backward.request.inputs))
    for tensor in tensors:
        if not tensor.requires_grad:
            return tensor
    for tensor in tensors:
        if not failed.snapshot.find([tensor]):
            return tensor
    return None
