"""Which lines retain graphs that no later call uses."""

from collections import defaultdict
from dataclasses import dataclass

from gradsan.kinds.interface import Context
from gradsan.model.events import Call
from gradsan.model.site import Site

ENOUGH_CALLS = 12


@dataclass
class Line:
    calls: int = 0
    is_needed: bool = False
    is_judged: bool = False


class RetainingLines:
    def __init__(self) -> None:
        self._lines: defaultdict[Site, Line] = defaultdict(Line)
        self._last: Call | None = None

    def needless(self, call: Call, seen: Context) -> Line | None:
        """The call's line, the first time that it is seen to have retained in vain."""
        self._note_reuse(call)
        if not call.retains or call.creates or not call.stack:
            return None
        # A call inside another backward pass is given that pass's line, which is not to blame.
        if call.nested:
            return None
        self._last = call
        site = call.stack[0]
        line = self._lines[site]
        line.calls += 1
        if line.calls < ENOUGH_CALLS or line.is_needed or line.is_judged:
            return None
        if not call.was_walked:
            if line.calls == ENOUGH_CALLS:
                seen.walk_in(call.step + 1)
            return None
        line.is_judged = True
        if call.library and not seen.user_asked_to_retain():
            return None
        if any(other.origin == site for other in seen.findings()):
            return None
        return line

    def excuse_all(self) -> None:
        """After an error, the call that needed a graph may never have come."""
        for line in self._lines.values():
            line.is_needed = True

    def _note_reuse(self, call: Call) -> None:
        reused = set(call.reruns)
        last = self._last
        if last and call.thread == last.thread and call.top_sequence <= last.top_sequence:
            reused.add(last.stack)  # there has been no new forward pass
        for stack in reused:
            if stack and stack[0] in self._lines:
                self._lines[stack[0]].is_needed = True
