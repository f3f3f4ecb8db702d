"""Turns each traced call of a torch function into the events that its graph will not show."""

import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from gradsan._torch import module_calls, nodes, replicas
from gradsan._torch.nodes import LiveNode
from gradsan.model.events import (
    Constant,
    Reason,
    Replica,
    RequiresGrad,
    Sources,
    Traced,
    Use,
    Zero,
    ZeroGrad,
)
from gradsan.model.graph import SUMS, op_of
from gradsan.model.history import History
from gradsan.model.site import Stack
from gradsan.observe import stacks
from gradsan.observe.graph.records import CUTS
from gradsan.observe.trace import op_names
from gradsan.observe.trace.cuts import Cuts, has_gradient_cut
from gradsan.observe.trace.drops import DropWatch
from gradsan.observe.trace.operands import Op, constant_in, is_literal_zero, tensors_in
from gradsan.observe.trace.provenance import UNKNOWN
from gradsan.observe.trace.writes import Writes
from gradsan.observe.weights.ledger import GradientWatch

_FOLLOWED = "gradsan.followed"
"""The key in a node's metadata for the followed leaves under it."""


class OpReader:
    def __init__(
        self, history: History, gradients: GradientWatch, emit: Callable[[Traced], None]
    ) -> None:
        self.history = history
        self._gradients = gradients
        self._emit = emit
        self.cuts = Cuts(history, self.emit)
        self.provenance = self.cuts.provenance
        self._writes = Writes(history, gradients, self.cuts, self.emit)
        self._drops = DropWatch(history)
        self.followed: frozenset[int] = frozenset()
        """The leaves whose uses a kind has asked to be told of."""
        self.inference: weakref.WeakKeyDictionary[torch.UntypedStorage, Stack]
        """Where each inference tensor was made."""
        self.inference = weakref.WeakKeyDictionary()
        self._not_computations: dict[str, Callable[[Op, Any, FrameType], None]] = {
            "grad": self._writes.note_grad_read,
            "grad=": self._writes.note_grad_set,
            "data=": self._writes.note_data_set,
            "requires_grad=": self._note_requires_grad,
            "requires_grad_": self._note_requires_grad,
            "_set_grad_enabled": self.cuts.note_grad_mode,
        }

    def restart(self) -> None:
        """After each backward call."""
        self.cuts.restart()
        self._writes.restart()

    def forget(self) -> None:
        """When the trace stops."""
        self.restart()
        self.cuts.forget()

    def emit(self, event: Traced) -> None:
        event.before = self.history.begun
        event.sequence = nodes.next_sequence()
        self.history.trace.append(event)
        if isinstance(event, ZeroGrad):
            self._gradients.record("cleared", event.leaves)
        self._emit(event)

    def reads_quickly(self, name: str, arguments: tuple[Any, ...], result: Any) -> bool:
        """For a call that wrote nothing. True for most, and then `read` is not needed."""
        if type(result) is not Tensor or self._writes.leaves_read:
            return False
        if not result.requires_grad:
            if name in op_names.MAKES_NEW_VALUES or result.is_inference():
                return False
            return self.cuts.pass_on(arguments, result)
        if self.followed or self.history.replicas:
            return False
        for item in arguments:
            if type(item) is int:
                continue
            is_plain = type(item) is Tensor or type(item) is Parameter
            if not (is_plain and item.requires_grad):
                return False
        return True  # the graph shows all that it did

    def read(self, name: str, op: Op, result: Any, frame: FrameType) -> None:
        handler = self._not_computations.get(name)
        if handler:
            handler(op, result, frame)
            return
        written = op.written()
        if not name.startswith("_foreach"):
            del written[1:]  # the others are views of the first
        for tensor in written:
            self._writes.note_write(name, tensor, frame)
        if op.tensors:
            if name in op_names.CONVERTS:
                self._note_conversion(name, op, result, frame)
            elif name in op_names.ADDS_OR_SUBTRACTS and self._writes.leaves_read:
                self._writes.note_sum(name, op, frame)
        if op.attached:
            for replica in self.history.replicas:
                self._note_use_of_replica(replica, op, frame)
        outputs = tensors_in(result) + written
        for output in outputs:
            operands = op.behind(output) if len(outputs) > 1 else op
            self._note_output(name, operands, output, frame)

    def _note_conversion(self, name: str, op: Op, result: Any, frame: FrameType) -> None:
        if frame.f_globals.get("__name__") == "torch._tensor_str":  # the tensor is being printed
            return
        sources = self.cuts.sources_of_constant(name, op, "number", frame)
        if sources is not UNKNOWN and frame.f_code.co_name != "__format__":
            self.provenance.note_conversion(result, sources)

    def _note_output(self, name: str, op: Op, output: Tensor, frame: FrameType) -> None:
        if not output.requires_grad:
            self._note_constant(name, op, output, frame)
        elif not op.attached or (name == "tensor" and output.is_leaf):
            self._note_new_leaf(name, op, output, frame)
        elif len(op.attached) < len(op.items) or self.followed:
            self._note_node(name, op, output, frame)

    def _note_new_leaf(self, name: str, op: Op, leaf: Tensor, frame: FrameType) -> None:
        """As from `torch.tensor(x, requires_grad=True)`."""
        sources = self.cuts.sources_of_constant(name, op, "rebuild", frame)
        self.provenance.assign(leaf, sources)
        self.emit(RequiresGrad(stacks.users_stack(frame), id(leaf), True, sources.cuts))

    def _note_constant(self, name: str, op: Op, output: Tensor, frame: FrameType) -> None:
        if output.is_inference() and (memory := nodes.memory_of(output)) is not None:
            self.inference.setdefault(memory, stacks.users_stack(frame))
        sources = self.cuts.sources_of_constant(name, op, _reason_of(name), frame)
        if not sources.cuts and is_literal_zero(name, op, output):
            self.emit(Zero(stacks.users_stack(frame)))
        if sources is UNKNOWN and name not in op_names.REPLACES_VALUES:
            return
        if has_gradient_cut(sources) and _is_meant_as_constant(name, output, frame):
            other_cuts = tuple(cut for cut in sources.cuts if cut.reason != "gradient")
            sources = Sources(other_cuts, sources.guessed)
        self.provenance.assign(output, sources)

    def _note_node(self, name: str, op: Op, output: Tensor, frame: FrameType) -> None:
        """For an op with a graph, which may also have taken constants or followed leaves."""
        sources = self.cuts.inherited(name, op)
        are_scalars = set(map(Tensor.numel, op.tensors)) == {1}
        if not (sources.cuts or self.followed or are_scalars) or not torch.is_grad_enabled():
            return
        node = nodes.settled_grad_fn(output)
        if node is None:
            return
        if op_of(node.name()) in SUMS:
            self._note_term(node, op, sources, frame, is_scalar=are_scalars)
        if sources.cuts:
            node.metadata[CUTS] = node.metadata.get(CUTS, ()) + sources.cuts
        if self.followed:
            self._note_use_of_followed(node, op, output, frame)

    def _note_term(
        self, node: LiveNode, op: Op, sources: Sources, frame: FrameType, *, is_scalar: bool
    ) -> None:
        """A constant that is added to a value with a graph may be a lost term of the loss."""
        cuts = sources.cuts
        value = None
        if is_scalar:
            if not cuts:
                value = constant_in(op, may_be_rebuilt=bool(sources.guessed))
            is_suspect = bool(cuts or sources.guessed) or value is not None
        else:
            # Larger constants are mostly targets and baselines, unless torch.tensor() made them.
            cuts = tuple(cut for cut in cuts if cut.reason == "rebuild")
            is_suspect = bool(cuts)
        if is_suspect:
            self.emit(Constant(stacks.users_stack(frame), nodes.sequence(node), cuts, value))

    def _note_use_of_followed(
        self, node: LiveNode, op: Op, output: Tensor, frame: FrameType
    ) -> None:
        leaves = self.followed.intersection(map(id, op.attached))
        for operand in op.attached:
            maker = nodes.settled_grad_fn(operand)
            if maker is not None:
                leaves = leaves.union(maker.metadata.get(_FOLLOWED, ()))
        if not leaves:
            return
        node.metadata[_FOLLOWED] = leaves
        use = Use(stacks.users_stack(frame), leaves)
        self.emit(use)
        self._drops.watch(output, use, frame)

    def _note_use_of_replica(self, replica: Replica, op: Op, frame: FrameType) -> None:
        if not (torch.is_grad_enabled() or self.cuts.is_in_checkpoint):
            return
        leaves = frozenset(key for key in map(id, op.attached) if key in replica.names)
        if not leaves:
            return
        use = Use(stacks.users_stack(frame), leaves, before=self.history.begun)
        replica.uses.update(dict.fromkeys(leaves, use))
        if replicas.is_in_wrapper():
            replica.was_called = True
        if not (replica.was_called or leaves <= replica.entries.keys()):
            entry = stacks.users_stack(module_calls.outside(frame, replica.methods))
            replica.entries.update(dict.fromkeys(leaves, entry))

    def _note_requires_grad(self, op: Op, result: Any, frame: FrameType) -> None:
        if not op.tensors:
            return
        tensor = op.tensors[0]
        required_grad = bool(op.attached)
        if tensor.requires_grad == required_grad:
            return
        stack = stacks.users_stack(frame)
        if tensor.requires_grad:
            self.emit(RequiresGrad(stack, id(tensor), True, self.provenance.of(tensor).cuts))
            return
        self.emit(RequiresGrad(stack, id(tensor), False))
        cut = self.cuts.cut("frozen", "requires_grad", frozenset({id(tensor)}), frame)
        self.provenance.assign(tensor, Sources((cut,)))


def _reason_of(name: str) -> Reason:
    if name in op_names.DETACHES:
        return "detach"
    return "rebuild" if name in op_names.BUILDS_FROM_DATA else "discrete"


def _is_meant_as_constant(name: str, output: Tensor, frame: FrameType) -> bool:
    """For a value computed from a gradient: whether the program shows that it wants no graph."""
    # jacobian() detaches its results by itself, which says nothing of what its caller wants.
    if frame.f_globals.get("__name__") == "torch.autograd.functional":
        return False
    is_discrete = not (output.is_floating_point() or output.is_complex())
    return is_discrete or name in op_names.MEANS_CONSTANT or not torch.is_grad_enabled()
