"""gradsan.watch() and gradsan.diagnose()."""

import sys
import traceback
from collections.abc import Collection, Iterable
from types import TracebackType

from torch.optim import Optimizer

from gradsan import compat
from gradsan._torch import calls, hiding
from gradsan.kinds import registry
from gradsan.model.events import Call
from gradsan.model.finding import Finding
from gradsan.observe import stacks
from gradsan.observe.errors import crashes
from gradsan.observe.graph.backward import Backward
from gradsan.observe.heap import holders
from gradsan.report import terminal, text
from gradsan.session import current
from gradsan.session.findings import FindingLog
from gradsan.session.session import Session

_DIAGNOSIS = "_gradsan_findings"


class Findings(list[Finding]):
    def __str__(self) -> str:
        return "\n\n".join(map(str, self)) or "no findings"

    __repr__ = __str__


class _WatchLog(FindingLog):
    """Under `gradsan run`, or another watch, that one reports what this one finds."""

    def __init__(self, ignored: Collection[str], outer: FindingLog | None) -> None:
        super().__init__(ignored)
        self.outer = outer

    def note_error(self, error: BaseException, diagnosis: list[Finding]) -> None:
        super().note_error(error, diagnosis)
        for finding in diagnosis:
            compat.add_note(error, f"\n{finding}")
            vars(error)[_DIAGNOSIS] = diagnosis

    def publish(self, event: str, **fields: object) -> None:
        finding = fields.get("finding")
        if event == "notice":
            terminal.show([text.notice_line(str(fields["text"]))])
        elif isinstance(finding, Finding) and not fields["provisional"]:
            self.announce(finding)

    def announce(self, finding: Finding) -> None:
        if self.outer:
            self.outer.add(finding)
        elif not (finding.raises and compat.SHOWS_NOTES):
            terminal.show([*text.finding_lines(finding), []])


class Watch:
    """What gradsan.watch() gives."""

    def __init__(self, *, nan: bool, ignore: Iterable[str], trace: bool, verify: bool) -> None:
        self._nan = nan
        self._trace = trace
        self._verify = verify
        self._ignored = registry.checked([ignore] if isinstance(ignore, str) else list(ignore))
        self._log = _WatchLog(self._ignored, None)
        self._session: Session | None = None
        self.too_short_for: list[str] = []
        """The kinds that take more steps to find than the block had."""

    @property
    def findings(self) -> Findings:
        """Errors first. A warning that later steps could disprove appears when the block ends."""
        return Findings(self._log.standing())

    def __enter__(self) -> "Watch":
        if self._session:
            raise RuntimeError("this watch is already running; call gradsan.watch() for another")
        outer = current.session()
        self._log = _WatchLog(self._ignored, outer.log if outer else None)
        self._session = Session(
            self._log, nan=self._nan, trace=self._trace, verify=self._verify, modules=True
        )
        stacks.forget()
        current.push(self._session)
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        session = self._session
        self._session = None
        assert session is not None
        if isinstance(error, Exception):
            session.explain_crash(error)
        has_crashed = error is not None and not isinstance(error, SystemExit)
        current.pop(session, "cut short" if has_crashed else "block")
        self.too_short_for = session.too_short_for()
        if error is None:
            self._log.note_progress()
        for finding in list(self._log.provisional.values()):
            self._log.add(finding)

    @property
    def notices(self) -> list[str]:
        """What gradsan could not do."""
        return list(self._log.notices)

    def __str__(self) -> str:
        return str(self.findings)

    __repr__ = __str__


def watch(
    nan: bool = False, ignore: Iterable[str] = (), trace: bool = False, verify: bool = False
) -> Watch:
    """Watches a `with` block as `gradsan run` watches a program.

    The diagnosis of an error is a note on PyTorch's own exception, warnings go to standard error,
    and both are in `.findings`. `nan` also looks for the first NaN; `ignore` names kinds; `trace`
    traces every step, and not only a sample; `verify` checks the backward of custom Functions.
    """
    return Watch(nan=nan, ignore=ignore, trace=trace, verify=verify)


def diagnose(error: BaseException) -> Findings:
    """Explains an error of autograd, being handled or kept, as far as its traceback tells."""
    if not isinstance(error, BaseException):
        raise TypeError(
            f"diagnose() takes the exception that PyTorch raised, not {type(error).__name__}"
        )
    for cause in crashes.chain(error):
        findings = vars(cause).get(_DIAGNOSIS)
        if not findings and isinstance(cause, RuntimeError):
            findings = _diagnose_backward(cause)
        if findings:
            return Findings(findings)
    return Findings(_silent_session().explain_crash(error))


def _silent_session() -> Session:
    """It is never started, and its findings go to a log that prints nothing."""
    return Session(_WatchLog((), FindingLog()))


def _diagnose_backward(error: RuntimeError) -> list[Finding]:
    request = calls.request_in([frame for frame, _ in traceback.walk_tb(error.__traceback__)])
    if request is None:
        return []
    stacks.forget()
    stack = crashes.stack_of(error)
    call = Call(0, 0, stack, request.accumulates, request.retains, request.creates)
    backward = Backward(call, request, crashes.entries(error)[-1].tb_frame)
    callers = stacks.users_frames(sys._getframe())  # noqa: SLF001
    backward.frames = crashes.users_frames(error) + callers
    session = _silent_session()
    with hiding.unobserved():
        for link in holders.search(backward.frames, holders.QUESTION).instances(Optimizer):
            session.recorder.optimizers.number(link.value)
    return session.explain(backward, error)
