"""From an error of PyTorch's engine to what the live process shows of its cause."""

import re
from collections.abc import Callable
from typing import Protocol

import torch

from gradsan._torch import checkpoints, nodes, saves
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
from gradsan.model.graph import Node, State
from gradsan.model.scene import Scene
from gradsan.model.site import Stack
from gradsan.observe.graph import functions
from gradsan.observe.graph.backward import Backward
from gradsan.observe.graph.numbering import Numbering
from gradsan.observe.graph.records import record_of
from gradsan.observe.graph.snapshot import Snapshot
from gradsan.observe.heap import members
from gradsan.observe.heap.holders import Heap, Link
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
    r"|an invalid gradient at index (?P<index>\d+)(?: - got (?P<shape>\[.*?]) but .*? with (?P<right>\[.*?]))?"
    r"|a gradient different than None at position (?P<position>\d+))"
)
_TWICE = re.compile(r"Parameter at index (\d+).* has been marked as ready twice", re.DOTALL)
_MOST_HOLDERS, _NODES_IN_SIGNATURE = 8, 64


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
    """Equal for two errors at the same call, if the tops of their graphs come from the same lines and ages."""
    call, top = backward.call, list(backward.roots)
    for node in top:
        if len(top) < _NODES_IN_SIGNATURE:
            top += [other for other, _ in nodes.edges(node) if other is not None]
    made = [
        (node.name(), record and record.stack, record and record.span.index == call.index)
        for node in top
        for record in [record_of(node)]
    ]
    return (
        call.stack,
        call.cell,
        re.sub(r"\d+", "", str(error)),
        tuple(made),
        not top and call.traced,
    )


def describe(
    error: RuntimeError, failed: FailedCall, recorder: Recorder, is_needed: Callable[[type], bool]
) -> Failure:
    message, call = str(error), failed.backward.call
    if saves.FREED_MESSAGE in message:
        return FreedGraph(call)
    if saves.MODIFIED_MESSAGE in message and is_needed(Overwrite):
        return _overwrite(failed, recorder)
    if _NO_GRAPH in message:
        return _detached(failed, recorder)
    if _BAD_INPUT.search(message) and is_needed(UnusedInput):
        return _unused_input(failed, recorder)
    if (found := _BAD_GRADIENTS.search(message)) and is_needed(BadGradients):
        return _bad_gradients(found, failed)
    if found := _TWICE.search(message):
        return _ready_twice(int(found[1]), failed, recorder)
    return Failure(call)


def _detached(failed: FailedCall, recorder: Recorder) -> Detached:
    outputs = [
        one for one in failed.backward.request.outputs if not getattr(one, "requires_grad", True)
    ]
    sources = merged([recorder.tracer.sources_of(one) for one in outputs])
    found = Detached(failed.backward.call, sources.cuts, sources.guessed, torch.is_grad_enabled())
    for link in failed.heap.tensors:
        if link.owner is None or link.value.requires_grad:
            continue
        holder = failed.heap.holder(link)
        cuts = recorder.tracer.sources_of(link.value).cuts
        made = recorder.history.held_graphs.get(str(holder), ())
        if holder.depth and (cuts or made):
            found.kept.append(KeptValue(holder, cuts, made))
    return found


def _bad_gradients(said: re.Match[str], failed: FailedCall) -> Failure:
    call, taken = failed.backward.call, failed.snapshot
    for node in plan.order(taken.graph):
        if node.name == said["node"] and (function := nodes.function_of(taken.live[node.index])):
            found = BadGradients(call, functions.describe(function), node)
            found.counts = (int(said["wanted"]), int(said["got"])) if said["wanted"] else None
            found.shapes = (said["right"], said["shape"]) if said["shape"] else None
            if said["position"]:
                found.position = int(said["position"]) - 1
            elif said["index"]:  # this one counts tensors only
                wanted = [
                    i for i, needed in enumerate(taken.live[node.index].needs_input_grad) if needed
                ]
                found.position = wanted[
                    sum(one is not None for one in node.inputs[: int(said["index"])])
                ]
            return found
    return Failure(call)


def _ready_twice(index: int, failed: FailedCall, recorder: Recorder) -> Failure:
    call, running = failed.backward.call, nodes.running_node()
    reached = {node.leaf.identity for node in failed.snapshot.graph.nodes if node.leaf}
    region = record_of(running) if call.nested and checkpoints.is_reentrant(running) else None
    for replica in reversed(recorder.history.replicas):
        if leaves := reached.intersection(list(replica.names)[index : index + 1]):
            return ReadyTwice(call, replica, leaves.pop(), region.stack if region else ())
    return Failure(call)


def _overwrite(failed: FailedCall, recorder: Recorder) -> Overwrite:
    scene, heap = failed.scene(), failed.heap
    runs = plan.order(scene.graph, scene.inputs, accumulates=scene.call.accumulates)
    saver = next((node for node in runs if node.has(State.MODIFIED)), None)
    if saver is None:
        return Overwrite(scene.call)
    save = next(save for save in saver.saves if save.state is State.MODIFIED)
    links = [link for link in heap.tensors if nodes.storage_of(link.value)[0] == save.storage]
    save.is_parameter |= any(isinstance(link.value, torch.nn.Parameter) for link in links)
    own = [link for link in links if not link.is_inside(torch.optim.Optimizer)]
    found = Overwrite(scene.call, saver, save, [heap.holder(link) for link in own[:_MOST_HOLDERS]])
    held = recorder.optimizers.held().items()
    found.optimizers = frozenset(
        n for n, some in held if any(nodes.storage_of(t)[0] == save.storage for t in some)
    )
    saved = [
        one
        for other, one in saves.read(failed.snapshot.live[saver.index])
        if other == save and one is not None
    ]
    tensors = saved + [link.value for link in links]
    found.recorded_write = _recorded_write(saver, tensors, Numbering(recorder.history))
    found.module_note = next(filter(None, map(_module_note, links)), "")
    return found


def _recorded_write(saver: Node, tensors: list[torch.Tensor], numbering: Numbering) -> Stack:
    """Each write gives the tensor a new node, whose first input is the one that it had before."""
    first = None
    for tensor in tensors:
        node = nodes.base_of(tensor).grad_fn
        while node is not None and type(node) is not nodes.ACCUMULATE_GRAD:
            if numbering.sequence(node) <= saver.sequence:
                break
            first = node if first is None else min(first, node, key=numbering.sequence)
            node = next((other for other, _ in nodes.edges(node)), None)
    record = None if first is None else record_of(first)
    return () if record is None else record.stack


def _module_note(link: Link) -> str:
    owner = link.owner.value if link.owner else None
    if isinstance(owner, torch.nn.Embedding | torch.nn.EmbeddingBag) and members.attributes(
        owner
    ).get("max_norm"):
        return "An embedding with max_norm rescales its weight in place at every lookup."
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if distributed and type(link.label) is str and link.label.startswith("running_"):
        return "DistributedDataParallel overwrites buffers in each forward pass, unless broadcast_buffers=False."
    return ""


def _unused_input(failed: FailedCall, recorder: Recorder) -> Failure:
    call, heap = failed.backward.call, failed.heap
    tensors = [value for value in failed.backward.request.inputs if isinstance(value, torch.Tensor)]
    missing = [t for t in tensors if not t.requires_grad] or [
        t for t in tensors if not failed.snapshot.find([t])
    ]
    if not missing:
        return Failure(call)
    tensor = missing[0]
    held = [heap.holder(link) for link in heap.tensors if link.value is tensor][:_MOST_HOLDERS]
    record = None if tensor.grad_fn is None else record_of(tensor.grad_fn)
    cuts = () if tensor.requires_grad else recorder.tracer.sources_of(tensor).cuts
    made = () if record is None else record.stack
    return UnusedInput(
        call, id(tensor), held, made, tensor.requires_grad, leaves_under([tensor]), cuts
    )
