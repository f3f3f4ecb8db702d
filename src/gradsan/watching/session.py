"""Watching one process: installs the hooks, keeps the history and calls the checks."""

import dataclasses
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FrameType
from typing import TypeVar

import torch
from torch.optim import Optimizer

from gradsan._torch import calls, compiler, nodes, origins
from gradsan._torch.nodes import LiveNode
from gradsan.model.finding import Finding
from gradsan.model.history import Call, History, Update
from gradsan.model.scene import Scene
from gradsan.watching import failures, holders, passes, snapshot, stacks
from gradsan.watching.checks import checks_for
from gradsan.watching.guard import guarded
from gradsan.watching.leaves import Leaves
from gradsan.watching.ledger import Ledger
from gradsan.watching.recorder import Recorder
from gradsan.watching.records import Span
from gradsan.watching.routine import Routine
from gradsan.watching.schedule import Schedule, StepCounter
from gradsan.watching.snapshot import RAN, Snapshot
from gradsan.watching.visit import Check, Visit

_NAMING_STEPS = 6
"""For this long after a new line has run, close looks also note who holds what."""
C = TypeVar("C", bound=Check)


class Session:
    def __init__(self, ledger: Ledger, *, nan: bool = False, annotate: bool = False) -> None:
        """`annotate` adds each diagnosis to PyTorch's exception as a note."""
        self.ledger, self.nan, self.annotate = ledger, nan, annotate
        self.active = False
        self.crashed = self.stopped = False
        """The program is ending early: with an exception, or because its trial is over."""
        self.history, self.leaves, self.schedule = History(), Leaves(), Schedule()
        self.recorder = Recorder(self.history, self._tick, self.give_up)
        self.routine = Routine(self)
        self.checks = checks_for(self)
        self.cell: int | None = None
        self.calls = self.calls_before_fork = self.step = 0
        self.raised: list[Finding] = []
        """Errors that the program has not been seen to outlive."""
        self.raised_text = ""
        self.has_workers = False
        """Whether a device's thread has made nodes."""
        self.releasing: set[LiveNode] | None = None
        self.undo = ExitStack()
        self.origins = origins.Origins()
        self.counter = StepCounter()
        self._every_call: list[Callable[[Visit], None]] = []
        self._stepped: list[Callable[[int], None]] = []
        self._running: list[Visit] = []
        self._naming_until = _NAMING_STEPS

    @property
    def is_cut_short(self) -> bool:
        return self.crashed or self.stopped

    @property
    def is_single_threaded(self) -> bool:
        """Only then may .grad be read: reading it while another thread sets it crashes."""
        return len(self.recorder.threads) <= 1

    def check(self, kind: type[C]) -> C:
        return next(check for check in self.checks if isinstance(check, kind))

    def start(self) -> None:
        self.active = True
        self._every_call = [c.every_call for c in self.checks if type(c).every_call is not Check.every_call]
        self._stepped = [c.stepped for c in self.checks if type(c).stepped is not Check.stepped]
        self.origins = origins.choose()
        if type(self.origins) is origins.Origins:
            self.ledger.notice("this PyTorch cannot tell where a node is made, so findings will lack those lines")
        recorder = self.recorder
        parts: dict[str, Callable[[], object]] = {
            "stay hidden from torch.compile": lambda: compiler.hide(
                Routine.backward_begins, Routine.backward_ends, recorder.note, required=True
            ),
            "tell where nodes are made": lambda: self.origins.install(recorder.note, recorder.may_be_deep, self.undo),
            "record less in loops": lambda: recorder.stretches.use(self.origins, self.undo),
            "see backward calls, so it will find nothing": lambda: calls.observe_backward(self.routine, self.undo),
            "see optimizers": lambda: calls.observe_optimizers(self.routine, self.undo),
        }
        for ability, install in parts.items():
            try:
                install()
            except Exception as error:
                self.ledger.notice(f"with torch {torch.__version__} gradsan cannot {ability} ({error})")
        self._each("start")

    def conclude(self, *, stopped: bool = False) -> None:
        """Decides what only the end of the run can."""
        self.stopped = stopped
        self.catch_up()
        self.crashed |= hasattr(sys, "last_value") and self.cell is None and not self.annotate
        if self.calls > self.calls_before_fork or not self.calls_before_fork:
            self._each("close")
        self.report_progress()

    @guarded
    def catch_up(self) -> None:
        self.routine.catch_up()

    def pause(self) -> None:
        self.catch_up()
        self._each("pause")

    def report_progress(self) -> None:
        self.ledger.publish("progress", calls=self.calls - self.calls_before_fork, step=self.step)

    def stop(self) -> None:
        self.conclude()
        self.active = False
        self.undo.close()

    @guarded
    def _each(self, method: str) -> None:
        for check in self.checks:
            getattr(check, method)()

    def give_up(self) -> None:
        """Called while an exception of gradsan's own is being handled."""
        if os.environ.get("GRADSAN_DEBUG"):
            traceback.print_exc()
        if self.active:
            self.active = False
            self.recorder.stop()
            error = sys.exc_info()[1]
            where = traceback.extract_tb(sys.exc_info()[2])[-1]
            detail = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
            place = f"{os.path.basename(where.filename)}:{where.lineno}"
            self.ledger.notice(f"stopped watching after a fault of its own ({detail}, at {place}); the program goes on")

    @guarded
    def backward_begins(self, request: calls.Request, frame: FrameType) -> Visit | None:
        if compiler.is_tracing():
            return None
        visit = self._open(request, frame)
        call, recorder, schedule = visit.call, self.recorder, self.schedule
        while self.raised:
            self.ledger.survived(self.raised.pop())
        if recorder.saw_novelty:
            recorder.saw_novelty = False
            schedule.look_closely(call.step)
            self._naming_until = call.step + _NAMING_STEPS
        due = bool(self._running[-1].numbers) if call.nested else schedule.is_due(call.stack, call.step)
        for every_call in self._every_call:
            every_call(visit)
        if due or self.releasing:
            self._look_closely(visit)
        recorder.deep = call.step < schedule.until or (due and len(schedule.runs) > 1)
        recorder.end_span(call.step, self.calls)
        self.history.calls.append(call)
        self._running.append(visit)
        if request.creates:
            self.has_workers |= passes.follow_worker(visit)
        self.origins.backward_begins(threaded=len(recorder.threads) > 1)
        call.sequences = range(nodes.next_sequence(), sys.maxsize)
        return visit

    @guarded
    def backward_refused(self, request: calls.Request, error: RuntimeError) -> None:
        failures.report(self._open(request, sys._getframe(2)), error)  # noqa: SLF001
        self.calls -= 1

    def _open(self, request: calls.Request, frame: FrameType) -> Visit:
        stack, library = stacks.caller(frame)
        nested = bool(self._running) and nodes.running_node() is not None
        if nested:
            outer = self._running[-1]
            frame, stack, step = outer.frame, outer.call.stack, outer.call.step
        else:
            self.recorder.threads.add(threading.get_ident())
            step = self.counter.step_of(stack, request.accumulates, self.schedule, bool(self.leaves.optimizers))
        call = Call(self.calls, step, stack, request.accumulates, request.retains, request.creates, library, nested)
        call.thread, call.cell = threading.get_ident(), self.cell
        call.top_sequence = (passes.top_sequence if self.has_workers else nodes.top_sequence)(request.outputs)
        self.calls += 1
        if step > self.step:
            self.step = step
        return Visit(self, call, request, frame)

    def _look_closely(self, visit: Visit) -> None:
        with nodes.unobserved():
            visit.walk()
            if not visit.numbers:
                return
            call, owners = visit.call, self.leaves.owners()
            call.inputs = frozenset(map(id, visit.request.inputs))
            call.leaves = frozenset(id(leaf) for _, leaf in visit.leaves())
            call.depends = frozenset(id(node.variable) for node in visit.numbers if type(node) is nodes.ACCUMULATE_GRAD)
            for _, leaf in visit.leaves():
                self.leaves.track(leaf, call.step, in_optimizer=id(leaf) in owners)
            for check in self.checks:
                check.before(visit)
            if not call.nested and call.step <= self._naming_until:
                snapshot.remember_holders(holders.search(visit.frames, holders.GLANCE))
        self.report_progress()

    def backward_ends(self, token: Visit | None, error: BaseException | None) -> None:
        if token is not None:
            self.finish(token, error)
            for step in token.cleanup:
                step()
            self._running.remove(token)
            self.origins.backward_ends()

    @guarded
    def finish(self, visit: Visit, error: BaseException | None) -> None:
        call = visit.call
        call.sequences = range(call.sequences.start, nodes.next_sequence())
        if isinstance(error, RuntimeError):
            with nodes.unobserved():
                failures.report(visit, error)
        if visit.numbers and error is None:
            with nodes.unobserved():
                for check in self.checks:
                    check.after(visit)
                self._mark(visit)
        elif error is not None:
            call.leaves = None  # it freed an unknown part of its graph
            for check in self.checks:
                check.failed(visit)

    def _mark(self, visit: Visit) -> None:
        call, records = visit.call, {}
        freeing = dataclasses.replace(call, retains=False)
        for node in visit.running:
            metadata = node.metadata
            if RAN not in metadata or metadata[RAN].retains or type(node) is nodes.ACCUMULATE_GRAD:
                metadata[RAN] = freeing if self.releasing and node in self.releasing else call
                if record := snapshot.record_of(node):
                    records[id(record.stack)] = record.stack
        if not call.retains:
            self.history.freers.update({stack[0]: call.stack for stack in records.values() if stack})

    @guarded
    def optimizer_built(self, optimizer: Optimizer) -> None:
        with nodes.unobserved():
            number = self.leaves.note_group(optimizer, self.step)
        self.history.optimizers.setdefault(number, stacks.stack_of(stacks.users_frames(sys._getframe())))  # noqa: SLF001

    def note_update(self, optimizer: int, code: CodeType, instruction: int, sequence: int, before: int) -> None:
        """`optimizer` is its id."""
        if (number := self.leaves.numbers.get(optimizer)) is None:
            return
        site = stacks.site_at(code, instruction)
        self.history.updates.append(Update(number, before, self.counter.note_update(), site, sequence))
        for stepped in self._stepped:
            stepped(number)

    def note_call(self, alike: Call, span: Span, sequence: int) -> None:
        """For a call that went the quick way."""
        step = self.counter.step_of(alike.stack, alike.accumulates, self.schedule, bool(self.leaves.optimizers))
        call = Call(span.index, step, alike.stack, alike.accumulates, library=alike.library, thread=alike.thread)
        call.cell, call.top_sequence, span.step, self.step = self.cell, sequence, step, max(self.step, step)
        self.history.calls.append(call)
        if self.schedule.is_due(call.stack, step):  # too late for this call, so the next ones get the look
            self.schedule.look_closely(step + 1)

    @guarded
    def _tick(self, frame: FrameType) -> None:
        self.routine.catch_up()
        with nodes.unobserved():
            frames = stacks.users_frames(frame)
            for check in self.checks:
                check.tick(frames)

    def complete(self, taken: Snapshot, *, wait: bool = False) -> dict[int, frozenset[int]]:
        """Adds what only the session knows to a snapshot, and gives the optimizers of each parameter."""
        owners = self.leaves.owners()
        for node in taken.graph.nodes:
            if node.leaf:
                node.leaf = self.leaves.describe(taken.variable(node), owners, wait=wait)
        passes.attribute(taken.graph, self.history)
        return owners

    def scene_of(self, taken: Snapshot, call: Call, heap: holders.Heap | None) -> Scene:
        scene = Scene(taken.graph, call, self.history, owners=self.complete(taken, wait=heap is not None))
        if heap:
            taken.name_from(heap)
            scene.search_gave_up = heap.gave_up
        return scene
