"""Follows gradients that are not finite from the node that made them to a leaf."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from gradsan._torch import compiler, nodes, saves
from gradsan._torch.nodes import ACCUMULATE_GRAD, LiveNode
from gradsan.model.events import Birth, NonFinite
from gradsan.observe.graph.backward import Backward
from gradsan.observe.trace import makers
from gradsan.observe.trace.births import Births, first_bad
from gradsan.observe.weights.ledger import GradientWatch

Gradients = Sequence[torch.Tensor | None]


class Source(NamedTuple):
    """Where a bad gradient comes from. The fields are those of the event."""

    node: LiveNode
    value: str
    operands: list[str]
    in_forward: bool = False
    birth: Birth | None = None
    is_inherited: bool = False
    is_masked: bool = False


class NonFiniteWatch:
    """It reports the first one only, since all later steps inherit it."""

    def __init__(
        self,
        gradients: GradientWatch,
        emit: Callable[[NonFinite, Backward], None],
        on_fault: Callable[[str], None],
    ) -> None:
        self.gradients, self.emit, self.on_fault = gradients, emit, on_fault
        self.done = False
        self.births = Births()
        compiler.hide(_Pass.ran)

    def attach(self, backward: Backward) -> None:
        if backward.call.nested or self.done:
            return
        # Overflow is how a GradScaler finds its scale.
        if backward.call.is_scaled and not self.gradients.scale_has_collapsed(wait=True).value:
            return
        losses = (
            output
            for output in backward.request.outputs
            if torch.is_tensor(output) and output.requires_grad
        )
        birth = next(filter(None, map(self.births.of, losses)), None)
        if birth and not (birth.is_inherited and _has_compiled_code(backward.roots)):
            self.done = True
            self.emit(NonFinite(backward.call, 0, birth.value, [], True, birth), backward)
        else:
            _Pass(self, backward).attach()


class _Pass:
    def __init__(self, watch: NonFiniteWatch, backward: Backward) -> None:
        self.watch, self.backward = watch, backward
        self.sources: dict[LiveNode, Source] = {}
        """For each node that has been sent a bad gradient, where that was made."""
        self.wanted = (
            set() if backward.call.accumulates else set(map(nodes.node_of, backward.request.inputs))
        )

    def attach(self) -> None:
        removals = []
        for node in nodes.walk(self.backward.roots) or ():
            if (
                type(node) is ACCUMULATE_GRAD
            ):  # this runs after the user's hooks, which may have mended it
                handle = node.register_prehook(functools.partial(self.ran, node, ()))
            else:
                handle = node.register_hook(functools.partial(self.ran, node))
            removals.append(handle.remove)
        self.backward.cleanup += (*removals, self.sources.clear)

    def ran(self, node: LiveNode, sent: Gradients, received: Gradients) -> None:
        try:
            if not self.watch.done:
                self._follow(node, sent, received)
        except Exception:
            self.watch.done = True
            self.watch.on_fault("looking for NaNs")

    def _follow(self, node: LiveNode, sent: Gradients, received: Gradients) -> None:
        with nodes.unobserved():
            source = self.sources.get(node)
            if source and all(first_bad(gradient) is None for gradient in received):
                source = None
            if source and type(node) is ACCUMULATE_GRAD:
                self._report(source)
            for (target, _), gradient in zip(node.next_functions, sent, strict=False):
                if (
                    target is not None
                    and gradient is not None
                    and (index := first_bad(gradient)) is not None
                ):
                    source = source or _source(
                        node, gradient, index, self._loss_is_finite(), self.watch.births
                    )
                    self.sources.setdefault(target, source)
                    if target in self.wanted:
                        self._report(source)

    def _loss_is_finite(self) -> bool:
        return all(
            first_bad(output) is None
            for output in self.backward.request.outputs
            if torch.is_tensor(output)
        )

    def _report(self, source: Source) -> None:
        self.watch.done = True
        index = (nodes.walk(self.backward.roots) or {})[source.node]
        self.watch.emit(NonFinite(self.backward.call, index, *source[1:]), self.backward)


def _has_compiled_code(roots: list[LiveNode]) -> bool:
    return any(map(saves.is_compiled, nodes.walk(roots) or ()))


def _source(
    node: LiveNode,
    gradient: torch.Tensor,
    index: tuple[int, ...],
    loss_is_finite: bool,
    births: Births,
) -> Source:
    value = "NaN" if gradient[index].isnan() else "infinite"
    # An infinity under a finite loss is a mask, and meant.
    spoiled = [one for one in makers.saved(node).values() if _is_bad(one, only_nan=loss_is_finite)]
    if not spoiled:
        return Source(
            node,
            value,
            makers.operands(node, gradient.shape, index),
            is_inherited=saves.is_compiled(node),
        )
    # The forward pass had gone wrong already. The nodes below have yet to run, so their saves show where.
    birth = births.of(spoiled[0])
    if birth and not birth.is_inherited:
        return Source(node, value, [], True, birth, is_masked=loss_is_finite)
    if maker := makers.find([node]):
        return Source(maker.node, maker.value, maker.operands, True, is_masked=loss_is_finite)
    receiver = makers.first_holder([node]) or node
    compiled = [other for other in nodes.walk([receiver]) or () if saves.is_compiled(other)]
    # A NaN in the data under a finite loss marks a missing value. The fault is the op that lets it into a gradient.
    return Source(
        next(iter(compiled), receiver), value, [], True, is_inherited=True, is_masked=loss_is_finite
    )


def _is_bad(tensor: torch.Tensor, *, only_nan: bool) -> bool:
    return bool(tensor.isnan().any()) if only_nan else first_bad(tensor) is not None
