"""Follows the ops from the weights to the loss, and sums up what each gives and receives."""

import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch

from gradsan._torch import custom_functions, functions, hiding, nodes, randomness, tensor_info
from gradsan.compare.recording import executions, op_names
from gradsan.compare.recording.executions import Execution, sums_of, tensors_in
from gradsan.compare.recording.weights import precision_of
from gradsan.model.recording import FLOAT32, Draw

MOST_OPS = 100_000
"""The most ops that are traced between two backward calls."""
_COST_OF_AN_OP = 20_000
"""In elements that could be summed up in the same time."""
_TF32 = 2.0**-10


class Listener(Protocol):
    def is_weight(self, tensor: torch.Tensor) -> bool: ...
    def before_use(self, name: str, operands: list[torch.Tensor]) -> None: ...
    def gradients_written(self, leaves: list[torch.Tensor], frame: FrameType) -> None: ...
    def trace_fails(self) -> None: ...


class _Call(NamedTuple):
    """What has to be read before an op runs, since it may write to its operands."""

    arguments: tuple[Any, ...]
    operands: list[torch.Tensor]
    takes_gradient: bool
    generator: int | None


class Tracer:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._watch = functions.FunctionWatch(self)
        self._makers: dict[int, tuple[weakref.ref[torch.Tensor], Execution]] = {}
        self._order = itertools.count()
        self._pauses = 0
        self._custom_depth = 0
        self._ops = 0
        self._is_in_forward = False
        self.sums_results = True
        self.cost = 0
        """How many elements have been summed up."""
        self.precision = FLOAT32
        self.draws: list[Draw] = []
        self.reached: list[Execution] = []
        """The executions that the backward call under way has sent a gradient to."""
        self.gradient_owners: dict[int, torch.Tensor] = {}
        """The weights, by the memory of their .grad."""

    def install(self, undo: ExitStack) -> None:
        self._watch.start()
        custom_functions.observe(self._custom_call, self._watch.undo)
        undo.callback(self._watch.stop)

    @property
    def is_on(self) -> bool:
        """Tracing stops for good at the first compiled call."""
        return self._watch.is_on

    def pause(self) -> None:
        self._pauses += 1

    def resume(self) -> None:
        self._pauses -= 1

    def end_forward(self) -> None:
        self._is_in_forward = False
        self._ops = 0

    def maker_of(self, tensor: torch.Tensor) -> Execution | None:
        known = self._makers.get(id(tensor))
        if known is None:
            return None
        reference, execution = known
        return execution if reference() is tensor else None

    def before(
        self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> _Call | None:
        if self._pauses or name == "grad":
            return None
        if functions.is_transformed() or tensor_info.is_capturing():
            return None
        try:
            with hiding.hidden_from_modes():
                operands = tensors_in([*arguments, *options.values()])
                self._listener.before_use(name, operands)
                takes_gradient = any(operand.requires_grad for operand in operands)
                generator = None
                if operands and op_names.may_drop_out(name):
                    generator = randomness.generator_checksum(operands[0].device)
                return _Call(arguments, operands, takes_gradient, generator)
        except Exception:
            self._listener.trace_fails()
            return None

    def after(self, name: str, token: _Call, result: Any, frame: FrameType) -> None:
        try:
            with hiding.unobserved(), torch.no_grad():
                results = tensors_in(token.arguments[:1] if name in op_names.GATHERS else [result])
                self._note_randomness(name, token, results, frame)
                if self.gradient_owners or name == "grad=":
                    self._note_writes(name, token, frame)
                self._note_op(name, token, results, frame)
        except Exception:
            self._listener.trace_fails()

    @contextmanager
    def _custom_call(
        self, name: str, arguments: tuple[Any, ...], frame: FrameType
    ) -> Iterator[Callable[[Any], None]]:
        token = self.before("", arguments, {}) if self.is_on else None
        self._custom_depth += 1
        try:
            yield partial(self._custom_call_ends, name, token, frame)
        finally:
            self._custom_depth -= 1

    def _custom_call_ends(
        self, name: str, token: _Call | None, frame: FrameType, result: Any
    ) -> None:
        if token is None:
            return
        try:
            with hiding.unobserved(), torch.no_grad():
                results = tensors_in([result])
                inner = [maker for maker in map(self.maker_of, results) if maker]
                execution = self._note_op(name, token, results, frame)
                if execution:
                    execution.operands += inner
                    execution.is_custom = True
                    execution.is_inside_custom = self._custom_depth > 1
        except Exception:
            self._listener.trace_fails()

    def note_gradients_of(self, outputs: list[torch.Tensor], gradients: list[torch.Tensor]) -> None:
        """What autograd.grad() gives may go into a loss, as in a gradient penalty."""
        call = _Call(arguments=(), operands=outputs, takes_gradient=True, generator=None)
        self._note_op("autograd.grad", call, gradients, sys._getframe())  # noqa: SLF001

    def _note_op(
        self, name: str, call: _Call, results: list[torch.Tensor], frame: FrameType
    ) -> Execution | None:
        results = [result for result in results if self._is_activation(result)]
        if not results or name in op_names.TAKING_ONLY_A_FORM or self._ops > MOST_OPS:
            return None
        execution = self._execution_of(name, call, frame)
        if execution is None:
            return None
        self._ops += 1
        self._classify(execution, call, results)
        if self.sums_results:
            self._sum_up(execution, call, results)
        if execution.has_data:
            if execution.is_tracked:
                self._is_in_forward = True
            if execution.is_tracked or execution.is_inside_custom:
                self.precision = max(self.precision, _precision_of_op(name, results[0]))
        for result in results:
            reference = weakref.ref(result, partial(self._forget, id(result)))
            self._makers[id(result)] = reference, execution
        return execution

    def _is_activation(self, tensor: torch.Tensor) -> bool:
        return tensor_info.has_plain_data(tensor) and not self._listener.is_weight(tensor)

    def _execution_of(self, name: str, call: _Call, frame: FrameType) -> Execution | None:
        """None for an op that does not depend on a weight."""
        makers, weights, others = self._sort(call.operands)
        # An operand that has a graph but no maker comes from an op that no mode sees.
        is_derived = any(nodes.settled_grad_fn(operand) is not None for operand in others)
        if not (makers or weights or is_derived):
            return None
        location = executions.locate(frame)
        had_data = is_derived or any(maker.has_data for maker in makers)
        inputs = [other for other in others if other.ndim and tensor_info.has_plain_data(other)]
        execution = Execution(
            name=name,
            key=(name, *location.key, *weights),
            place=location.place,
            module=location.module,
            order=next(self._order),
            operands=makers,
            weights=weights,
            has_data=had_data or bool(inputs),
        )
        if inputs and not had_data:
            _note_data(execution, inputs[0])
        return execution

    def _classify(self, execution: Execution, call: _Call, results: list[torch.Tensor]) -> None:
        execution.is_scalar = all(result.numel() == 1 for result in results)
        execution.is_tracked = any(result.requires_grad for result in results)
        execution.is_inside_custom = self._custom_depth > 0
        if call.takes_gradient and not execution.is_tracked and not execution.is_inside_custom:
            execution.is_cut = any(result.is_floating_point() for result in results)

    def _forget(self, identity: int, reference: object) -> None:
        self._makers.pop(identity, None)

    def _sort(
        self, operands: list[torch.Tensor]
    ) -> tuple[list[Execution], list[int], list[torch.Tensor]]:
        """Sorts operands into the ops that made them, the ids of weights, and the rest."""
        makers = []
        weights = []
        others = []
        for operand in operands:
            if self._listener.is_weight(operand):
                weights.append(id(operand))
                continue
            maker = self.maker_of(operand)
            if maker:
                makers.append(maker)
            else:
                others.append(operand)
        return makers, weights, others

    def _sum_up(self, execution: Execution, call: _Call, results: list[torch.Tensor]) -> None:
        execution.result = sums_of(results, without_masks=not execution.is_scalar)
        self.cost += execution.result.elements + _COST_OF_AN_OP
        if execution.is_scalar and call.arguments:
            execution.part_size = executions.part_size(execution.name, call.arguments)
        for result in results:
            if not result.requires_grad or _is_written_view(result):
                continue
            node = result.grad_fn
            if node is not None:
                nodes.edges(node)  # pins the node
                node.register_prehook(partial(self._receive, execution, result.output_nr))

    def _receive(
        self, execution: Execution, output: int, gradients: tuple[torch.Tensor | None, ...]
    ) -> None:
        try:
            gradient = gradients[output]
            if gradient is None:
                return
            with hiding.unobserved(), torch.no_grad():
                if tensor_info.has_plain_data(gradient) and not functions.is_transformed():
                    if not execution.gradients:
                        self.reached.append(execution)
                    execution.gradients.append(sums_of([gradient]))
        except Exception:
            self._listener.trace_fails()

    def _note_randomness(
        self, name: str, call: _Call, results: list[torch.Tensor], frame: FrameType
    ) -> None:
        if len(self.draws) > MOST_OPS or not results:
            return
        if call.generator is not None:
            if call.takes_gradient or self._is_in_forward or self._custom_depth:
                self._note_dropout(name, call.operands[0].device, call.generator, frame)
        elif self._is_in_forward and _is_visible_draw(name, results[0]):
            self.draws.append(Draw(name, executions.locate(frame).place, sums_of(results).read()))

    def _note_dropout(self, name: str, device: torch.device, before: int, frame: FrameType) -> None:
        """Dropout hides its mask, but the generator's state shows whether it drew one."""
        if randomness.generator_checksum(device) != before:
            states = randomness.generator_checksum(device, before)
            self.draws.append(Draw(name, executions.locate(frame).place, generator_states=states))

    def _note_writes(self, name: str, call: _Call, frame: FrameType) -> None:
        leaves = []
        if name == "grad=" and len(call.operands) > 1:  # and not `.grad = None`
            leaves.append(call.operands[0])
        elif op_names.writes_in_place(name):
            for written in tensors_in(call.arguments[:1]):
                memory = tensor_info.storage_of(written)[0]
                if memory in self.gradient_owners:
                    leaves.append(self.gradient_owners[memory])
        if leaves:
            self._listener.gradients_written(leaves, frame)


def _is_written_view(tensor: torch.Tensor) -> bool:
    """Reading the grad_fn of such a view would make a new node."""
    return bool(tensor_info.version(tensor)) and tensor_info.base_of(tensor) is not tensor


def _is_visible_draw(name: str, result: torch.Tensor) -> bool:
    return op_names.draws_random_numbers(name) and tensor_info.has_plain_data(result)


def _note_data(execution: Execution, data: torch.Tensor) -> None:
    is_indices = not (data.is_floating_point() or data.is_complex() or data.dtype is torch.bool)
    if is_indices and executions.are_positions(data):
        return
    execution.data = sums_of([data], without_masks=True)
    if is_indices:
        execution.tokens = executions.token_counts(data)


def _precision_of_op(name: str, result: torch.Tensor) -> float:
    """A GPU may multiply float32 with the digits of float16. Convolutions do so by default."""
    if result.is_cuda and result.dtype is torch.float32:
        uses_cudnn = "conv" in name or name in ("lstm", "gru")
        if tensor_info.allows_tf32(cudnn=uses_cudnn):
            return _TF32
    return precision_of(result)
