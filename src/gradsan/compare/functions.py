"""The comparison for tests: two functions, run in this process."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import torch

import gradsan.report.comparison  # noqa: F401  # it gives a comparison its text
from gradsan.compare import procedure
from gradsan.compare.ranks import Assembly
from gradsan.compare.recording.executions import tensors_in
from gradsan.compare.recording.recorder import Recorder
from gradsan.compare.recording.restoring import Restorer
from gradsan.compare.sides import IsEnough, NoRecording
from gradsan.model.comparison import Comparison
from gradsan.model.recording import Message, Orders, Recording
from gradsan.session import current


class _Enough(BaseException):
    """Ends a function that would go on training. Its own `except Exception` cannot catch this."""


def _stop() -> None:
    raise _Enough


@dataclass
class _Function:
    function: Callable[[], object]

    @property
    def label(self) -> str:
        return getattr(self.function, "__qualname__", type(self.function).__name__)

    def record(self, orders: Orders, is_enough: IsEnough) -> Recording:
        assembly = Assembly(without_dropout=orders.without_dropout)
        faults = []

        def take(message: Message) -> None:
            if message.fault:
                faults.append(message.fault)
            message.rank = 0
            message.ranks = 1
            assembly.take(message)

        recorder = Recorder(orders, take, _stop)
        with ExitStack() as undo, suppress(_Enough):
            undo.enter_context(_seeded())
            undo.enter_context(current.suspended())
            if orders.is_eager and hasattr(torch.compiler, "set_stance"):
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            recorder.on_use = Restorer(undo).note
            recorder.install(undo)
            _differentiate(self.function(), recorder)
            recorder.finish(counts_gradients=True)
        if faults:
            raise NoRecording(f"could not be recorded, for a fault of gradsan's own ({faults[0]})")
        if not any(update.weights for update in assembly.recording.updates):
            advice = (
                "It has to return a tensor that requires a gradient, call backward(), or train."
            )
            raise NoRecording("gave no gradient", advice=[advice])
        return assembly.recording


def _differentiate(result: object, recorder: Recorder) -> None:
    """A function that trains, or calls backward() itself, may return its loss only for logging."""
    values = list(result.values()) if isinstance(result, Mapping) else [result]
    outputs = []
    for tensor in tensors_in(values):
        if tensor.requires_grad and not recorder.has_differentiated(tensor):
            outputs.append(tensor)
    if not outputs:
        return
    has_called_backward = recorder.has_seen_backward
    try:
        torch.autograd.backward(outputs, [_seed_for(output) for output in outputs])
    except RuntimeError as error:
        if not (has_called_backward and "a second time" in str(error)):
            raise


def _seed_for(output: torch.Tensor) -> torch.Tensor | None:
    """Random and not all ones: the sum of a softmax or of a normalised row has no gradient."""
    if output.numel() == 1:
        return None
    generator = torch.Generator().manual_seed(0)
    seed = torch.randn(output.shape, generator=generator, dtype=torch.float32, device="cpu")
    return seed.to(output)


@contextmanager
def _seeded() -> Iterator[None]:
    with ExitStack() as undo:
        devices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
        undo.enter_context(torch.random.fork_rng(devices))
        torch.manual_seed(0)
        undo.callback(random.setstate, random.getstate())
        random.seed(0)
        numpy_random = sys.modules.get("numpy.random")
        if numpy_random:
            undo.callback(numpy_random.set_state, numpy_random.get_state())
            numpy_random.seed(0)
        yield


def assert_same_gradients(
    first: Callable[[], object],
    second: Callable[[], object],
    *,
    updates: int = 20,
    dropout: bool = True,
) -> Comparison:
    """Raises AssertionError unless both functions give the same gradients, up to rounding.

    Each takes no arguments. It returns a tensor to differentiate, calls backward() itself, or
    trains; then its first `updates` updates are compared. Each may be called more than once, with
    the same seeds. Weights, gradients, buffers and the states of optimizers are put back after each
    call, so the two may share a model.
    """
    __tracebackhide__ = True
    for function in (first, second):
        if not callable(function):
            raise TypeError(
                f"assert_same_gradients takes two functions, not a {type(function).__name__}"
            )
    if updates < 1:
        raise ValueError(f"updates must be at least 1, not {updates}")
    orders = Orders(updates, without_dropout=not dropout)
    comparison = procedure.compare(
        _Function(first), _Function(second), orders, say=lambda sentence: None
    )
    if not comparison.same:
        raise AssertionError(str(comparison).replace("--no-dropout", "dropout=False"))
    return comparison
