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

from gradsan._torch import checkpoints, compiler, nodes
from gradsan.model.events import Mismatch, RegionOp
from gradsan.model.graph import op_of
from gradsan.model.site import Site, Stack, innermost
from gradsan.model.words import dimensions
from gradsan.observe import stacks
from gradsan.observe.device import Answer
from gradsan.observe.graph.backward import Backward
from gradsan.observe.graph.records import record_of

_SAMPLED, _MOST_COMPARED = 64, 20_000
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
    """For a recomputation: each call of a torch function, with the next sequence number at that time."""

    def before(self, name: str, arguments: object, options: object) -> None:
        with suppress(Exception):  # the op then has no line
            self.calls.append((nodes.next_sequence(), innermost(stacks.caller(sys._getframe())[0])))  # noqa: SLF001

    def after(self, name: str, token: object, result: object, frame: object) -> None:
        pass

    def _has_made(self, node: nodes.LiveNode) -> bool:
        """Sequence numbers are per thread, and a GPU recomputes on another thread than the one that made the inputs.

        Their numbers can fall in this run's range, but the first run has come across those nodes already.
        """
        if node.metadata.setdefault(_FIRST_SEEN, self.number) < self.number:
            return False
        return self.start <= nodes.sequence(node) < nodes.next_sequence()

    def _describe(self, node: nodes.LiveNode, here: Site | None) -> RegionOp:
        """`here` is for the op under way, whose node may have no record yet."""
        place = bisect.bisect(self.calls, nodes.sequence(node), key=lambda call: call[0])
        record, shape = None if self.calls else record_of(node), nodes.output_shape(node)
        site = self.calls[place - 1][1] if place else innermost(record.stack) if record else here
        return RegionOp(
            op_of(node.name()), site, "" if shape is None else _form(nodes.output_forms(node)[0])
        )

    def note(self, saved: torch.Tensor) -> RegionOp:
        """Logs the ops that led to a saved tensor, and then that tensor."""
        here = innermost(stacks.caller(sys._getframe())[0])  # noqa: SLF001
        new, waiting = {}, [made := nodes.settled_grad_fn(saved)]
        while waiting:
            node = waiting.pop()
            if node is None or type(node) is nodes.ACCUMULATE_GRAD:
                continue
            if self._has_made(node) and (number := nodes.sequence(node)) not in self.logged:
                self.logged.add(number)
                new[number] = self._describe(node, here)
                waiting += [other for other, _ in nodes.edges(node)]
        self.ops += [*(new[number] for number in sorted(new)), RegionOp("", here, _form(saved))]
        return (
            self._describe(made, here)
            if made is not None and self._has_made(made)
            else self.ops[-1]
        )


def _form(value: Any) -> str:
    shape = None if getattr(value, "is_nested", False) else value.shape
    return f"{dimensions(shape)} {str(value.dtype).removeprefix('torch.')}"


def sample_of(tensor: torch.Tensor, *, is_output: bool = False) -> torch.Tensor | None:
    """Kernels also save running statistics and workspaces, which may differ. Those have no graph."""
    is_activation = (
        is_output
        or nodes.settled_grad_fn(tensor) is not None
        or (tensor.is_cpu and tensor.dim() > 1)
    )
    if not (
        is_activation
        and nodes.has_plain_data(tensor)
        and tensor.is_floating_point()
        and tensor.element_size() > 1
    ):
        return None
    return tensor.detach().flatten()[:: tensor.numel() // _SAMPLED | 1].clone()


def differ(first: torch.Tensor, second: torch.Tensor) -> Answer:
    """By more than another order of summing could explain."""
    tolerance, (a, b) = 1e-3 if first.element_size() > 2 else 5e-2, (first.float(), second.float())
    return Answer((a - b).abs().sum() > tolerance * a.abs().sum() + 1e-6)


class Recomputations:
    def __init__(self, is_traced: Callable[[], bool], on_fault: Callable[[str], None]) -> None:
        self.is_traced, self.on_fault = is_traced, on_fault
        self._passes: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
        self._latest: tuple[Pass, Pass] | None = None
        self._asked: list[tuple[Answer, Mismatch]] = []
        self._comparisons_left, self._is_on = _MOST_COMPARED, True

    def install(self, undo: ExitStack) -> None:
        with self._guarded():
            checkpoints.observe_saves(self._forward_begins, self._recomputation_begins, undo)
            checkpoints.observe_reentrant(self._reentrant_ran, undo)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with nodes.unobserved():
                yield
        except Exception:
            self._is_on = False
            self.on_fault("comparing checkpointed regions")

    def _begin(self, region: Any) -> Pass | None:
        if self._is_on and self.is_traced() and not compiler.is_tracing():
            with self._guarded():
                return self._passes.setdefault(region, Pass(stacks.caller(sys._getframe())[0]))  # noqa: SLF001
        return None

    def _forward_begins(self, region: Any) -> checkpoints.OnSave | None:
        if (first := self._begin(region)) is None:
            return None

        def on_save(tensor: torch.Tensor) -> None:
            with self._guarded():
                first.note(tensor)
                first.samples.append(sample_of(tensor) if self._comparisons_left > 0 else None)

        return on_save

    def _recomputation_begins(self, region: Any) -> checkpoints.OnSave | None:
        self._latest = None
        if not self._is_on or region is None or (first := self._passes.get(region)) is None:
            return None
        self._latest = first, (second := Pass(first.stack))
        if self.is_traced():
            with self._guarded():
                checkpoints.observe_recomputation(region, second)

        def on_save(tensor: torch.Tensor) -> None:
            with self._guarded():
                maker, number = second.note(tensor), len(second.samples)
                second.samples.append(None)
                if number < len(first.samples):
                    earlier = _first_difference(first, second, is_over=False)
                    self._compare(
                        first.samples[number],
                        sample_of(tensor),
                        earlier or Mismatch(first.stack, maker, maker),
                    )

        return on_save

    def _compare(
        self, first: torch.Tensor | None, second: torch.Tensor | None, mismatch: Mismatch
    ) -> None:
        if first is not None and second is not None and first.shape == second.shape:
            self._comparisons_left -= 1
            if (answer := differ(first, second)).value is not False:
                self._asked.append((answer, mismatch))

    def _reentrant_ran(self, node: nodes.LiveNode, outputs: Any) -> None:
        if first := self._begin(node):
            with self._guarded():
                tensors = [
                    one
                    for one in (outputs if type(outputs) is tuple else [outputs])
                    if torch.is_tensor(one)
                ]
                first.samples = [
                    sample_of(one, is_output=True) for one in tensors if one.is_floating_point()
                ]

    def nested_call_begins(self, backward: Backward) -> None:
        node, outputs = nodes.running_node(), backward.request.outputs
        if (
            self._is_on
            and checkpoints.is_reentrant(node)
            and (first := self._passes.pop(node, None))
        ):
            with self._guarded():
                for sample, output in zip(first.samples, outputs, strict=False):
                    if len(first.samples) == len(
                        outputs
                    ):  # else it is unknown which of them were left out
                        self._compare(sample, sample_of(output), Mismatch(first.stack, None, None))

    def cause_of_error(self) -> Mismatch | None:
        latest, self._latest, self._asked = self._latest, None, []
        return latest and (
            _first_difference(*latest, is_over=True) or Mismatch(latest[0].stack, None, None)
        )

    def silent_mismatches(self) -> list[Mismatch]:
        """The first of each region whose values were not the same, as far as the device has answered."""
        found: dict[Stack, Mismatch] = {}
        while self._asked and (differs := self._asked[0][0].value) is not None:
            mismatch = self._asked.pop(0)[1]
            if differs:
                found.setdefault(mismatch.region, mismatch)
                self._comparisons_left = 0  # all that follows differs too
        return list(found.values())[:1]


def _first_difference(first: Pass, second: Pass, *, is_over: bool) -> Mismatch | None:
    if not is_over and first.ops[: len(second.ops)] == second.ops:
        return None
    for a, b in zip_longest(first.ops, second.ops):
        if (
            a is None
            or b is None
            or (a.op, a.form) != (b.op, b.form)
            or (a.site and b.site and a.site != b.site)
        ):
            return Mismatch(first.stack, a, b) if b or is_over else None
    return None
