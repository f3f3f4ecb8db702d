"""Compares the two runs of a region under a project's own checkpoint.

That is a custom Function whose backward runs the forward again. But adjoint solvers and reversible
layers also run a graph inside backward, and rightly get other values there. So a run counts only if
it drew random numbers, and the backward pass drew some too and did not undo that.
"""

import weakref
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch

from gradsan._torch import checkpoints, hiding, nodes, randomness, tensor_info
from gradsan._torch.wrapping import Afterwards
from gradsan.model.events import Mismatch
from gradsan.model.site import Stack
from gradsan.observe import stacks
from gradsan.observe.device import Answer, AwaitingAnswers
from gradsan.observe.graph.backward import Backward
from gradsan.observe.graph.recomputation import differ, sample_of
from gradsan.observe.probes.base import Probe

_MOST_RUNS = 200
"""Of all such Functions together."""
_States = dict[torch.device, torch.Tensor]


class _FirstRun(NamedTuple):
    stack: Stack
    output: torch.Tensor
    """A sample of it."""


class OwnCheckpointProbe(Probe):
    events = (Mismatch,)
    subject = "checkpoints of the program's own"

    def install(self, undo: ExitStack) -> None:
        self._undo = undo
        self._functions: set[type] = set()
        self._first_runs: weakref.WeakKeyDictionary[Any, _FirstRun] = weakref.WeakKeyDictionary()
        self._runs_left = _MOST_RUNS
        self._generators_before: _States = {}
        self._in_this_call: list[tuple[Answer, Stack]] = []
        self._differing = AwaitingAnswers[Stack]()

    def before_walked_call(self, backward: Backward) -> None:
        if not backward.call.nested:
            self._generators_before = _generator_states() if self._first_runs else {}
            self._in_this_call = []
            return
        node = nodes.running_node()
        function = nodes.function_of(node)
        if function is None or checkpoints.is_reentrant(node):
            return
        self._watch_forward_of(function)
        first = self._first_runs.pop(node, None)
        second = _sample_of_first(backward.request.outputs)
        if first and second is not None and second.shape == first.output.shape:
            self._in_this_call.append((differ(first.output, second), first.stack))

    def _watch_forward_of(self, function: type[torch.autograd.Function]) -> None:
        is_given_its_node = function.setup_context is torch.autograd.Function.setup_context
        if is_given_its_node and function not in self._functions:
            self._functions.add(function)
            self.intercept(self._undo, [function], "forward", self._forward_begins)
            self.recorder.sampler.schedule.walk_in(self.history.step + 1)

    def after_walk(self, backward: Backward) -> None:
        if backward.call.nested:
            return
        if self._in_this_call and self._generators_before and _has_drawn(self._generators_before):
            for answer, stack in self._in_this_call:
                self._differing.add(answer, stack)
        for stack in self._differing.confirmed():
            self._differing.clear()
            self._runs_left = 0
            self.emit(Mismatch(stack, None, None, draws_anew=True))

    def _forward_begins(
        self, arguments: list[Any], options: dict[str, Any], frame: FrameType
    ) -> Afterwards | None:
        if self._runs_left <= 0:
            return None
        self._runs_left -= 1
        return partial(
            self._forward_ends, arguments[0], _generator_states(), stacks.users_stack(frame)
        )

    def _forward_ends(self, node: object, generators: _States, stack: Stack, outputs: Any) -> None:
        with hiding.unobserved():
            output = _sample_of_first(outputs) if _has_drawn(generators) else None
        if output is not None:
            self._first_runs[node] = _FirstRun(stack, output)


def _sample_of_first(outputs: Any) -> torch.Tensor | None:
    first = outputs[0] if isinstance(outputs, tuple | list) and outputs else outputs
    return sample_of(first, is_output=True) if isinstance(first, torch.Tensor) else None


def _generator_states() -> _States:
    """None are read while a CUDA graph is captured, which forbids it."""
    return {} if tensor_info.is_capturing() else randomness.generator_states()


def _has_drawn(before: _States) -> bool:
    now = _generator_states()
    devices = before.keys() & now.keys()
    return not all(torch.equal(before[device], now[device]) for device in devices)
