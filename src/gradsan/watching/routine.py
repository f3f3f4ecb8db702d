"""The quick way through a backward call or optimizer step of a loop that is known to repeat.

A step's kernels push gradsan out of the processor's caches, which makes each function that it calls
about ten times as dear. So such calls are only logged, and the log is worked off in one go.
"""

import sys
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from gradsan._torch import calls
from gradsan._torch.nodes import next_sequence
from gradsan.model.history import Call
from gradsan.watching import stacks
from gradsan.watching.visit import Visit

if TYPE_CHECKING:
    from gradsan.watching.session import Session

BATCH = 36
"""With _MANY_SPANS, no more than the steps that make a leak, so that none is found later for it."""
SETTLED_RUNS = 26
_MANY_SPANS = 12
_MOST_LINES = 64
_RECORD_EVERY = 31


class Routine:
    """Stands between PyTorch and the session."""

    def __init__(self, session: "Session") -> None:
        self.session, self.recorder = session, session.recorder
        self.allowed = True
        self.left = 0
        """How many more calls may be logged before a call goes the full way."""
        self._lines: dict[tuple[int, ...], Call] = {}
        """For each way to a backward call, one that came by it."""
        self._skips = False
        self._log: list[tuple[Any, ...]] = []

    def backward_begins(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> object:
        session, recorder, frame = self.session, self.recorder, sys._getframe(2)  # noqa: SLF001
        if not session.active:
            return None
        try:
            key = stacks.key_of(frame)
            if self.left and (alike := self._lines.get(key)) and not (arguments[2] or recorder.saw_novelty):
                self.left -= 1
                self._log.append((alike, recorder.span, next_sequence()))
                session.calls += 1
                recorder.end_span(None, session.calls)
                session.origins.backward_begins(threaded=False)
                return arguments, options
            self.catch_up()
            visit = session.backward_begins(calls.request(*arguments, **options), frame)
            if visit is not None:
                self._plan_ahead(key, visit)
            return visit
        except Exception:
            session.give_up()
            return None

    def _plan_ahead(self, key: tuple[int, ...], visit: Visit) -> None:
        session, call = self.session, visit.call
        self.allowed &= not call.nested and session.is_single_threaded
        runs = session.schedule.runs[call.stack]
        settled = runs >= SETTLED_RUNS and call.step > session.schedule.until
        quiet = not call.retains and len(self.recorder.live_spans) < _MANY_SPANS
        self.left = min(BATCH, runs // 3) if self.allowed and settled and quiet else 0
        # A leak is counted by its recorded nodes, so all are recorded if there may be one, and now and then.
        few = len(self.recorder.live_spans) < min(_MANY_SPANS, call.index)
        self._skips = few and session.is_single_threaded and not (call.nested or session.has_workers)
        if self.left and len(self._lines) < _MOST_LINES:
            self._lines[key] = call

    def backward_ends(self, token: Any, error: BaseException | None) -> None:
        session = self.session
        try:
            self.recorder.may_skip = self._skips and error is None and session.calls % _RECORD_EVERY > 0
            if type(token) is not tuple:
                return session.backward_ends(token, error)
            session.origins.backward_ends()
            if error is not None and session.active:
                self.catch_up()
                request, call = calls.request(*token[0], **token[1]), session.history.calls[-1]
                session.finish(Visit(session, call, request, sys._getframe(2)), error)  # noqa: SLF001
        except Exception:
            session.give_up()

    def optimizer_built(self, optimizer: Optimizer) -> None:
        try:
            self.catch_up()
            self.session.optimizer_built(optimizer)
        except Exception:
            self.session.give_up()

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        session = self.session
        if not session.active:
            return
        try:
            frame: Any = sys._getframe(2)  # noqa: SLF001
            frame = frame.f_back or frame  # the one that called step()
            if not stacks.users_files.get(frame.f_code.co_filename):
                while not stacks.is_users_frame(frame) and frame.f_back is not None:
                    frame = frame.f_back
            self._log.append((id(optimizer), frame.f_code, frame.f_lasti, next_sequence(), session.calls))
            if not self.left or len(self._log) > 4 * BATCH:
                session.leaves.number(optimizer)  # it may have been built before the watching began
                self.catch_up()
        except Exception:
            session.give_up()

    def catch_up(self) -> None:
        """Whatever reads the history calls this first."""
        self.recorder.stretches.end()
        log, self._log, self.left = self._log, [], 0
        note_call, note_update = self.session.note_call, self.session.note_update
        for entry in log:
            (note_call if len(entry) == 3 else note_update)(*entry)
