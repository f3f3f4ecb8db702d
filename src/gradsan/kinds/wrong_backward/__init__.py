"""wrong-backward: the backward of a custom Function disagrees with its forward.

PyTorch trusts a Function's backward. It checks only how many gradients come back, and their shapes.
`gradsan run --verify` also checks their values, by changing each input a little and
measuring how the output changes.

The mistake:

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3
        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0] ** 2
    Cube.apply(torch.randn(4, requires_grad=True)).sum().backward()

The fix returns, for each argument, the incoming gradient times the derivative by that argument:

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3
        @staticmethod
        def backward(ctx, grad):
            return grad * 3 * ctx.saved_tensors[0] ** 2
    Cube.apply(torch.randn(4, requires_grad=True)).sum().backward()

Some Functions return another gradient on purpose. gradsan does not report a backward that clips the
gradient or passes it on unchanged. Nor does it report one whose forward only rounds or copies.

Not reported, because the layer reverses the gradient on purpose:

    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()
        @staticmethod
        def backward(ctx, grad):
            return -grad
    Reverse.apply(torch.randn(4, requires_grad=True)).sum().backward()
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.interface import Context, Detector, Verdict
from gradsan.model.events import WrongGradient
from gradsan.model.failures import BadGradients

if TYPE_CHECKING:
    from gradsan.kinds.wrong_backward import explaining
else:
    explaining = LazyModule("gradsan.kinds.wrong_backward.explaining")


class WrongBackward(Detector):
    kind = "wrong-backward"
    needs = (BadGradients, WrongGradient)

    def on_error(self, failure: BadGradients, seen: Context) -> Iterable[Verdict]:
        return [explaining.refused(failure, seen)]

    def on_event(self, event: WrongGradient, seen: Context) -> Iterable[Verdict]:
        return [explaining.mismatched(event)]
