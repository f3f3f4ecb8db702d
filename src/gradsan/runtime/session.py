"""Watching one process: hands what the recorder sees to the detectors."""

import sys
from collections.abc import Iterable
from types import FrameType

import torch

from gradsan._torch import nodes
from gradsan.inspect import failures, holders, snapshot
from gradsan.inspect.grad_reads import GradReads
from gradsan.inspect.leaves import Leaves
from gradsan.inspect.reruns import Reruns
from gradsan.kinds import registry
from gradsan.kinds.interface import Detector, Ending
from gradsan.model.events import NonFinite, ParameterMade, Traced
from gradsan.model.finding import Finding
from gradsan.model.history import History
from gradsan.model.leaves import NonLeafGradRead
from gradsan.record.backward import Backward
from gradsan.record.nonfinite import NonFiniteWatch
from gradsan.record.recorder import Recorder
from gradsan.record.sampler import Sampler
from gradsan.record.stores import StoreFinder
from gradsan.runtime.context import Instruments, LiveContext
from gradsan.runtime.dispatch import Dispatcher
from gradsan.runtime.ledger import Ledger


class Session:
    def __init__(
        self, ledger: Ledger, *, nan: bool = False, trace: bool = False, also: Iterable[Detector] = ()
    ) -> None:
        self.ledger, self.history, self.fault = ledger, History(), ledger.fault
        self.calls_before_fork = 0
        detectors = [*registry.start(ledger.ignored, {"nan"} if nan else (), self.fault), *also]
        self._dispatcher = Dispatcher(detectors, ledger, self.fault)
        sampler, needs = Sampler(every_step=trace), self._dispatcher.needs
        sampler.may_batch &= not any(detector.every_call for detector in detectors)
        self.recorder = Recorder(self.history, sampler, self)
        self.recorder.tracer.is_wanted = needs(Traced)
        self._leaves, stores = Leaves(self.recorder.optimizers), StoreFinder(self.history.stores)
        self._instruments = Instruments(self.recorder, ledger, self._leaves, Reruns(sampler), stores)
        self._grad_reads = GradReads(self.event, self.fault) if needs(NonLeafGradRead) else None
        self._nonfinite = NonFiniteWatch(self._event_in, self.fault) if needs(NonFinite) else None

    def start(self) -> None:
        for ability in self.recorder.start(parameters=self._dispatcher.needs(ParameterMade)):
            self.ledger.notice(f"with torch {torch.__version__} gradsan cannot {ability}")
        for source in filter(None, [self._grad_reads, self._nonfinite]):
            source.install(self.recorder.undo)
        self.recorder.undo.callback(self._instruments.stores.stop)

    def conclude(self, ending: Ending) -> None:
        """Decides what only the end of the run can."""
        self.recorder.settle()
        if self.recorder.active and (self.history.begun > self.calls_before_fork or not self.calls_before_fork):
            seen = LiveContext(self._instruments, None)
            seen.ending = ending
            with nodes.unobserved():
                self._dispatcher.call("on_end", seen)
        self._report_progress()

    def backward_begins(self, backward: Backward) -> None:
        self.ledger.note_progress()
        if self._grad_reads:
            self._grad_reads.go_first()
        with nodes.unobserved():
            self._dispatcher.call("on_backward", LiveContext(self._instruments, backward), backward.call)
            if self._nonfinite:
                self._nonfinite.attach(backward)
            if backward.numbers:
                if self.recorder.sampler.names_holders(backward.call):
                    snapshot.remember_holders(holders.search(backward.frames, holders.GLANCE))
                self._report_progress()

    def backward_ends(self, backward: Backward, error: BaseException | None) -> None:
        if error is None and backward.numbers:
            with nodes.unobserved():
                self._leaves.note_walk(backward)
                self._dispatcher.call("after_backward", LiveContext(self._instruments, backward), backward.call)
        elif isinstance(error, RuntimeError):
            # The error of a nested pass comes by again, on its way through the pass around it.
            self.ledger.note_error(error, self.ledger.diagnosis_of(error) or self.explain(backward, error))

    def explain(self, backward: Backward, error: RuntimeError) -> list[Finding]:
        seen = LiveContext(self._instruments, backward)
        with nodes.unobserved():
            failure = failures.describe(error, seen, self.recorder, self._dispatcher.needs)
            return self._dispatcher.call("on_error", seen, failure)

    def event(self, event: object, frame: FrameType | None = None) -> None:
        if isinstance(event, self._dispatcher.heard):
            self._event_in(event, None, frame or sys._getframe())  # noqa: SLF001

    def _event_in(self, event: object, backward: Backward | None, frame: FrameType | None = None) -> None:
        if self.recorder.active:
            with nodes.unobserved():
                self._dispatcher.call("on_event", LiveContext(self._instruments, backward, frame), event)

    def _report_progress(self) -> None:
        self.ledger.publish("progress", calls=self.history.begun - self.calls_before_fork, step=self.history.step)
