"""In the trial of a fix: notes which parameters get gradients, and stops the program once the check is decided."""

import dataclasses
import os
import time
from collections.abc import Iterable

from gradsan.kinds.interface import Context, Detector, Verdict
from gradsan.model.events import Call
from gradsan.model.failures import Failure
from gradsan.model.trial import NEEDED_STEPS, QUICK_SECONDS, WANTED_STEPS, Orders, Progress
from gradsan.runtime.ledger import Ledger
from gradsan.runtime.session import Session


class Trial(Detector):
    kind, needs, every_call = "the trial's progress", (Failure,), True
    session: Session

    def __init__(self, orders: Orders, ledger: Ledger) -> None:
        self.orders, self.ledger = orders, ledger
        self.reached: set[tuple[int, int]] = set()
        self.enough_since: float | None = None
        self.told = 0.0

    def on_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        if not call.nested and self._is_decided(call.step):
            self.session.conclude("cut short")
            self._tell(stopped=True)
            time.sleep(10)  # the launcher ends all processes together, so that no parent goes on to its last lines
            os._exit(0)
        if call.leaves is not None:
            self._note_reached(call.leaves | call.inputs)
        if time.monotonic() > self.told + 1:
            self._tell()
        return ()

    def on_error(self, failure: Failure, seen: Context) -> Iterable[Verdict]:
        scene = seen.scene(named=False)
        wanted = scene.graph.nodes if scene.inputs is None else scene.inputs
        self._note_reached(frozenset(node.leaf.identity for node in wanted if node.leaf))
        self._tell()
        return ()

    def on_end(self, seen: Context) -> Iterable[Verdict]:
        self._tell(crashed=seen.ending == "cut short")
        return ()

    def _is_decided(self, step: int) -> bool:
        past = self.orders.past
        if past is None:
            found = [finding.step for finding in self.ledger.standing() if finding.step]
            if not found:
                return step > self.orders.most_steps
            past = min(found)
        if step <= past + NEEDED_STEPS:
            return False
        self.enough_since = self.enough_since or time.monotonic()
        return step > past + WANTED_STEPS or time.monotonic() > self.enough_since + QUICK_SECONDS

    def _note_reached(self, leaves: frozenset[int]) -> None:
        for number, parameters in self.session.recorder.optimizers.held().items():
            self.reached.update((number, i) for i, parameter in enumerate(parameters) if id(parameter) in leaves)

    def _tell(self, *, stopped: bool = False, crashed: bool = False) -> None:
        self.told, history = time.monotonic(), self.session.history
        progress = Progress(history.step, sorted(self.reached), sorted(history.stepping), stopped, crashed)
        self.ledger.publish("trial", progress=dataclasses.asdict(progress))
