"""Which step a backward call belongs to, judged by the calls and updates that came before it."""

import threading
from collections.abc import Collection

from gradsan.model.site import Stack
from gradsan.model.tables import bound_by_line, bound_by_tensor


class StepCounter(threading.local):
    """A step ends when a backward call comes round again, or when every optimizer has had its turn.

    Each thread counts its own.
    """

    def __init__(self) -> None:
        self.step = 1
        self._last: Stack = ()
        self._progress = 0
        """How many times gradients have been accumulated or applied."""
        self._calls: dict[Stack, int] = {}
        """The backward calls of this step, each with the progress just after it."""
        self._earlier_calls: set[Stack] = set()
        self._first_calls: set[Stack] = set()
        """The calls that have been the first of some step."""
        self._stepped: set[int] = set()
        self._stepped_in_last_step: set[int] = set()
        self._ever_stepped: set[int] = set()
        self._newest_optimizer = -1
        """The highest number that an optimizer had at the time of the last call."""

    def note_update(self, optimizer: int) -> int:
        self._progress += 1
        self._stepped.add(optimizer)
        return self.step

    def start_next(self) -> None:
        if not self._calls:
            return
        self.step += 1
        bound_by_line(self._earlier_calls)
        bound_by_line(self._first_calls)
        self._earlier_calls.update(self._calls)
        self._calls.clear()
        bound_by_tensor(self._ever_stepped)
        self._ever_stepped |= self._stepped
        self._stepped_in_last_step = self._stepped
        self._stepped = set()

    def step_of(self, stack: Stack, accumulates: bool, optimizers: Collection[int]) -> int:
        """`optimizers` are the numbers of the living ones. A later one has a higher number."""
        if self._begins_step(stack, accumulates, optimizers):
            self.start_next()
        if not self._calls:
            self._first_calls.add(stack)
        if accumulates:
            self._progress += 1
        self._calls[stack] = self._progress
        self._last = stack
        self._newest_optimizer = max(optimizers, default=-1)
        return self.step

    def _begins_step(self, stack: Stack, accumulates: bool, optimizers: Collection[int]) -> bool:
        if stack not in self._calls:
            return self._is_round_complete(optimizers) and self._begins_round(stack, optimizers)
        if accumulates:
            return True
        # grad() often runs in an inner loop, so it begins a step only if training went on between.
        has_progressed = self._calls[stack] != self._progress
        never_trains = not self._progress and not optimizers
        return has_progressed or never_trains

    def _is_round_complete(self, optimizers: Collection[int]) -> bool:
        """Whether an update has followed the last call, and no optimizer is still to step."""
        if self._calls.get(self._last, self._progress) == self._progress:
            return False
        if self._stepped_in_last_step:
            return self._stepped_in_last_step.intersection(optimizers) <= self._stepped
        return not self._idle(optimizers)

    def _begins_round(self, stack: Stack, optimizers: Collection[int]) -> bool:
        """For a call that this step has not made yet."""
        if stack in self._first_calls:
            return True
        if self._idle(optimizers):
            # The call may be that optimizer's first. A GAN's generator waits for several updates
            # of its critic.
            return False
        if any(other[:1] == stack[:1] for other in self._calls):
            return True  # one training function, called from another line
        follows_a_loop = self._last in self._earlier_calls
        return follows_a_loop and stack not in self._earlier_calls

    def _idle(self, optimizers: Collection[int]) -> set[int]:
        """The optimizers that were built before the last call, and have never stepped."""
        waiting = {number for number in optimizers if number <= self._newest_optimizer}
        return waiting - self._stepped - self._ever_stepped
