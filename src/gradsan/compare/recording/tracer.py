"""Follows the ops that lead from the weights to the loss, and sums up what each gives and receives."""

import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch

from gradsan._torch import custom_functions, functions, nodes, randomness
from gradsan.compare.recording import executions
from gradsan.compare.recording.executions import Execution, sums_of, tensors_in
from gradsan.compare.recording.weights import precision_of
from gradsan.model.recording import FLOAT32, Draw

MOST_OPS = 100_000
"""Between two backward calls."""
_COST_OF_AN_OP = 20_000
"""In elements that could be summed up in the same time."""
_TF32 = 2.0**-10
_DROPPING = ("dropout", "attention", "lstm", "gru", "rnn_")
_DRAWING = ("rand", "bernoulli", "normal", "uniform_", "exponential_", "multinomial")
_TAKING_ONLY_A_FORM = (
    "empty_like",
    "zeros_like",
    "ones_like",
    "full_like",
    "new_empty",
    "new_zeros",
    "new_ones",
)
_GATHERS = ("all_gather", "all_gather_into_tensor", "all_reduce", "__setitem__")
"""They give no result, and write into their first argument."""
_UNSCALING = "_amp_foreach_non_finite_check_and_unscale_"
_HARMLESS_WRITES = ("zero_", "_foreach_zero_", "detach_", "requires_grad_", _UNSCALING)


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
        self._pauses = self._custom_depth = self._ops = 0
        self._is_in_forward = False
        self.sums_results = True
        self.cost = 0
        """How many elements have been summed up."""
        self.precision = FLOAT32
        self.draws: list[Draw] = []
        self.reached: list[Execution] = []
        """Those that the backward call under way has sent a gradient to."""
        self.gradient_owners: dict[int, torch.Tensor] = {}
        """The weights, by the memory of their .grad."""

    def install(self, undo: ExitStack) -> None:
        self._watch.start()
        custom_functions.observe(self._custom_call, self._watch.undo)
        undo.callback(self._watch.stop)

    @property
    def is_on(self) -> bool:
        """It stops for good at the first compiled call."""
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
        return known[1] if known and known[0]() is tensor else None

    def before(
        self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> _Call | None:
        if self._pauses or name == "grad" or functions.is_transformed() or nodes.is_capturing():
            return None
        try:
            with nodes.hidden_from_modes():
                operands = tensors_in([*arguments, *options.values()])
                self._listener.before_use(name, operands)
                takes_gradient = any(operand.requires_grad for operand in operands)
                may_drop = operands and any(word in name for word in _DROPPING)
                generator = randomness.generator_checksum(operands[0].device) if may_drop else None
                return _Call(arguments, operands, takes_gradient, generator)
        except Exception:
            self._listener.trace_fails()
            return None

    def after(self, name: str, token: _Call, result: Any, frame: FrameType) -> None:
        try:
            with nodes.unobserved(), torch.no_grad():
                results = tensors_in(token.arguments[:1] if name in _GATHERS else [result])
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
            with nodes.unobserved(), torch.no_grad():
                results = tensors_in([result])
                inner = [maker for maker in map(self.maker_of, results) if maker]
                if execution := self._note_op(name, token, results, frame):
                    execution.operands += inner
                    execution.is_custom = True
                    execution.is_inside_custom = self._custom_depth > 1
        except Exception:
            self._listener.trace_fails()

    def note_gradients_of(self, outputs: list[torch.Tensor], gradients: list[torch.Tensor]) -> None:
        """What autograd.grad() gives may go into a loss, as in a gradient penalty."""
        self._note_op("autograd.grad", _Call((), outputs, True, None), gradients, sys._getframe())  # noqa: SLF001

    def _note_op(
        self, name: str, call: _Call, results: list[torch.Tensor], frame: FrameType
    ) -> Execution | None:
        results = [
            one
            for one in results
            if nodes.has_plain_data(one) and not self._listener.is_weight(one)
        ]
        if not results or name in _TAKING_ONLY_A_FORM or self._ops > MOST_OPS:
            return None
        makers, weights, inputs = self._sort(call.operands)
        is_derived = any(
            nodes.settled_grad_fn(one) is not None for one in inputs
        )  # by an op that no mode sees
        if not (makers or weights or is_derived):
            return None
        self._ops += 1
        place, module, key = executions.locate(frame)
        had_data = is_derived or any(maker.has_data for maker in makers)
        inputs = [one for one in inputs if one.ndim and nodes.has_plain_data(one)]
        has_data = had_data or bool(inputs)
        execution = Execution(
            name,
            (name, *key, *weights),
            place,
            module,
            next(self._order),
            makers,
            weights,
            has_data,
        )
        execution.is_scalar = all(one.numel() == 1 for one in results)
        execution.is_tracked = any(one.requires_grad for one in results)
        execution.is_inside_custom = self._custom_depth > 0
        is_real = any(one.is_floating_point() for one in results)
        execution.is_cut = (
            is_real and call.takes_gradient and not execution.is_tracked and not self._custom_depth
        )
        if inputs and not had_data:
            _note_data(execution, inputs[0])
        if self.sums_results:
            self._sum_up(execution, call, results)
        self._is_in_forward |= has_data and execution.is_tracked
        if has_data and (execution.is_tracked or execution.is_inside_custom):
            self.precision = max(self.precision, _precision_of_op(name, results[0]))
        for one in results:
            self._makers[id(one)] = weakref.ref(one, partial(self._forget, id(one))), execution
        return execution

    def _forget(self, identity: int, reference: object) -> None:
        self._makers.pop(identity, None)

    def _sort(
        self, operands: list[torch.Tensor]
    ) -> tuple[list[Execution], list[int], list[torch.Tensor]]:
        """Into results of ops, weights by their ids, and the rest."""
        makers, weights, others = [], [], []
        for operand in operands:
            if self._listener.is_weight(operand):
                weights.append(id(operand))
            elif maker := self.maker_of(operand):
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
            is_unsettled_view = nodes.version(result) and nodes.base_of(result) is not result
            if (
                result.requires_grad
                and not is_unsettled_view
                and (node := result.grad_fn) is not None
            ):
                nodes.edges(node)
                node.register_prehook(partial(self._receive, execution, result.output_nr))

    def _receive(
        self, execution: Execution, output: int, gradients: tuple[torch.Tensor | None, ...]
    ) -> None:
        try:
            gradient = gradients[output]
            with nodes.unobserved(), torch.no_grad():
                if (
                    gradient is not None
                    and nodes.has_plain_data(gradient)
                    and not functions.is_transformed()
                ):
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
            device = call.operands[0].device
            if (call.takes_gradient or self._is_in_forward or self._custom_depth) and (
                randomness.generator_checksum(device) != call.generator
            ):
                states = randomness.generator_checksum(device, call.generator)
                self.draws.append(
                    Draw(name, executions.locate(frame).place, generator_states=states)
                )
        elif (
            self._is_in_forward
            and name.lstrip("_").startswith(_DRAWING)
            and nodes.has_plain_data(results[0])
        ):
            self.draws.append(Draw(name, executions.locate(frame).place, sums_of(results).read()))

    def _note_writes(self, name: str, call: _Call, frame: FrameType) -> None:
        if name == "grad=":
            leaves = call.operands[:1] if len(call.operands) > 1 else []
        elif _writes_in_place(name):
            memories = [nodes.storage_of(written)[0] for written in tensors_in(call.arguments[:1])]
            leaves = [
                self.gradient_owners[memory]
                for memory in memories
                if memory in self.gradient_owners
            ]
        else:
            return
        if leaves:
            self._listener.gradients_written(leaves, frame)


def _writes_in_place(name: str) -> bool:
    is_operator = name in ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__")
    is_method = name.endswith("_") and not name.endswith("__") and name not in _HARMLESS_WRITES
    return is_operator or is_method or name in _GATHERS


def _note_data(execution: Execution, data: torch.Tensor) -> None:
    is_indices = not (data.is_floating_point() or data.is_complex() or data.dtype is torch.bool)
    if is_indices and executions.are_positions(data):
        return
    execution.data = sums_of([data], without_masks=True)
    if is_indices:
        execution.tokens = executions.token_counts(data)


def _precision_of_op(name: str, result: torch.Tensor) -> float:
    """A GPU may multiply float32 with the digits of float16, and in a convolution it does so by default."""
    if result.is_cuda and result.dtype is torch.float32:
        uses_cudnn = "conv" in name or name in ("lstm", "gru")
        if nodes.allows_tf32(cudnn=uses_cudnn):
            return _TF32
    return precision_of(result)
