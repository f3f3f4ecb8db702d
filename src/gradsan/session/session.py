"""Watching one process: hands what the recorder sees to the detectors."""

import sys
from collections.abc import Iterable
from types import FrameType

import torch

from gradsan._torch import checkpoints, hiding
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
from gradsan.observe.nonfinite import saved_tensors
from gradsan.observe.nonfinite.gradients import NonFiniteWatch
from gradsan.observe.probes import registry as probes
from gradsan.observe.recorder import Recorder
from gradsan.observe.sampler import Sampler
from gradsan.observe.weights.reruns import Reruns
from gradsan.observe.weights.states import LeafStates
from gradsan.session import out_of_memory
from gradsan.session.context import Instruments, LiveContext
from gradsan.session.dispatch import Dispatcher
from gradsan.session.findings import MOST_FINDINGS, FindingLog
from gradsan.session.outcomes import Outcomes

_MOST_UNFINISHED_SEARCHES = 40
"""If routine searches of the heap keep running out of time, shorter ones take their place."""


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
        self.log = log
        self.fault = log.fault
        self.history = History()
        self.calls_before_fork = 0
        self._unfinished_searches = 0
        self._diagnoses: dict[object, list[Finding]] = {}

        flags = [flag for flag, is_set in (("nan", nan), ("verify", verify)) if is_set]
        detectors = [*registry.start(log.ignored, flags, self.fault), *also]
        self._detectors = detectors
        self._dispatcher = Dispatcher(detectors, log, self.fault)
        needs = self._dispatcher.needs

        follows_nans = nan and needs(NonFinite)
        sampler = Sampler(every_step=trace or follows_nans, notes_modules=modules)
        if any(detector.every_call for detector in detectors):
            sampler.may_batch = False
        self.recorder = Recorder(self.history, sampler, self)
        self.recorder.tracer.is_wanted = needs(Traced) or follows_nans
        self._outcomes = Outcomes(self.recorder, self._dispatcher)
        records = self._outcomes.auditor.records
        self._instruments = Instruments(
            self.recorder,
            log,
            LeafStates(self.history, records, self.recorder.gradients, sampler.threads),
            Reruns(sampler.schedule),
            StoreFinder(self.history.stores),
        )

        # Each of these exists only if some detector needs its events.
        self._probes = probes.needed(self.recorder, needs)
        self._grad_reads: GradReads | None = None
        if needs(NonLeafGradRead):
            self._grad_reads = GradReads(self.event, self.fault)
        self._nonfinite: NonFiniteWatch | None = None
        if follows_nans:
            self._nonfinite = NonFiniteWatch(self.recorder.gradients, self._event_in, self.fault)
            self.recorder.tracer.on_every_result = self._nonfinite.forward_ops.read
        self._verifier: Verifier | None = None
        if verify and needs(WrongGradient):
            self._verifier = Verifier(self.event, self.recorder.paused, log.notice)
        self._regions: Recomputations | None = None
        if needs(Mismatch):
            self._regions = Recomputations(lambda: self.recorder.tracer.is_on, self.fault)

    def start(self) -> None:
        needs = self._dispatcher.needs
        lacking = self.recorder.start(parameters=needs(ParameterMade), wrappers=needs(Replica))
        for ability in lacking:
            self.log.notice(f"with torch {torch.__version__} gradsan cannot {ability}")
        observers = [self._grad_reads, self._verifier, self._regions, *self._probes]
        for observer in filter(None, observers):
            try:
                observer.install(self.recorder.undo)
            except Exception:
                self.fault("some of its checks")
        self.recorder.undo.callback(self._instruments.stores.stop)

    def conclude(self, ending: Ending) -> None:
        """Decides what only the end of the run can."""
        self.recorder.settle()
        # A forked worker, such as a DataLoader's, inherits a history that is its parent's to judge.
        is_idle_fork = 0 < self.calls_before_fork == self.history.begun
        if self.recorder.active and not is_idle_fork:
            seen = LiveContext(self._instruments, None)
            seen.ending = ending
            with hiding.unobserved():
                self._outcomes.at_end(seen)
                self._dispatcher.call("on_end", seen)
        self._report_progress()

    def end_cell(self) -> None:
        self.recorder.settle()
        calls = self.history.calls
        cell_has_trained = bool(calls) and calls[-1].cell == self.recorder.log.cell
        if self.recorder.active and cell_has_trained:
            seen = LiveContext(self._instruments, None, sys._getframe())  # noqa: SLF001
            with hiding.unobserved():
                self._outcomes.at_end(seen)
                self._dispatcher.suspicions.review(seen)
        self.event(CellEnd())

    @property
    def least_steps(self) -> dict[str, int]:
        return {detector.kind: detector.least_steps for detector in self._detectors}

    def too_short_for(self) -> list[str]:
        return [kind for kind, least in self.least_steps.items() if self.history.step < least]

    def backward_begins(self, backward: Backward) -> None:
        self.log.note_progress()
        if self._grad_reads:
            self._grad_reads.go_first()
        call = backward.call
        is_walked = bool(backward.numbers)
        with hiding.unobserved():
            self._dispatcher.call("on_backward", LiveContext(self._instruments, backward), call)
            if is_walked and backward.has_new_bad_loss and self._dispatcher.needs(NonFiniteLoss):
                self._event_in(NonFiniteLoss(call, saved_tensors.explain_loss(backward)), backward)
            if self._nonfinite:
                self._nonfinite.attach(backward)
            if self._regions and call.nested:
                self._regions.nested_call_begins(backward)
            if is_walked:
                self._walked_call_begins(backward)

    def _walked_call_begins(self, backward: Backward) -> None:
        for probe in self._probes:
            probe.guarded(probe.before_walked_call)(backward)
        if self.recorder.sampler.schedule.names_holders(backward.call):
            self._remember_holders(backward)
        if backward.call.index == 0:  # from then on, each audit reports it
            self._report_progress()

    def _remember_holders(self, backward: Backward) -> None:
        """By the time of an error, the variable at fault may already hold its next value."""
        limits = holders.ROUTINE
        if self._unfinished_searches >= _MOST_UNFINISHED_SEARCHES:
            limits = holders.BRIEF
        heap = holders.search(backward.frames, limits)
        if heap.gave_up:
            self._unfinished_searches += 1
        snapshot.remember_holders(heap, self.history)

    def backward_ends(self, backward: Backward, error: BaseException | None) -> None:
        if error is None:
            self._call_succeeded(backward)
        elif isinstance(error, RuntimeError):
            # The error of a nested pass comes by again, on its way through the pass around it.
            diagnosis = self.log.diagnosis_of(error) or self._explain_once(backward, error)
            self.log.note_error(error, diagnosis)

    def _call_succeeded(self, backward: Backward) -> None:
        if self._regions:
            for mismatch in self._regions.silent_mismatches():
                self.event(mismatch)
        if not backward.numbers:
            return
        seen = LiveContext(self._instruments, backward)
        with hiding.unobserved():
            was_audited = self._outcomes.after_walk(seen)
            if was_audited:
                self._report_progress()
            for probe in self._probes:
                probe.guarded(probe.after_walk)(backward)
            self._dispatcher.call("after_backward", seen, backward.call)

    def _explain_once(self, backward: Backward, error: RuntimeError) -> list[Finding]:
        """A program may catch the same error in every step."""
        with hiding.unobserved():
            key = failures.signature(error, backward)
        if key in self._diagnoses:
            for finding in self._diagnoses[key]:
                finding.severity = "error"
            return self._diagnoses[key]
        if len(self._diagnoses) > MOST_FINDINGS:
            self._diagnoses.clear()
        self._diagnoses[key] = self.explain(backward, error)
        return self._diagnoses[key]

    def explain(self, backward: Backward, error: RuntimeError) -> list[Finding]:
        seen = LiveContext(self._instruments, backward)
        with hiding.unobserved():
            failure = failures.describe(error, seen, self.recorder, self._dispatcher.needs)
            is_unexplained = type(failure) is Failure
            if self._regions and is_unexplained and checkpoints.is_mismatch(error):
                failure = RecomputeFailed(backward.call, self._regions.cause_of_error())
            return self._dispatcher.call("on_error", seen, failure)

    def explain_crash(self, error: BaseException) -> list[Finding]:
        """For an exception that has ended the program, or what was watched of it."""
        try:
            self.recorder.settle()
            for cause in crashes.chain(error):
                diagnosis = self._diagnose_uncaught(cause)
                if diagnosis is not None:
                    return diagnosis
        except Exception:
            self.fault("explaining an exception")
        return []

    def _diagnose_uncaught(self, error: BaseException) -> list[Finding] | None:
        """None if it is not an exception that gradsan knows."""
        out_of_memory.explain(error, self.recorder, self.log)
        known = self.log.diagnosis_of(error)
        if known:
            return known
        latest_nonfinite = self._nonfinite.forward_ops.latest if self._nonfinite else None
        with hiding.unobserved():
            # A new context forgets which lines were inferred, so it comes before any is looked up.
            seen = LiveContext(self._instruments, None)
            failure = crashes.describe(error, self.recorder, latest_nonfinite)
            if failure is None:
                return None
            seen.frames = crashes.users_frames(error)
            diagnosis = self._dispatcher.call("on_error", seen, failure)
            self.log.note_error(error, diagnosis)
            return diagnosis

    def event(self, event: object, frame: FrameType | None = None) -> None:
        if isinstance(event, Update) and self.recorder.active:
            with hiding.unobserved():
                self._outcomes.auditor.after_step()
        if isinstance(event, self._dispatcher.heard):
            self._event_in(event, None, frame or sys._getframe())  # noqa: SLF001

    def _event_in(
        self, event: object, backward: Backward | None, frame: FrameType | None = None
    ) -> None:
        if not self.recorder.active:
            return
        with self.recorder.lock, hiding.unobserved():
            seen = LiveContext(self._instruments, backward, frame)
            self._dispatcher.call("on_event", seen, event)

    def _report_progress(self) -> None:
        self.log.publish(
            "progress",
            calls=self.history.begun - self.calls_before_fork,
            step=self.history.step,
            least=self.least_steps,
            weights=encode(self._outcomes.count()),
            compiled=self.recorder.tracer.met_compiled_code,
        )
