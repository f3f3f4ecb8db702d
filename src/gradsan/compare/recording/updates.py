"""Divides a run into updates, and sends each on as a message.

An update ends at the first backward call after a weight was stepped. So it does not matter how many
backward calls feed it, or how many optimizers share it.
"""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from gradsan._torch import hiding
from gradsan.compare.recording.open_update import OpenUpdate
from gradsan.compare.recording.tracer import Tracer
from gradsan.compare.recording.weights import LiveWeight, Weights
from gradsan.model.recording import Message, Orders, Trace

_CHEAP_TRACING = 10**8
"""Later updates are traced too up to this cost in elements, so a small program runs only once."""


def _describe_fault() -> str:
    _, error, trace = sys.exc_info()
    last = traceback.extract_tb(trace)[-1]
    return f"{type(error).__name__}: {error}, at {os.path.basename(last.filename)}:{last.lineno}"


class Updates:
    def __init__(
        self,
        orders: Orders,
        tracer: Tracer,
        send: Callable[[Message], None],
        stop: Callable[[], None],
    ) -> None:
        self._orders = orders
        self._send = send
        self._stop = stop
        self.tracer = tracer
        self.weights = Weights()
        self.open = OpenUpdate(1)
        self.steps = 0
        """Of all optimizers, in the whole run."""
        self.is_in_backward = False
        self.is_in_line_search = False
        """L-BFGS runs its closure many times in a step. Only the first gradient is compared."""
        self.rank = 0
        self.ranks = 1
        self._has_failed = False
        self._trace_fault: str | None = None
        self.plan_tracing()

    @property
    def coming(self) -> int:
        """The number of the update that the next forward pass is for."""
        return self.open.number + 1 if self.open.stepped else self.open.number

    @contextmanager
    def looking(self) -> Iterator[None]:
        """A fault of gradsan's own ends the comparison, and does not pass for the program's."""
        try:
            with hiding.unobserved(), torch.no_grad():
                yield
        except Exception:
            if not self._has_failed:
                self._has_failed = True
                self._send(Message(fault=_describe_fault()))

    def trace_fails(self) -> None:
        """Notes the exception being handled. The gradients can be compared without a trace."""
        if self._trace_fault is None:
            self._trace_fault = _describe_fault()

    def by_hand(self, leaves: list[torch.Tensor]) -> list[LiveWeight]:
        """The weights that no optimizer is seen to step: none holds them, or it is compiled."""
        may_be_compiled = not self.tracer.is_on and not self.steps
        loose = [leaf for leaf in leaves if id(leaf) not in self.weights.held or may_be_compiled]
        return self.weights.held_by(loose, sys._getframe())  # noqa: SLF001

    def finish(self, *, counts_gradients: bool = False) -> None:
        """Ends the run. With `counts_gradients`, a run without any step counts as one update."""
        with self.looking():
            is_update = self.open.stepped or self.open.has_moved_by_hand()
            if counts_gradients and not self.steps:
                is_update = True
            if is_update and self.open.number <= self._orders.updates:
                self._close(program_goes_on=False)

    def close_if_updated(self) -> None:
        with self.looking():
            if self.open.stepped or self.open.has_moved_by_hand():
                self._close(program_goes_on=True)
        if self.open.number > self._orders.updates or self._has_failed:
            self._stop()

    def _close(self, *, program_goes_on: bool) -> None:
        update = self.open.close(program_goes_on=program_goes_on)
        update.precision = max(update.precision, self.tracer.precision)
        if self.tracer.is_on:
            update.trace = self.open.table.finish(self.weights.names_of, self.weights.module_names)
        if self._trace_fault:
            update.trace = Trace(has_results=False)
            update.trace_fault = self._trace_fault
        new_weights = self.weights.take_news()
        self._send(Message(self.rank, self.ranks, str(torch.__version__), new_weights, update))
        self.open = OpenUpdate(self.open.number + 1)
        self.tracer.gradient_owners = {}
        self.plan_tracing()

    def plan_tracing(self) -> None:
        self.tracer.sums_results = self._should_sum_results()

    def _should_sum_results(self) -> bool:
        if self.coming > self._orders.updates:
            return False
        if self._orders.trace_from is not None:
            return self.coming >= self._orders.trace_from
        if self.coming == 1:
            return True
        return self.tracer.sums_results and self._is_tracing_cheap()

    def _is_tracing_cheap(self) -> bool:
        """Once a forward pass has begun to be traced, it is traced to its end."""
        return not self.open.stepped or self.tracer.cost < _CHEAP_TRACING
