"""Tells the launcher what the trial of a fix measured, and stops it once the check is decided."""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from gradsan._torch import calls
from gradsan.kinds.interface import Context, Detector, Verdict
from gradsan.model.codec import decode, encode
from gradsan.model.events import Call, ParameterMade
from gradsan.model.failures import Failure
from gradsan.model.trial import (
    GRACE_SECONDS,
    NEEDED_STEPS,
    QUICK_SECONDS,
    WANTED_STEPS,
    Orders,
    Progress,
)
from gradsan.session.findings import FindingLog
from gradsan.session.session import Session
from gradsan.trials.inside.ending import wait_to_be_ended
from gradsan.trials.measuring.gradients import Measuring
from gradsan.trials.measuring.snapshots import Snapshots

_MOST_SEARCHES = 3


def helper_for(
    settings: dict[str, Any], log: FindingLog, rank: Callable[[], int]
) -> "TrialProgress":
    return TrialProgress(decode(Orders, settings["trial"]), log, rank)


class TrialProgress(Detector):
    """It finds no fault. It is a detector only so that it hears of every backward call."""

    kind = "the trial's progress"
    needs = (Failure, ParameterMade)
    every_call = True

    def __init__(self, orders: Orders, log: FindingLog, rank: Callable[[], int]) -> None:
        self.orders = orders
        self.log = log
        self.rank = rank
        self.names: dict[str, str] = {}
        self.enough_since: float | None = None
        self.told = 0.0
        self.last_rank = 0
        self.searches = 0
        self.optimizers_named = 0
        self._undo = ExitStack()

    def join(self, session: Session) -> None:
        """Must be called before the session starts."""
        self.session = session
        self.snapshots = Snapshots(session.recorder, session.fault)
        self.measuring = Measuring(session.recorder, session.fault, self.snapshots)
        if self.orders.retains_everything:
            calls.retain_and_copy_saves(self._undo)
        self.measuring.install(self._undo)
        self.snapshots.install(self._undo)

    def on_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        self.last_rank = self.rank()  # its group may be gone at the end
        if not call.nested and self._is_decided(call.step):
            self.session.conclude("cut short")
            self._tell(stopped=True)
            wait_to_be_ended()
        self._name_parameters(seen)
        if self.measuring.measures or self.snapshots.taken or time.monotonic() > self.told + 1:
            self._tell()
        return ()

    def on_error(self, failure: Failure, seen: Context) -> Iterable[Verdict]:
        self._tell()
        return ()

    def on_end(self, seen: Context) -> Iterable[Verdict]:
        if seen.ending == "finished":
            self.snapshots.program_ends()
        self._tell()
        return ()

    def _is_decided(self, step: int) -> bool:
        past = self.orders.past
        if self.orders.retains_everything:
            return step > self.orders.as_far_as
        if past is None:
            steps = [finding.step for finding in self.log.standing() if finding.step]
            if not steps:
                return step > self.orders.most_steps
            past = min(steps)
        if step <= past + NEEDED_STEPS:
            return False
        if self.enough_since is None:
            self.enough_since = time.monotonic()
        waited = time.monotonic() - self.enough_since
        is_far = step > past + WANTED_STEPS and step > self.orders.as_far_as
        return waited > (GRACE_SECONDS if is_far else QUICK_SECONDS)

    def _name_parameters(self, seen: Context) -> None:
        optimizers = len(seen.history.optimizers)
        if optimizers <= self.optimizers_named or self.searches >= _MOST_SEARCHES:
            return
        self.searches += 1
        self.optimizers_named = optimizers
        leaves = []
        for held in self.session.recorder.optimizers.held().values():
            leaves += held
        places = seen.places(set(map(id, leaves))) or {}
        for key, leaf in zip(self.measuring.keys(leaves), leaves, strict=True):
            if id(leaf) in places:
                self.names[key] = str(places[id(leaf)].holder)

    def _tell(self, *, stopped: bool = False) -> None:
        self.told = time.monotonic()
        measuring = self.measuring
        step = self.session.history.step
        progress = Progress(
            step, measuring.updates, self.last_rank, stopped, self.names, measuring.measures
        )
        progress.snapshots = self.snapshots.taken
        self.names = {}
        measuring.measures = []
        self.snapshots.taken = []
        self.log.publish("trial", progress=encode(progress))
