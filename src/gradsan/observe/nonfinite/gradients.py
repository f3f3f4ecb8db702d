"""Follows gradients that are not finite from the node that made them to a leaf."""

import functools
from collections.abc import Callable, Sequence

import torch

from gradsan._torch import compiler, hiding, nodes, saves
from gradsan._torch.nodes import ACCUMULATE_GRAD, LiveNode
from gradsan.model.events import NonFinite, NonFiniteOp
from gradsan.observe.graph.backward import Backward
from gradsan.observe.nonfinite import saved_tensors
from gradsan.observe.nonfinite.forward_ops import ForwardOps
from gradsan.observe.nonfinite.values import Index, first_nonfinite, has_nonfinite, word_for
from gradsan.observe.weights.ledger import GradientWatch

Gradients = Sequence[torch.Tensor | None]


class NonFiniteWatch:
    """It reports only the first such gradient, since all later steps inherit it."""

    def __init__(
        self,
        gradients: GradientWatch,
        emit: Callable[[NonFinite, Backward], None],
        on_fault: Callable[[str], None],
    ) -> None:
        self.gradients = gradients
        self.emit = emit
        self.on_fault = on_fault
        self.done = False
        self.forward_ops = ForwardOps()
        compiler.hide(_Pass.ran)

    def attach(self, backward: Backward) -> None:
        call = backward.call
        if call.nested or self.done:
            return
        # A GradScaler finds its scale by letting gradients overflow.
        if call.is_scaled and not self.gradients.scale_has_collapsed(wait=True).value:
            return
        origin = self._origin_of_loss(backward)
        if origin is None or (origin.is_inherited and _first_compiled(backward.roots)):
            _Pass(self, backward).attach()
            return
        self.done = True
        self.emit(NonFinite(call, 0, origin.value, [], True, origin), backward)

    def _origin_of_loss(self, backward: Backward) -> NonFiniteOp | None:
        for loss in filter(torch.is_tensor, backward.request.outputs):
            if loss.requires_grad and (origin := self.forward_ops.origin_of(loss)):
                return origin
        return None


class _Pass:
    """The hooks on the nodes of one backward pass."""

    def __init__(self, watch: NonFiniteWatch, backward: Backward) -> None:
        self.watch = watch
        self.backward = backward
        self.numbers = nodes.walk(backward.roots) or {}
        self.sources: dict[LiveNode, NonFinite] = {}
        """For each node that has been sent such a gradient, where that was made."""
        self.returned: set[LiveNode] = set()
        """The nodes whose gradients a call of grad() returns."""
        if not backward.call.accumulates:
            self.returned.update(map(nodes.node_of, backward.request.inputs))

    def attach(self) -> None:
        removals = []
        for node in self.numbers:
            if type(node) is ACCUMULATE_GRAD:
                # This runs after the user's hooks on the leaf, which may have mended the gradient.
                handle = node.register_prehook(functools.partial(self.ran, node, ()))
            else:
                handle = node.register_hook(functools.partial(self.ran, node))
            removals.append(handle.remove)
        self.backward.cleanup += (*removals, self.sources.clear, self.numbers.clear)

    def ran(self, node: LiveNode, sent: Gradients, received: Gradients) -> None:
        try:
            if not self.watch.done:
                with hiding.unobserved():
                    self._follow(node, sent, received)
        except Exception:
            self.watch.done = True
            self.watch.on_fault("looking for NaNs")

    def _follow(self, node: LiveNode, sent: Gradients, received: Gradients) -> None:
        source = self.sources.get(node)
        if source and not any(map(has_nonfinite, received)):
            source = None
        if source and type(node) is ACCUMULATE_GRAD:
            self._report(source)
        for (target, _), gradient in zip(node.next_functions, sent, strict=False):
            if target is None or gradient is None:
                continue
            index = first_nonfinite(gradient)
            if index is None:
                continue
            if source is None:
                source = self._source_at(node, gradient, index)
            self.sources.setdefault(target, source)
            if target in self.returned:
                self._report(source)

    def _source_at(self, node: LiveNode, gradient: torch.Tensor, index: Index) -> NonFinite:
        """For a node that got finite gradients, and has sent one that is not."""
        value = word_for(gradient, index)
        losses = filter(torch.is_tensor, self.backward.request.outputs)
        loss_is_finite = not any(map(has_nonfinite, losses))
        # Under a finite loss, a saved infinity is a mask and does no harm.
        is_harmful = _has_nan if loss_is_finite else has_nonfinite
        harmful = list(filter(is_harmful, saved_tensors.saved_by(node).values()))
        if not harmful:
            operands = saved_tensors.describe_saves(node, gradient.shape, index)
            return self._source(node, value, operands, is_inherited=saves.is_compiled(node))
        source = self._source_in_forward(node, value, harmful[0])
        source.in_forward = True
        source.is_masked = loss_is_finite
        return source

    def _source_in_forward(self, node: LiveNode, value: str, saved: torch.Tensor) -> NonFinite:
        traced = self.watch.forward_ops.origin_of(saved)
        if traced and not traced.is_inherited:
            source = self._source(node, value, [])
            source.forward_op = traced
            return source
        # The nodes below this one have yet to run, so they still have their saves.
        origin = saved_tensors.find_origin([node])
        if origin:
            return self._source(origin.node, origin.value, origin.operands)
        # The NaN came with the data or out of compiled code. The first op that took it is blamed.
        receiver = saved_tensors.first_to_save_nan([node]) or node
        return self._source(_first_compiled([receiver]) or receiver, value, [], is_inherited=True)

    def _source(
        self, node: LiveNode, value: str, operands: list[str], *, is_inherited: bool = False
    ) -> NonFinite:
        index = self.numbers[node]
        return NonFinite(self.backward.call, index, value, operands, is_inherited=is_inherited)

    def _report(self, source: NonFinite) -> None:
        self.watch.done = True
        self.watch.emit(source, self.backward)


def _first_compiled(roots: list[LiveNode]) -> LiveNode | None:
    for node in nodes.walk(roots) or ():
        if saves.is_compiled(node):
            return node
    return None


def _has_nan(tensor: torch.Tensor) -> bool:
    return bool(tensor.isnan().any())
