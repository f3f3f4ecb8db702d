"""Compares checkpointed regions with their recomputation, in the steps that are traced."""

import bisect
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count, zip_longest
from typing import Any

import torch

from gradsan._torch import checkpoints, compiler, hiding, nodes, tensor_info
from gradsan.model.events import Mismatch, RegionOp
from gradsan.model.graph import op_of
from gradsan.model.site import Site, Stack, innermost
from gradsan.model.words import dimensions
from gradsan.observe import stacks
from gradsan.observe.device import Answer, AwaitingAnswers
from gradsan.observe.graph.backward import Backward
from gradsan.observe.graph.records import record_of

_SAMPLED_VALUES = 64
_FIRST_SEEN = "gradsan.seen"
"""The key, in a node's metadata, of the number of the first Pass that came across it."""
_pass_numbers = count()


@dataclass
class Pass:
    """One run of a region."""

    stack: Stack
    start: int = field(default_factory=lambda: nodes.next_sequence())
    number: int = field(default_factory=lambda: next(_pass_numbers))
    ops: list[RegionOp] = field(default_factory=list)
    samples: list[torch.Tensor | None] = field(default_factory=list)
    """Some values of each tensor that it saved."""
    logged: set[int] = field(default_factory=set)
    calls: list[tuple[int, Site | None]] = field(default_factory=list)
    """In a recomputation: the next sequence number and the line at each torch call."""

    def before(self, name: str, arguments: object, options: object) -> None:
        with suppress(Exception):  # the op then has no line
            self.calls.append((nodes.next_sequence(), innermost(_users_stack())))

    def after(self, name: str, token: object, result: object, frame: object) -> None:
        pass

    def _has_made(self, node: nodes.LiveNode) -> bool:
        """A GPU recomputes on another thread, whose numbers may match those of the inputs' nodes.

        So the range is not enough. But the first run has come across those nodes already.
        """
        if node.metadata.setdefault(_FIRST_SEEN, self.number) < self.number:
            return False
        return self.start <= nodes.sequence(node) < nodes.next_sequence()

    def _describe(self, node: nodes.LiveNode, here: Site | None) -> RegionOp:
        has_shape = nodes.output_shape(node) is not None
        form = _form(nodes.output_forms(node)[0]) if has_shape else ""
        return RegionOp(op_of(node.name()), self._site_of(node, here), form)

    def _site_of(self, node: nodes.LiveNode, here: Site | None) -> Site | None:
        """`here` is for the op under way, whose node may have no record yet."""
        if self.calls:
            position = bisect.bisect(self.calls, nodes.sequence(node), key=lambda call: call[0])
            return self.calls[position - 1][1] if position else here
        record = record_of(node)
        return innermost(record.stack) if record else here

    def note(self, saved: torch.Tensor) -> RegionOp:
        """Logs the ops that led to a saved tensor, and then that tensor. Gives what made it."""
        here = innermost(_users_stack())
        maker = nodes.settled_grad_fn(saved)
        new = {}
        pending = [] if maker is None else [maker]
        while pending:
            node = pending.pop()
            if type(node) is nodes.ACCUMULATE_GRAD or not self._has_made(node):
                continue
            number = nodes.sequence(node)
            if number not in self.logged:
                self.logged.add(number)
                new[number] = self._describe(node, here)
                pending += nodes.inputs_of(node)
        self.ops += [new[number] for number in sorted(new)]
        self.ops.append(RegionOp("", here, _form(saved)))
        if maker is not None and self._has_made(maker):
            return self._describe(maker, here)
        return self.ops[-1]


def _users_stack() -> Stack:
    return stacks.users_stack(sys._getframe())  # noqa: SLF001


def _form(value: Any) -> str:
    shape = None if getattr(value, "is_nested", False) else value.shape
    return f"{dimensions(shape)} {str(value.dtype).removeprefix('torch.')}"


def sample_of(tensor: torch.Tensor, *, is_output: bool = False) -> torch.Tensor | None:
    """A copy of a few of its values. None if comparing them would prove nothing."""
    if not (is_output or _is_activation(tensor)) or not tensor_info.has_plain_data(tensor):
        return None
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return None
    stride = tensor.numel() // _SAMPLED_VALUES | 1  # odd, so as not to stay in one column
    return tensor.detach().flatten()[::stride].clone()


def _is_activation(tensor: torch.Tensor) -> bool:
    """Kernels also save running statistics and workspaces, which have no graph and may differ."""
    if nodes.settled_grad_fn(tensor) is not None:
        return True
    return tensor.is_cpu and tensor.dim() > 1


def differ(first: torch.Tensor, second: torch.Tensor) -> Answer:
    """By more than another order of summing could explain."""
    tolerance = 1e-3 if first.element_size() > 2 else 5e-2
    difference = (first.float() - second.float()).abs().sum()
    return Answer(difference > tolerance * first.float().abs().sum() + 1e-6)


class Recomputations:
    def __init__(self, is_traced: Callable[[], bool], on_fault: Callable[[str], None]) -> None:
        self.is_traced = is_traced
        self.on_fault = on_fault
        self._passes: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
        self._latest: tuple[Pass, Pass] | None = None
        self._mismatches = AwaitingAnswers[Mismatch]()
        self._compares_values = True
        self._is_on = True

    def install(self, undo: ExitStack) -> None:
        with self._guarded():
            checkpoints.observe_saves(self._forward_begins, self._recomputation_begins, undo)
            checkpoints.observe_reentrant(self._reentrant_ran, undo)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with hiding.unobserved():
                yield
        except Exception:
            self._is_on = False
            self.on_fault("comparing checkpointed regions")

    def _begin(self, region: Any) -> Pass | None:
        if self._is_on and self.is_traced() and not compiler.is_tracing():
            with self._guarded():
                return self._passes.setdefault(region, Pass(_users_stack()))
        return None

    def _forward_begins(self, region: Any) -> checkpoints.OnSave | None:
        first = self._begin(region)
        if first is None:
            return None

        def on_save(tensor: torch.Tensor) -> None:
            with self._guarded():
                first.note(tensor)
                first.samples.append(sample_of(tensor) if self._compares_values else None)

        return on_save

    def _recomputation_begins(self, region: Any) -> checkpoints.OnSave | None:
        self._latest = None
        if not self._is_on or region is None or region not in self._passes:
            return None
        first = self._passes[region]
        second = Pass(first.stack)
        self._latest = first, second
        if self.is_traced():
            with self._guarded():
                checkpoints.observe_recomputation(region, second)

        def on_save(tensor: torch.Tensor) -> None:
            with self._guarded():
                self._compare_save(first, second, tensor)

        return on_save

    def _compare_save(self, first: Pass, second: Pass, tensor: torch.Tensor) -> None:
        maker = second.note(tensor)
        number = len(second.samples)
        second.samples.append(None)
        if number >= len(first.samples):
            return
        # If the values differ, an earlier difference in the ops is the better explanation.
        mismatch = _first_difference(first, second, is_over=False)
        if mismatch is None:
            mismatch = Mismatch(first.stack, maker, maker)
        self._compare(first.samples[number], sample_of(tensor), mismatch)

    def _compare(
        self, first: torch.Tensor | None, second: torch.Tensor | None, mismatch: Mismatch
    ) -> None:
        if first is None or second is None or first.shape != second.shape:
            return
        answer = differ(first, second)
        if answer.value is not False:
            self._mismatches.add(answer, mismatch)

    def _reentrant_ran(self, node: nodes.LiveNode, outputs: Any) -> None:
        first = self._begin(node)
        if first is None:
            return
        with self._guarded():
            first.samples = []
            for output in outputs if type(outputs) is tuple else [outputs]:
                if torch.is_tensor(output) and output.is_floating_point():
                    first.samples.append(sample_of(output, is_output=True))

    def nested_call_begins(self, backward: Backward) -> None:
        """A reentrant checkpoint calls backward() on the outputs that it has recomputed."""
        node = nodes.running_node()
        if not self._is_on or not checkpoints.is_reentrant(node):
            return
        first = self._passes.pop(node, None)
        outputs = backward.request.outputs
        # It leaves out the outputs that need no gradient, and it is unknown which those are.
        if first is None or len(first.samples) != len(outputs):
            return
        with self._guarded():
            for sample, output in zip(first.samples, outputs, strict=True):
                self._compare(sample, sample_of(output), Mismatch(first.stack, None, None))

    def cause_of_error(self) -> Mismatch | None:
        latest = self._latest
        self._latest = None
        self._mismatches.clear()
        if latest is None:
            return None
        first, second = latest
        return _first_difference(first, second, is_over=True) or Mismatch(first.stack, None, None)

    def silent_mismatches(self) -> list[Mismatch]:
        """The first difference in values, as far as the device has answered."""
        mismatches = list(self._mismatches.confirmed())
        if mismatches:
            self._compares_values = False  # all that follows differs too
        return mismatches[:1]


def _first_difference(first: Pass, second: Pass, *, is_over: bool) -> Mismatch | None:
    """Unless the recomputation `is_over`, it may yet run the ops that it lacks."""
    if not is_over and first.ops[: len(second.ops)] == second.ops:
        return None
    for forward, recomputed in zip_longest(first.ops, second.ops):
        if recomputed is None and not is_over:
            return None
        if forward is None or recomputed is None or not _are_alike(forward, recomputed):
            return Mismatch(first.stack, forward, recomputed)
    return None


def _are_alike(first: RegionOp, second: RegionOp) -> bool:
    if (first.op, first.form) != (second.op, second.form):
        return False
    return not first.site or not second.site or first.site == second.site
