"""Watching one process: hands what the recorder sees to the detectors."""

import sys
from collections.abc import Iterable
from types import FrameType

import torch

from gradsan._torch import checkpoints, nodes
from gradsan.kinds import registry
from gradsan.kinds.interface import Detector, Ending
from gradsan.model.codec import encode
from gradsan.model.events import (
    CellEnd,
    Mismatch,
    NonFinite,
    NonFiniteLoss,
    ParameterMade,
    Replica,
    Traced,
    Update,
    WrongGradient,
)
from gradsan.model.failures import Failure, RecomputeFailed
from gradsan.model.finding import Finding
from gradsan.model.history import History
from gradsan.model.leaves import NonLeafGradRead
from gradsan.observe.errors import crashes, failures
from gradsan.observe.graph import snapshot
from gradsan.observe.graph.backward import Backward
from gradsan.observe.graph.grad_reads import GradReads
from gradsan.observe.graph.recomputation import Recomputations
from gradsan.observe.graph.verification import Verifier
from gradsan.observe.heap import holders
from gradsan.observe.heap.stores import StoreFinder
from gradsan.observe.probes import registry as probes
from gradsan.observe.recorder import Recorder
from gradsan.observe.sampler import Sampler
from gradsan.observe.trace import makers
from gradsan.observe.trace.nonfinite import NonFiniteWatch
from gradsan.observe.weights.reruns import Reruns
from gradsan.session import out_of_memory
from gradsan.session.context import Instruments, LiveContext
from gradsan.session.dispatch import Dispatcher
from gradsan.session.findings import FindingLog
from gradsan.session.outcomes import Outcomes

_MOST_ERRORS, _MOST_LONG_GLANCES = 1000, 40
_FIRST_CALLS = 8


class Session:
    def __init__(
        self,
        log: FindingLog,
        *,
        nan: bool = False,
        trace: bool = False,
        verify: bool = False,
        modules: bool = False,
        also: Iterable[Detector] = (),
    ) -> None:
        self.log, self.history, self.fault = log, History(), log.fault
        self.calls_before_fork = self._long_glances = 0
        self._explained: dict[object, list[Finding]] = {}
        detectors = [
            *registry.start(log.ignored, ["nan"] * nan + ["verify"] * verify, self.fault),
            *also,
        ]
        self._dispatcher = Dispatcher(detectors, log, self.fault)
        self.least_steps = {one.kind: one.least_steps for one in detectors if one.least_steps}
        needs = self._dispatcher.needs
        follows_nans = nan and needs(NonFinite)
        sampler = Sampler(every_step=trace or follows_nans, notes_modules=modules)
        sampler.may_batch &= not any(detector.every_call for detector in detectors)
        self.recorder = Recorder(self.history, sampler, self)
        self.recorder.tracer.is_wanted = needs(Traced) or follows_nans
        self._outcomes = Outcomes(self.recorder, self._dispatcher)
        stores = StoreFinder(self.history.stores)
        self._instruments = Instruments(
            self.recorder, log, self._outcomes.auditor, Reruns(sampler), stores
        )
        self._grad_reads = GradReads(self.event, self.fault) if needs(NonLeafGradRead) else None
        self._nonfinite = (
            NonFiniteWatch(self.recorder.gradients, self._event_in, self.fault)
            if follows_nans
            else None
        )
        self.recorder.tracer.births = self._nonfinite.births if self._nonfinite else None
        is_verifying = verify and needs(WrongGradient)
        self._verifier = (
            Verifier(self.event, self.recorder.paused, log.notice) if is_verifying else None
        )
        self._probes = probes.needed(self.recorder, needs)
        self._regions = (
            Recomputations(lambda: self.recorder.tracer.is_on, self.fault)
            if needs(Mismatch)
            else None
        )

    def start(self) -> None:
        needs = self._dispatcher.needs
        for ability in self.recorder.start(
            parameters=needs(ParameterMade), wrappers=needs(Replica)
        ):
            self.log.notice(f"with torch {torch.__version__} gradsan cannot {ability}")
        for source in filter(
            None, [self._grad_reads, self._verifier, self._regions, *self._probes]
        ):
            try:
                source.install(self.recorder.undo)
            except Exception:
                self.fault("some of its checks")
        self.recorder.undo.callback(self._instruments.stores.stop)

    def conclude(self, ending: Ending) -> None:
        """Decides what only the end of the run can."""
        self.recorder.settle()
        if self.recorder.active and (
            self.history.begun > self.calls_before_fork or not self.calls_before_fork
        ):
            seen = LiveContext(self._instruments, None)
            seen.ending = ending
            with nodes.unobserved():
                self._outcomes.at_end(seen)
                self._dispatcher.call("on_end", seen)
        self._report_progress()

    def end_cell(self) -> None:
        self.recorder.settle()
        if (
            self.recorder.active
            and self.history.calls
            and self.history.calls[-1].cell == self.recorder.cell
        ):
            seen = LiveContext(self._instruments, None, sys._getframe())  # noqa: SLF001
            with nodes.unobserved():
                self._outcomes.at_end(seen)
                self._dispatcher.suspicions.review(seen)
        self.event(CellEnd())

    def too_short_for(self) -> list[str]:
        return [kind for kind, least in self.least_steps.items() if self.history.step < least]

    def backward_begins(self, backward: Backward) -> None:
        self.log.note_progress()
        if self._grad_reads:
            self._grad_reads.go_first()
        with nodes.unobserved():
            self._dispatcher.call(
                "on_backward", LiveContext(self._instruments, backward), backward.call
            )
            if (
                backward.has_new_bad_loss
                and backward.numbers
                and self._dispatcher.needs(NonFiniteLoss)
            ):
                self._event_in(NonFiniteLoss(backward.call, makers.of_loss(backward)), backward)
            if self._nonfinite:
                self._nonfinite.attach(backward)
            if self._regions and backward.call.nested:
                self._regions.nested_call_begins(backward)
            if backward.numbers:
                for probe in self._probes:
                    probe.guarded(probe.before_walked_call)(backward)
                if self.recorder.sampler.names_holders(backward.call):
                    self._remember_holders(backward)
                if backward.call.index < _FIRST_CALLS:  # from then on, each audit reports
                    self._report_progress()

    def _remember_holders(self, backward: Backward) -> None:
        heap = holders.search(
            backward.frames,
            holders.GLANCE if self._long_glances < _MOST_LONG_GLANCES else holders.BRIEF,
        )
        self._long_glances += heap.gave_up
        snapshot.remember_holders(heap, self.history)

    def backward_ends(self, backward: Backward, error: BaseException | None) -> None:
        for mismatch in (
            self._regions.silent_mismatches() if self._regions and error is None else ()
        ):
            self.event(mismatch)
        if error is None and backward.numbers:
            seen = LiveContext(self._instruments, backward)
            with nodes.unobserved():
                if self._outcomes.after_walk(seen):
                    self._report_progress()
                for probe in self._probes:
                    probe.guarded(probe.after_walk)(backward)
                self._dispatcher.call("after_backward", seen, backward.call)
        elif isinstance(error, RuntimeError):
            # The error of a nested pass comes by again, on its way through the pass around it.
            self.log.note_error(
                error, self.log.diagnosis_of(error) or self._explain_once(backward, error)
            )

    def _explain_once(self, backward: Backward, error: RuntimeError) -> list[Finding]:
        """A program may catch the same error in every step."""
        with nodes.unobserved():
            key = failures.signature(error, backward)
        if key not in self._explained:
            if len(self._explained) > _MOST_ERRORS:
                self._explained.clear()
            self._explained[key] = self.explain(backward, error)
        else:
            for finding in self._explained[key]:
                finding.severity = "error"
        return self._explained[key]

    def explain(self, backward: Backward, error: RuntimeError) -> list[Finding]:
        seen = LiveContext(self._instruments, backward)
        with nodes.unobserved():
            failure = failures.describe(error, seen, self.recorder, self._dispatcher.needs)
            if self._regions and type(failure) is Failure and checkpoints.is_mismatch(error):
                failure = RecomputeFailed(backward.call, self._regions.cause_of_error())
            return self._dispatcher.call("on_error", seen, failure)

    def explain_crash(self, error: BaseException) -> list[Finding]:
        """For an exception that has ended the program, or what was watched of it."""
        try:
            self.recorder.settle()
            for cause in crashes.chain(error):
                out_of_memory.explain(cause, self.recorder, self.log)
                if known := self.log.diagnosis_of(cause):
                    return known
                with nodes.unobserved():
                    seen = LiveContext(self._instruments, None)
                    if failure := crashes.describe(cause, self.recorder):
                        seen.frames = crashes.users_frames(cause)
                        self.log.note_error(
                            cause, found := self._dispatcher.call("on_error", seen, failure)
                        )
                        return found
        except Exception:
            self.fault("explaining an exception")
        return []

    def event(self, event: object, frame: FrameType | None = None) -> None:
        if isinstance(event, Update) and self.recorder.active:
            with nodes.unobserved():
                self._outcomes.auditor.after_step()
        if isinstance(event, self._dispatcher.heard):
            self._event_in(event, None, frame or sys._getframe())  # noqa: SLF001

    def _event_in(
        self, event: object, backward: Backward | None, frame: FrameType | None = None
    ) -> None:
        if self.recorder.active:
            with self.recorder.lock, nodes.unobserved():
                self._dispatcher.call(
                    "on_event", LiveContext(self._instruments, backward, frame), event
                )

    def _report_progress(self) -> None:
        self.log.publish(
            "progress",
            calls=self.history.begun - self.calls_before_fork,
            step=self.history.step,
            weights=encode(self._outcomes.count()),
            compiled=self.recorder.tracer.met_compiled_code,
        )
